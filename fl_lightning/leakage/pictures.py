"""Pictures of reconstructions, and of how well an attack tells members from others."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

CELL, GAP, MARGIN, TITLE, COLUMNS = 64, 3, 72, 30, 8
MOST_SHOWN = 24
LETTERS, LABELS, TITLE_LINE = 22, 112, 54
"""A grid's type size, the width of its rows' labels, and its title's characters a line. A phone can show them."""
MOST_LINES, MOST_TABLE_COLUMNS, CELL_CHARACTERS, LINE = 16, 16, 20, 22
NO_CANDIDATE, WRONG = (225, 225, 225), (190, 0, 0)
PLOT_SIDE = 320
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7")


def to_picture(image: Tensor) -> np.ndarray:
    """A (C, H, W) image in [0, 1] as uint8 (H, W, 3), or a batch of them. W&B would save floats as black."""
    colour = image if image.shape[-3] == 3 else image.mean(-3, keepdim=True).repeat_interleave(3, dim=-3)
    return (colour.nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8).movedim(-3, -1).contiguous().cpu().numpy()


def image_grid(rows: Mapping[str, Sequence[Tensor | str | None]], title: str) -> np.ndarray:
    """Named rows of equally many images in [0, 1], wrapped to the sheet's width. None is a grey cell, as is a word."""
    count, band = min(map(len, rows.values())), len(rows) * (CELL + GAP) + 5 * GAP
    title += f" The first {MOST_SHOWN} are shown." * (count > MOST_SHOWN)
    lines = textwrap.wrap(title, TITLE_LINE, break_on_hyphens=False)
    count, heading, font = min(count, MOST_SHOWN), len(lines) * TITLE + 4 * GAP, ImageFont.load_default(LETTERS)
    sheet = Image.new("RGB", (LABELS + COLUMNS * (CELL + GAP), heading + math.ceil(count / COLUMNS) * band), "white")
    pen = ImageDraw.Draw(sheet)
    for number, line in enumerate(lines):
        pen.text((4, GAP + number * TITLE), line, fill="black", font=font)
    for index in range(count):
        for row, (label, cells) in enumerate(rows.items()):
            left = LABELS + index % COLUMNS * (CELL + GAP)
            top, cell = heading + index // COLUMNS * band + row * (CELL + GAP), cells[index]
            sheet.paste(_cell(None if isinstance(cell, str) else cell), (left, top))
            if isinstance(cell, str):
                pen.text((left + CELL // 2, top + CELL // 2), cell, fill="black", font=font, anchor="mm")
            if index % COLUMNS == 0:
                pen.text((4, top + CELL // 2), label, fill="black", font=font, anchor="lm")
    return np.array(sheet)


class TableRow(NamedTuple):
    """A row of a table as text, and which of its cells are wrong."""

    label: str
    cells: Sequence[str]
    is_wrong: Tensor | None = None


def table_picture(columns: Sequence[str], rows: Sequence[TableRow], title: str) -> np.ndarray:
    """The first rows and columns of a table. Rows that say which cells are wrong are shaded, and those cells red."""
    title += f" The first {MOST_TABLE_COLUMNS} columns are shown." * (len(columns) > MOST_TABLE_COLUMNS)
    lines, font = [TableRow("", columns), *rows[:MOST_LINES]], ImageFont.load_default(15)
    texts = [[_shortened(cell) for cell in (line.label, *line.cells[:MOST_TABLE_COLUMNS])] for line in lines]
    widths = [max(map(font.getlength, column)) + 4 * GAP for column in zip(*texts, strict=True)]
    width = math.ceil(max(sum(widths), ImageFont.load_default(16).getlength(title)) + 2 * GAP)
    sheet, pen = _sheet(width, len(lines) * LINE, title)
    for number, (line, own) in enumerate(zip(lines, texts, strict=True)):
        top = TITLE + number * LINE
        if line.is_wrong is not None:
            pen.rectangle((0, top, width, top + LINE - 1), fill=NO_CANDIDATE)
        for place, text in enumerate(own):
            is_wrong = place > 0 and line.is_wrong is not None and line.is_wrong[place - 1]
            corner = GAP + sum(widths[:place]), top + LINE // 2
            pen.text(corner, text, fill=WRONG if is_wrong else "black", font=font, anchor="lm")
    return np.array(sheet)


def _shortened(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= CELL_CHARACTERS else line[: CELL_CHARACTERS - 3] + "..."


def roc_picture(scores: Mapping[str, tuple[Tensor, Tensor]], title: str) -> np.ndarray:
    """A ROC curve for each named pair of members' and non-members' scores. Chance is the diagonal."""
    sheet, pen = _sheet(MARGIN + 2 * PLOT_SIDE, PLOT_SIDE + TITLE, title)
    right, bottom, font = MARGIN + PLOT_SIDE, TITLE + PLOT_SIDE, ImageFont.load_default(14)
    pen.rectangle((MARGIN, TITLE, right, bottom), outline="black")
    pen.line((MARGIN, bottom, right, TITLE), fill="grey")
    pen.text((4, TITLE + PLOT_SIDE // 2 - 24), "members\nfound,\n0 to 1", fill="black", font=font)
    pen.text((MARGIN + 60, bottom + 6), "non-members accused, 0 to 1", fill="black", font=font)
    for number, (name, (members, others)) in enumerate(scores.items()):
        thresholds = torch.cat([members, others]).unique().flip(0)
        below = [torch.searchsorted(group.sort().values, thresholds) / len(group) for group in (others, members)]
        corners = torch.stack([right - PLOT_SIDE * below[0], TITLE + PLOT_SIDE * below[1]], dim=1)
        colour = COLOURS[number % len(COLOURS)]
        pen.line([MARGIN, bottom, *corners.flatten().tolist()], fill=colour, width=2)
        pen.text((right + 12, TITLE + 20 * number), name, fill=colour, font=font)
    return np.array(sheet)


def _sheet(width: int, height: int, title: str) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    sheet = Image.new("RGB", (width, TITLE + height), "white")
    pen = ImageDraw.Draw(sheet)
    pen.text((4, 6), title, fill="black", font=ImageFont.load_default(16))
    return sheet, pen


def _cell(image: Tensor | None) -> Image.Image:
    if image is None:
        return Image.new("RGB", (CELL, CELL), NO_CANDIDATE)
    cell = Image.fromarray(to_picture(image))
    return cell.resize((CELL, CELL), Image.Resampling.NEAREST if max(cell.size) <= CELL else Image.Resampling.LANCZOS)
