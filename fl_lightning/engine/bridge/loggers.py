"""Hands a round's report to whichever loggers a Trainer has."""

import logging
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from PIL import Image

from fl_lightning.engine.api.reporting import RoundReport
from fl_lightning.engine.lightning_classes import is_a

log = logging.getLogger(__name__)


def log_report(trainer: Trainer, report: RoundReport, *, upload_private_images: bool) -> None:
    numbers = {name: value for name, value in report.metrics.items() if isinstance(value, int | float)}
    trainer.callback_metrics.update({name: torch.tensor(float(value)) for name, value in numbers.items()})
    if not trainer.is_global_zero:
        return
    logger: Any
    for logger in trainer.loggers:
        logger.log_metrics(numbers, step=trainer.global_step)
        for name, picture in report.pictures.items():
            if is_a(logger, "TensorBoardLogger"):
                logger.experiment.add_image(name, picture, trainer.global_step, dataformats="HWC")
            elif is_a(logger, "WandbLogger") and (upload_private_images or logger.experiment.offline):
                logger.log_image(name, [picture], step=trainer.global_step)
            else:
                folder = Path(logger.log_dir or logger.save_dir or trainer.default_root_dir) / "media"
                folder.mkdir(parents=True, exist_ok=True)
                Image.fromarray(picture).save(folder / f"{name.replace('/', '_')}_round_{report.round}.png")
        if report.pictures and is_a(logger, "WandbLogger") and not upload_private_images:
            log.warning(
                "The offline W&B run holds your images, and syncing it uploads them."
                if logger.experiment.offline
                else "Your images stay on disk; TrainerBridge(upload_private_images=True) sends them to W&B."
            )
