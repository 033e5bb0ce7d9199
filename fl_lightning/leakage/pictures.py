"""Pictures of originals beside their reconstructions."""

import math

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from fl_lightning.leakage.scores import Reconstructions

CELL, GAP, MARGIN, TITLE, COLUMNS = 56, 3, 72, 30, 16
MOST_SHOWN = 64
NO_CANDIDATE = (225, 225, 225)


def to_picture(image: Tensor) -> np.ndarray:
    """A (C, H, W) image in [0, 1] as uint8 (H, W, 3). W&B would save floats as black."""
    colour = image if len(image) == 3 else image.mean(0, keepdim=True).expand(3, -1, -1)
    return (colour.nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8).permute(1, 2, 0).contiguous().cpu().numpy()


def comparison_grid(found: Reconstructions, title: str) -> np.ndarray:
    """The first images in the client's own order, each above its reconstruction. A grey cell has no candidate."""
    count, band = min(len(found.originals), MOST_SHOWN), 2 * (CELL + GAP) + 3 * GAP
    size = MARGIN + COLUMNS * (CELL + GAP), TITLE + math.ceil(count / COLUMNS) * band
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    pen.text((4, 6), title, fill="black", font=ImageFont.load_default(16))
    for index in range(count):
        x, y = MARGIN + index % COLUMNS * (CELL + GAP), TITLE + index // COLUMNS * band
        for row, (label, images) in enumerate((("original", found.originals), ("rebuilt", found.images))):
            cell = Image.fromarray(to_picture(images[index]))
            method = Image.Resampling.NEAREST if max(cell.size) <= CELL else Image.Resampling.LANCZOS
            cell = (
                cell.resize((CELL, CELL), method)
                if not row or found.matched[index]
                else Image.new("RGB", (CELL, CELL), NO_CANDIDATE)
            )
            sheet.paste(cell, (x, y + row * (CELL + GAP)))
            if index % COLUMNS == 0:
                pen.text((4, y + row * (CELL + GAP) + CELL // 3), label, fill="black", font=ImageFont.load_default(15))
    return np.array(sheet)
