"""The peak memory of `examine` on ResNet-18 recordings of 4 clients and more and more rounds. It needs 3 GB of disk.

python benchmarks/examine_memory.py
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

RUN = "model.name=resnet18 federation.clients=4 data.samples_per_client=16 data.test_samples=150 client.lr=0.01"
RUN += " wandb.mode=disabled fabric.accelerator=cpu federation.checkpoint_every=100"


def measured(*arguments: object) -> tuple[float, float]:
    """The command's peak resident memory in MiB, and its CPU seconds."""
    process = subprocess.Popen([sys.executable, "-m", "fl_lightning", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"fl-lightning {arguments[0]} failed")
    return usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, nargs="+", default=[3, 10])
    arguments, overrides = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        recording, run, most = Path(folder, "recording"), Path(folder, "run"), max(arguments.rounds)
        measured("train", *RUN.split(), f"federation.rounds={most}", f"record={recording}", f"output_dir={run}")
        for rounds in sorted(arguments.rounds, reverse=True):
            for later in sorted(recording.glob("round_*"))[rounds:]:
                shutil.rmtree(later)
            options = "--config", run / "config.yaml", "callbacks.gradient_inversion.iterations=10", *overrides
            memory, seconds = measured("examine", recording, *options, f"output_dir={folder}/examined-{rounds}")
            print(f"{rounds} rounds: {memory:.0f} MiB at the peak, {seconds:.0f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
