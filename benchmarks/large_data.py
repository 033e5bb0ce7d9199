"""Measures the memory that a large folder of images takes, and trains on it under a cap (Linux).

    python benchmarks/large_data.py FOLDER

FOLDER gets 20,000 made-up grey PNG files of 224 px, 957 MiB of pixels, and their decoded copies.
"""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

FILES, SIDE, MIB = 20_000, 224, 2**20


def write_images(root: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for number in range(count):
        path = root / "ab"[number % 2] / f"{number}.png"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            blocks = rng.integers(0, 200, (14, 14), dtype=np.uint8) + np.uint8(20 * (number % 2))
            Image.fromarray(blocks).resize((SIDE, SIDE), Image.Resampling.NEAREST).save(path)


def measure(name: str, folder: Path, *settings: str, cap: int | None = None) -> None:
    """Trains one round in a process of its own, whose heap may take at most `cap` bytes."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    command = [sys.executable, "-m", "fl_lightning", "train", "data.name=folder", f"data.image_size={SIDE}"]
    command += ["model.name=linear", "client.lr=1e-4", "federation.rounds=1", "wandb.mode=disabled", "fabric.threads=1"]
    command += [f"data.cache={folder}/cache", f"output_dir={folder}/run", *settings]
    limit = (lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))) if cap else None
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, preexec_fn=limit)
    _, status, usage = os.wait4(process.pid, 0)
    cost = f"peak {usage.ru_maxrss / 1024:.0f} MiB, {usage.ru_utime + usage.ru_stime:.0f} s of CPU"
    print(
        f"{name}: status {os.waitstatus_to_exitcode(status)}, {cost}",
        flush=True,
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write_images(folder / "few", 800)
    write_images(folder / "many", FILES)
    many, pixels = f"data.root={folder}/many", FILES * SIDE**2
    shutil.rmtree(folder / "cache", ignore_errors=True)
    measure("The base, 800 files", folder, f"data.root={folder}/few")
    measure(f"{FILES} files, {pixels / MIB:.0f} MiB", folder, many)
    measure("Again, from the decoded copy", folder, many)
    measure("200 of them, and 200 to test on", folder, many, "data.train_samples=200", "data.test_samples=200")
    shutil.rmtree(folder / "cache")
    measure("At 320 px, 1953 MiB, with the heap capped at 1792", folder, many, "data.image_size=320", cap=1792 * MIB)
