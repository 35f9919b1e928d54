"""The manual's examples run, its links lead somewhere, and its flags exist."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from metafun_jax.cli import main
from metafun_jax.config.options import option_types

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "data/README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\n)?^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def page_name(page):
    return str(page.relative_to(ROOT))


def examples(page):
    return [(kind, code) for skip, kind, code in BLOCK.findall(page.read_text()) if not skip]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=page_name)
def test_the_examples_run_in_order(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    names = {"__name__": "example"}
    for kind, code in examples(page):
        if kind == "python":
            exec(code, names)
        elif "metafun " not in code:
            subprocess.run(["bash", "-e"], input=code, text=True, check=True)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                if line.startswith("metafun "):  # In this process, which has imported JAX.
                    status, _, errors = cli(*shlex.split(line, comments=True)[1:])
                    assert status == 0, errors
                else:
                    subprocess.run(line, shell=True, check=True)


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_commands_use_real_flags(page):
    text = page.read_text().replace("\\\n", " ")
    for command, rest in re.findall(rf"metafun ({'|'.join(main.COMMANDS)}) ([^`\n]*)", text):
        groups = main._command(command).OPTIONS
        known = {"flagfile", "help"}.union(*map(option_types, groups))
        for flag in re.findall(r"--(\w+)", rest):
            assert flag in known or flag.removeprefix("no") in known, (command, flag)
