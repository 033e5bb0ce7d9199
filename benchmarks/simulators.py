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
from typing import NamedTuple

NETWORKS = ("lenet5", "residual", "shipped", "unet")
ROUNDS = {"A": 6, "B": 20}
HEADINGS = "Network | Workload | Simulator | Processes x threads | s a round (range) | Against pfl | Start-up, s"


class Simulator(NamedTuple):
    python: str
    script: str
    options: tuple[str, ...] = ()


class Machine(NamedTuple):
    """What the simulators may use. In CPU time, which other programs hardly change, that is one core."""

    cores: int
    in_cpu_time: bool
    device: str

    @property
    def layouts(self) -> list[int]:
        """The numbers of processes to try."""
        return sorted({1, self.cores}) if self.device == "cpu" else [1]


def run(simulator: Simulator, machine: Machine, processes: int, arguments: list[str]) -> dict[str, float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(processes)}
    shared["OMP_NUM_THREADS"] = shared["MKL_NUM_THREADS"] = str(machine.cores // processes)
    shared |= {"IN_CPU_TIME": "1"} if machine.in_cpu_time else {}
    script, started = str(Path(__file__).with_name(simulator.script)), time.time()
    workers = [
        subprocess.Popen(
            [simulator.python, script, *arguments, *simulator.options],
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
        "processes": processes,
        "threads": machine.cores // processes,
        "start_up": results[0]["first_round_ended"] - (0 if machine.in_cpu_time else started),
        "peak_mib": sum(result["peak_mib"] for result in results),
    }


def measure(
    simulators: dict[str, Simulator], machine: Machine, arguments: list[str], repeats: int
) -> dict[str, list[dict[str, float]]]:
    """The first run tries each layout, and the others keep the faster."""
    layouts, runs = machine.layouts, {}
    for name, simulator in simulators.items():
        trials = [run(simulator, machine, processes, arguments) for processes in layouts]
        runs[name] = [min(trials, key=lambda trial: trial["round_seconds"])]
    # The simulators take turns, so that a busy spell of the machine falls on all of them.
    for seed in range(1, repeats):
        for name, simulator in simulators.items():
            runs[name].append(run(simulator, machine, int(runs[name][0]["processes"]), [*arguments, f"--seed={seed}"]))
    return runs


def cells_of(results: list[dict[str, float]], of_pfl: list[dict[str, float]] | None) -> list[str]:
    def median(runs: list[dict[str, float]], key: str = "round_seconds") -> float:
        return statistics.median(result[key] for result in runs)

    processes, seconds = int(results[0]["processes"]), sorted(result["round_seconds"] for result in results)
    return [
        f"{processes} x {results[0]['threads']}",
        f"{median(results):.3f} ({seconds[0]:.3f} to {seconds[-1]:.3f})",
        f"{median(of_pfl) / median(results):.2f}" if of_pfl else "",
        f"{median(results, 'start_up'):.1f}",
        f"{median(results, 'peak_mib'):.0f}",
        f"{statistics.mean(result['accuracy'] for result in results):.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="CIFAR-10 as a .npz with train_images, train_labels, test_images and test_labels")
    parser.add_argument("--pfl-python", help="the Python of an environment with pfl 0.6.0; without it pfl is left out")
    parser.add_argument("--networks", nargs="+", default=NETWORKS[:2], choices=NETWORKS)
    parser.add_argument("--workloads", nargs="+", default=list(ROUNDS), choices=list(ROUNDS))
    parser.add_argument("--also", nargs="+", default=[], choices=["plain", "compiled", "sequential", "private"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--bf16", action="store_true", help="train in bf16 and not in float32")
    parser.add_argument("--rounds", type=int, help="of one run; by default 6 on A and 20 on B")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--cpu-time", action="store_true", help="on one core, for a machine that is busy")
    options = parser.parse_args()
    machine = Machine(1 if options.cpu_time else len(os.sched_getaffinity(0)), options.cpu_time, options.device)
    further = {
        "private": Simulator(sys.executable, "with_ours.py", ("--private",)),
        "plain": Simulator(sys.executable, "with_plain.py"),
        "compiled": Simulator(sys.executable, "with_plain.py", ("--compile",)),
        "sequential": Simulator(sys.executable, "with_ours.py", ("--engine=sequential",)),
    }
    simulators = {"ours": Simulator(sys.executable, "with_ours.py")}
    simulators |= {"pfl": Simulator(options.pfl_python, "with_pfl.py")} if options.pfl_python else {}
    simulators |= {name: further[name] for name in options.also}
    print(f"| {HEADINGS} | Peak MiB | Accuracy |\n{'|---' * 9}|")
    for network in options.networks:
        for workload in options.workloads:
            arguments = [workload, options.data, f"--network={network}", f"--device={options.device}"]
            arguments.append(f"--rounds={options.rounds or ROUNDS[workload]}")
            runs = measure(simulators, machine, arguments + ["--bf16"] * options.bf16, options.repeats)
            for name, results in runs.items():
                print(f"| {' | '.join([network, workload, name, *cells_of(results, runs.get('pfl'))])} |", flush=True)


if __name__ == "__main__":
    main()
