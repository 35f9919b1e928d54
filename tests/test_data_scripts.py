"""The scripts in data/, on small local stand-ins for their sources."""

import io
import pickle
import runpy
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

SCRIPTS = Path(__file__).parents[1] / "data"


def test_leo_is_unpacked_but_never_over_a_folder(tmp_path, monkeypatch, capsys):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("miniImageNet/center/train_embeddings.pkl", "")
    monkeypatch.setattr(sys, "argv", ["", f"{tmp_path}/leo", f"--source={tmp_path}/a.zip"])
    runpy.run_path(f"{SCRIPTS}/fetch_leo.py", run_name="__main__")
    assert capsys.readouterr().out == f"--data=leo:{tmp_path}/leo/miniImageNet/center\n"
    with pytest.raises(SystemExit):
        runpy.run_path(f"{SCRIPTS}/fetch_leo.py", run_name="__main__")


def test_cifar_becomes_split_folders_of_the_first_images(tmp_path):
    planes = np.repeat(np.uint8([10, 20, 30]), 32 * 32)
    members = {
        "meta": {"fine_label_names": ["train", "otter", "whale"]},
        "train": {"data": np.tile(planes, (203, 1)), "fine_labels": [1, 2, *[0] * 201]},
    }
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        for name, content in members.items():
            info, body = tarfile.TarInfo(f"cifar-100-python/{name}"), pickle.dumps(content, 2)
            info.size = len(body)
            archive.addfile(info, io.BytesIO(body))
    runpy.run_path(f"{SCRIPTS}/make_cifar_fs.py")["write_folders"](tmp_path / "a.tar.gz", tmp_path)
    assert len(list(tmp_path.glob("train/train/*.png"))) == 200
    assert (tmp_path / "val/otter/00000.png").exists()
    with Image.open(tmp_path / "test/whale/00001.png") as image:
        assert image.getcolors() == [(32 * 32, (10, 20, 30))]
