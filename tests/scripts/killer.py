"""Starts or resumes the run in `run` twenty times, kills it at a random moment, and counts the kills."""

import multiprocessing
import random
import sys
import time
from pathlib import Path

from fl_lightning.app.cli import main


def stamp():
    return Path("run/config.yaml").stat().st_mtime_ns if Path("run/config.yaml").exists() else None


if __name__ == "__main__":
    context, rng, kills = multiprocessing.get_context("forkserver"), random.Random(0), 0
    context.set_forkserver_preload(["fl_lightning.app.trials.preloaded"])
    for _ in range(20):
        before = stamp()
        arguments = ["--resume", "run"] if before else [*sys.argv[1:], "output_dir=run"]
        process = context.Process(target=main, args=(["train", *arguments],))
        process.start()
        while stamp() == before and process.is_alive():
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.12))
        process.kill()
        process.join()
        kills += process.exitcode == -9
    print(kills)
