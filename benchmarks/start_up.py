"""Times the quickstart's first round and its audit, from the launch, in this checkout and another. They take turns.

python benchmarks/start_up.py OTHER_CHECKOUT [--turns 5] [--audits 1]

Build the other checkout's C kernels first (`pip install -e` does). Both run in this Python, and on Linux only.
"""

import argparse
import compileall
import contextlib
import ctypes
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]
PR_SET_CHILD_SUBREAPER = 36


def timed(checkout: Path, arguments: list[str], until: str | None) -> tuple[float, float]:
    """Wall and CPU seconds of a command and all that it starts, until it ends or prints a line that starts so."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        started, lines = time.perf_counter(), []
        process = subprocess.Popen(
            [sys.executable, *arguments, f"output_dir={folder}/run"],
            cwd=checkout,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        for line in process.stdout or ():
            lines.append(line)
            if until and line.startswith(until):
                os.killpg(process.pid, signal.SIGKILL)
                break
        wall, before = time.perf_counter() - started, children_seconds()
        if process.wait() not in (0, -signal.SIGKILL):
            sys.exit("".join(lines))
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        return wall, children_seconds() - before


def children_seconds() -> float:
    return os.times().children_user + os.times().children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=lambda path: Path(path).resolve())
    parser.add_argument("--turns", type=int, default=5, help="first rounds in each checkout")
    parser.add_argument("--audits", type=int, default=1, help="audits in each checkout")
    options = parser.parse_args()
    # Processes that outlive their parent, as the trials' fork server does, then come to us, and their time with them.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    checkouts = options.other, HERE
    for checkout in checkouts:
        for package in ("fl_lightning", "callbacks", "datamodules"):
            compileall.compile_dir(checkout / package, quiet=1)

    commands = {
        "First round": (["train.py", "--config", "configs/quickstart.yaml"], "Round 1/", options.turns),
        "Audit": (["-m", "fl_lightning", "audit", "--config", "quickstart"], None, options.audits),
    }
    print("| Median seconds | Wall: other, this | Less | CPU: other, this | Less |\n|---|---|---|---|---|")
    for name, (arguments, until, turns) in commands.items():
        if not turns:
            continue
        runs = [[timed(checkout, arguments, until) for checkout in checkouts] for _ in range(turns)]
        cells = []
        for clock in (0, 1):
            other, this = (statistics.median(turn[side][clock] for turn in runs) for side in (0, 1))
            cells += [f"{other:.1f}, {this:.1f}", f"{1 - this / other:.0%}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
