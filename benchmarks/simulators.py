"""Times a round on this project, on pfl-research and in a plain PyTorch loop, each at its best use of the cores.

python benchmarks/simulators.py data/cifar10.npz --pfl-python pfl-env/bin/python
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROUNDS = {"A": 15, "B": 40}
TRIAL_ROUNDS = 4
"""Rounds spent on finding a simulator's best layout."""


def run(python: str, simulator: str, processes: int, arguments: list[str]) -> dict[str, float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(processes)}
    shared["OMP_NUM_THREADS"] = str(len(os.sched_getaffinity(0)) // processes)
    command, started = [python, str(Path(__file__).with_name(f"with_{simulator}.py")), *arguments], time.time()
    workers = [
        subprocess.Popen(
            command,
            env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(processes)
    ]
    outputs = [worker.communicate()[0] for worker in workers]
    if any(worker.returncode for worker in workers):
        sys.exit("\n".join(outputs))
    results = [json.loads(output.rpartition("RESULT")[2].splitlines()[0]) for output in outputs]
    return results[0] | {
        "start_up": results[0]["first_round_ended"] - started,
        "peak_mib": sum(r["peak_mib"] for r in results),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="CIFAR-10 as a .npz with train_images, train_labels, test_images and test_labels")
    parser.add_argument("--pfl-python", help="the Python of an environment with pfl 0.6.0; without it pfl is left out")
    parser.add_argument("--workloads", nargs="+", default=list(ROUNDS), choices=list(ROUNDS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--bf16", action="store_true", help="also time bf16")
    options = parser.parse_args()
    pythons = {"ours": sys.executable, "pfl": options.pfl_python, "plain": sys.executable}
    pythons = {name: python for name, python in pythons.items() if python}
    cores = len(os.sched_getaffinity(0))
    print(
        "| Workload | Simulator | Processes x threads | s a round (range) | bf16 | Start-up, s | Peak MiB | Accuracy |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for workload in options.workloads:
        brief = [workload, options.data, f"--rounds={TRIAL_ROUNDS}"]
        layouts = {
            name: min(sorted({1, cores}), key=lambda processes: run(python, name, processes, brief)["round_seconds"])
            for name, python in pythons.items()
        }
        # The simulators take turns, so that a busy spell of the machine falls on all of them.
        runs: dict[str, list] = {name: [] for name in pythons}
        for seed in range(options.repeats):
            for name, python in pythons.items():
                full = [workload, options.data, f"--rounds={ROUNDS[workload]}", f"--seed={seed}"]
                runs[name].append(run(python, name, layouts[name], full))
        for name, results in runs.items():
            median = {key: statistics.median(result[key] for result in results) for key in results[0]}
            seconds = sorted(result["round_seconds"] for result in results)
            half = (
                run(pythons[name], name, layouts[name], [*brief[:2], "--rounds=2", "--bf16"]) if options.bf16 else None
            )
            cells = [
                workload,
                name,
                f"{layouts[name]} x {cores // layouts[name]}",
                f"{median['round_seconds']:.3f} ({seconds[0]:.3f} to {seconds[-1]:.3f})",
                f"{half['round_seconds']:.2f}" if half else "",
                f"{median['start_up']:.1f}",
                f"{median['peak_mib']:.0f}",
                f"{statistics.mean(result['accuracy'] for result in results):.1%}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
