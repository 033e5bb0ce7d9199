"""Decodes a folder tree's images, whatever their format, size, channels and depth, into one uint8 array."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from fl_lightning.datamodules.corpus import Corpus, Split, check_size
from fl_lightning.datamodules.folder_tree import scan
from fl_lightning.errors import UserError

MAX_PIXELS = 64_000_000
"""The largest image that is decoded."""
DEFAULT_SIDE = 128
"""Without `image_size`, images take the most common size, scaled down to at most this."""
FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
"""Pillow goes by a file's content, and would hand some other formats to outside programs."""
COLOUR_SPREAD = 8
"""Channels that never differ by more than this are a grey image saved as colour."""


def read_folder(root: Path, image_size: int | None) -> Corpus:
    entries = scan(root)
    pixels = _decode([entry.path for entry in entries], image_size)
    classes = sorted({entry.label for entry in entries}, key=str.casefold)
    sites = sorted({entry.site for entry in entries if entry.site is not None}, key=str.casefold)
    class_ids, site_ids = ({name: index for index, name in enumerate(names)} for names in (classes, sites))
    everything = Split(
        pixels,
        torch.tensor([class_ids[entry.label] for entry in entries]),
        torch.tensor([site_ids[entry.site or ""] for entry in entries]) if sites else None,
    )
    splits = {
        name: everything[torch.tensor([entry.split == name for entry in entries])]
        for name in {entry.split for entry in entries}
    }
    return Corpus(
        train=splits["train"],
        validation=splits.get("validation"),
        test=splits.get("test"),
        class_names=tuple(classes),
        site_names=tuple(sites),
    )


def _decode(paths: Sequence[Path], side: int | None) -> torch.Tensor:
    sizes: Counter[tuple[int, int]] = Counter()
    channels = 1
    for path in paths:
        with _opened(path) as image:
            sizes[image.size] += 1
            channels = max(channels, 1 if Image.getmodebase(image.mode) == "L" else 3)
    width, height = (side, side) if side else sizes.most_common(1)[0][0]
    shrink = 1 if side else min(1, DEFAULT_SIDE / max(width, height))
    width, height = max(round(width * shrink), 1), max(round(height * shrink), 1)
    check_size(len(paths) * channels * width * height, f"{len(paths)} images of {width}x{height} px")

    pixels = np.empty((len(paths), channels, height, width), dtype=np.uint8)
    coloured = False
    for row, path in enumerate(paths):
        with _opened(path) as image:
            upright = _eight_bit(ImageOps.exif_transpose(image)).convert("L" if channels == 1 else "RGB")
            array = np.atleast_3d(np.asarray(upright.resize((width, height), Image.Resampling.BILINEAR)))
        pixels[row] = array.transpose(2, 0, 1)
        coloured = coloured or (channels == 3 and np.ptp(pixels[row], axis=0).max() > COLOUR_SPREAD)
    return torch.from_numpy(pixels if coloured or channels == 1 else pixels[:, 1:2].copy())


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep images at 255, which turns a 16-bit scan white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image, dtype=np.float32)
    if not np.isfinite(values).all():
        raise ValueError("it has pixels that are not finite")
    values = values - min(values.min(), 0)
    # Scanners often fill only 10 or 12 of a file's 16 bits.
    tops = [1, 255] if image.mode == "F" else [255]
    top = next((top for top in [*tops, 1023, 4095, 65535] if values.max() <= top), values.max())
    return Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width}x{image.height} px is above the limit of {MAX_PIXELS:,} pixels")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"cannot read the image {path}: {error}") from error
