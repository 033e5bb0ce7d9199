"""Trains a federation: `python train.py --config configs/quickstart.yaml`."""

import sys

from fl_lightning.app.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
