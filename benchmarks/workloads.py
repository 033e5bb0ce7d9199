"""The two workloads, shared by every simulator. It imports nothing of ours, since pfl has its own environment."""

import argparse
import json
import os
import resource
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from networks import NETWORKS
from torch import Tensor, nn


@dataclass(frozen=True)
class Workload:
    clients: int
    cohort: int
    epochs: int
    batch_size: int
    optimizer: str
    lr: float


WORKLOADS = {"A": Workload(50, 5, 3, 128, "adam", 1e-3), "B": Workload(1000, 50, 1, 10, "sgd", 0.1)}
RANK, PROCESSES = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
IN_CPU_TIME = "IN_CPU_TIME" in os.environ


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.process_time() if IN_CPU_TIME else time.time()


def arguments() -> tuple[Workload, argparse.Namespace]:
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("data", type=Path, help="cifar10.npz")
    parser.add_argument("--network", choices=NETWORKS, required=True)
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engine", default="auto", help="only ours has a choice")
    parser.add_argument("--private", action="store_true", help="ours trains by DP-SGD, with secret noise")
    parser.add_argument("--compile", action="store_true", help="the plain loop uses torch.compile")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--bf16", action="store_true")
    parsed = parser.parse_args()
    torch.manual_seed(parsed.seed)
    return WORKLOADS[parsed.workload], parsed


def for_peers(name: str, device: str) -> nn.Module:
    """The network in channels-last memory, which is the fastest form for the peers."""
    return NETWORKS[name]().to(device, memory_format=torch.channels_last)


def make_optimizer(workload: Workload, parameters, lr: float) -> torch.optim.Optimizer:
    return (torch.optim.Adam if workload.optimizer == "adam" else torch.optim.SGD)(parameters, lr=lr, fused=True)


def load(path: Path, split: str, device: str = "cpu") -> tuple[Tensor, Tensor]:
    """Scaled ahead of time and channels-last, which is the fastest form for the peers."""
    with np.load(path) as arrays:
        images, labels = torch.from_numpy(arrays[f"{split}_images"]), torch.from_numpy(arrays[f"{split}_labels"])
    images, labels = images.to(device), labels.to(device)
    return images.float().div_(127.5).sub_(1).permute(0, 3, 1, 2), labels.long().flatten()


def report(round_ends: list[float], network: nn.Module, data: Path) -> None:
    """One line of JSON from each process. The first round counts as start-up."""
    result = {"peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}
    if RANK == 0:
        images, labels = load(data, "test", next(network.parameters()).device.type)
        with torch.no_grad():
            predicted = torch.cat([network(part).argmax(1) for part in images.split(500)])
        result |= {
            "round_seconds": statistics.median(np.diff(round_ends)),
            "first_round_ended": round_ends[0],
            "accuracy": float((predicted == labels).float().mean()),
        }
    print("RESULT", json.dumps(result), flush=True)
