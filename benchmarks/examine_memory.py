"""The peak memory of `examine` after each round of a ResNet-18 recording. It needs Linux, and 3 GB of disk.

python benchmarks/examine_memory.py [KEY=VALUE ...]
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

COMMAND = [sys.executable, "-m", "fl_lightning"]
RUN = "model.name=resnet18 federation.clients=4 federation.rounds=10 data.samples_per_client=16 data.test_samples=150"
RUN += " client.lr=0.01 wandb.mode=disabled fabric.accelerator=cpu federation.checkpoint_every=100"


def watch(recording: Path, config: Path, output: Path, overrides: list[str]) -> None:
    options = ["--config", str(config), "callbacks.gradient_inversion.iterations=10", f"output_dir={output}"]
    command = [*COMMAND, "examine", str(recording), *options, *overrides]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            if line.startswith("Round"):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) / 1024
                print(f"{line.strip()}: {peak:.0f} MiB at the peak so far", flush=True)
    if process.returncode:
        raise SystemExit("fl-lightning examine failed")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        recording, run = Path(folder, "recording"), Path(folder, "run")
        train = [*COMMAND, "train", *RUN.split(), f"record={recording}", f"output_dir={run}"]
        subprocess.run(train, stdout=subprocess.DEVNULL, check=True)
        watch(recording, run / "config.yaml", Path(folder, "examined"), sys.argv[1:])


if __name__ == "__main__":
    main()
