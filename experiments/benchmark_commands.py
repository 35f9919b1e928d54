"""Times whole commands on generated files, small and large, with the peak memory of each.

Each runs twice, in a process of its own: the second finds its compiled programs in the cache.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

TABLE = "--data=large.csv --task_column=task --y_columns=y"
START = "--steps=1 --eval_episodes=16"
COMMANDS = {
    "`--help`": "--help",
    "`train`, 1 step: sinusoids": f"train --workdir=sinusoid {START}",
    "`train`, 1 step: a table of a million rows": f"train --workdir=table {TABLE} {START}",
    "`train`, 1 step: 100,000 x 640 features": f"train --workdir=classes --data=large.npz {START}",
    "`train`, 1 step: 10,000 PNG files": f"train --workdir=images --data=pictures {START}",
    "`train`, resuming a finished run": f"train --workdir=sinusoid {START}",
    "`eval`, 10,000 episodes: sinusoids": "eval --workdir=sinusoid",
    "`eval`, 10,000 episodes: the table": "eval --workdir=table",
    "`eval`, 10,000 episodes: the features": "eval --workdir=classes",
    "`eval`, 10,000 episodes: the PNG files": "eval --workdir=images",
    "`iterations`, T up to 12: sinusoids": "iterations --workdir=sinusoid",
    "`predict`, 100 rows": "predict --workdir=table --context=few.csv --target=small.csv",
    "`predict`, a million rows of 10,000 tasks": (
        "predict --workdir=table --context=known.csv --target=large.csv"
    ),
    "`predict`, 10,000 context points, 100,000 targets": (
        "predict --workdir=sinusoid --context=points.npz --target=grid.npz"
    ),
    "`predict`, 1,000 one-shot classes, 1,000 targets": (
        "predict --workdir=classes --context=shots.npz --target=shots.npz"
    ),
}
MINUTE_STEPS = 25_000
# `metafun`, which also writes down its time in compiled steps. The first call is compilation.
STOPWATCH = """
import pathlib, time
from metafun_jax.cli import main, runtime
runtime.prepare()
import jax
from metafun_jax.training.step import Stepper

def timed(*arguments, advance=Stepper.advance):
    started = time.perf_counter()
    state = jax.block_until_ready(advance(*arguments))
    times.append(time.perf_counter() - started)
    return state

times, Stepper.advance = [], timed
main.main()
pathlib.Path("stepping.txt").write_text(str(sum(times[1:])))
"""


def write_files() -> None:
    random = np.random.default_rng(0)
    task = np.repeat(np.arange(10_000), 100)
    table = pd.DataFrame(random.normal(size=(len(task), 4)).round(3), columns=["a", "b", "c", "y"])
    table = table.assign(task=task, kind=random.choice(["red", "green", "blue"], len(task)))
    rows = {"large": table, "known": table[::10], "small": table[:100], "few": table[:10]}
    for name, frame in rows.items():
        frame.to_csv(f"{name}.csv", index=False)

    labels = np.repeat(np.arange(1000), 100)
    x = random.standard_normal((len(labels), 640), np.float32)
    x += random.standard_normal((1000, 640), np.float32)[labels]
    np.savez("large.npz", x=x, y=labels)
    np.savez("shots.npz", x=x[::100], y=labels[::100])
    grid = np.linspace(-5, 5, 100_000)
    np.savez("grid.npz", x=grid)
    np.savez("points.npz", x=grid[::10], y=np.sin(grid[::10]))

    for index in range(10_000):
        path = Path(f"pictures/{index % 100}/{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (64, 64, 3), np.uint8)).save(path)


def run(arguments: list[str], program: tuple = ("-m", "metafun_jax")) -> tuple[float, float]:
    """Seconds, and peak resident memory in GiB."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, *program, *arguments]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - started, usage.ru_maxrss / 2**20  # Linux counts it in KiB.


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(folder, "compiled"))
        # In another process, since a child's peak memory starts at its parent's.
        subprocess.run([sys.executable, __file__, "--write_files"], check=True)
        print("| Command | First, s | Second, s | Peak, GiB |\n|---|---|---|---|")
        for name, command in COMMANDS.items():
            arguments = command.split() + ["--output=out.csv"] * command.startswith("predict")
            first, peak = run(arguments)
            if "1 step" in name:
                shutil.rmtree(arguments[1].removeprefix("--workdir="))
            print(f"| {name} | {first:.1f} | {run(arguments)[0]:.1f} | {peak:.2f} |", flush=True)

        print(f"\n`train`, {MINUTE_STEPS:,} steps on sinusoids:")
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(folder, "empty"))
        for workdir in ("first", "second"):
            arguments = ["train", f"--workdir={workdir}", f"--steps={MINUTE_STEPS}"]
            seconds, _ = run(arguments, ("-c", STOPWATCH))
            share = float(Path("stepping.txt").read_text()) / seconds
            print(f"{workdir} run {seconds:.1f} s, {share:.0%} of it in the bare steps", flush=True)


if __name__ == "__main__":
    write_files() if "--write_files" in sys.argv else main()
