"""Decodes one image file to its upright values."""

import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fl_lightning.datamodules.images.dicom import is_dicom, read_dicom
from fl_lightning.datamodules.images.frames import MAX_CHANNELS, PNG_START, check_frame
from fl_lightning.datamodules.images.pixels import BYTE_RANGE, MAX_PIXELS, Pixels, check_pixel_count
from fl_lightning.errors import located

FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
"""Pillow goes by a file's content, and would hand some other formats to outside programs."""
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
TIFF_STREAM_CODECS = re.compile(r"NONE|LZW|(ADOBE_)?DEFLATE|PIXTIFF|PACKBITS|LZMA|ZSTD.*")
"""Their output is cut at the size that the header gives."""
TIFF_FRAME_CODECS = re.compile(r"(ALT_)?JPEG(_LOSSY)?|(APERIO_JP|JPEG_?)2000.*|PNG")
"""Each of their strips or tiles states a size of its own."""
ANY_TILE = 4096**2
"""A small image may have tiles of so many pixels."""


@contextmanager
def decoding(path: Path, origin: str | None = None) -> Iterator[None]:
    """Names the file, and the row that lists it, in any error. The decoders raise many kinds on a damaged file."""
    place = f"cannot read the image {path}"
    with located(f"{origin}: {place}" if origin else place, Exception), warnings.catch_warnings(action="ignore"):
        yield


def decode(path: Path) -> Pixels:
    try:
        pixels = _decode(path)
    except Image.DecompressionBombError:  # Pillow's own limit is higher than ours, and it checks first.
        raise ValueError(f"it is above the limit of {MAX_PIXELS:,} pixels") from None
    if not pixels.is_whole and not np.isfinite(pixels.values).all():
        raise ValueError("it has pixels that are not finite")
    return pixels


def _decode(path: Path) -> Pixels:
    if is_dicom(path):
        return read_dicom(path)
    with path.open("rb") as file:
        start = file.read(26)
    if start.startswith(TIFF_STARTS) and (deep := _deep_tiff(path)):
        return deep
    with Image.open(path, formats=FORMATS) as image:
        check_pixel_count(*image.size)
        # Pillow keeps only the high byte of 16-bit colour. A PNG's 25th byte is its depth.
        if start.startswith(PNG_START) and start[24] == 16 and not image.mode.startswith("I"):
            import imagecodecs

            values = imagecodecs.png_decode(path.read_bytes())
            return _deep(_upright(values, image.getexif().get(ExifTags.Base.Orientation, 1)))
        upright = ImageOps.exif_transpose(image)
        if upright.mode == "F" or upright.mode.startswith("I"):
            return _deep(np.asarray(upright))
        grey = Image.getmodebase(upright.mode) == "L"
        return Pixels(np.asarray(upright.convert("L" if grey else "RGB")), "bytes", BYTE_RANGE)


def tiff_mask(path: Path, decoded: np.ndarray) -> np.ndarray:
    """A decoded mask with the values that were stored. A TIFF may tell viewers to show zero as white."""
    with path.open("rb") as file:
        if not file.read(4).startswith(TIFF_STARTS) or is_dicom(path):
            return decoded
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        if len(tiff.pages) > 1 and tiff.pages[1].shape == page.shape:
            raise ValueError(f"it has {len(tiff.pages)} pages; save one mask with a value for each class, or NIfTI")
        is_inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and decoded.dtype == np.uint8
    return 255 - decoded if is_inverted else decoded


def palette_of(path: Path) -> dict[int, np.ndarray]:
    """The colour of each index that a picture's pixels use. Empty for a picture without a palette."""
    with suppress(UnidentifiedImageError), Image.open(path, formats=FORMATS) as image:
        if image.mode == "P":
            indices, firsts = np.unique(np.asarray(image), return_index=True)
            return dict(zip(indices.tolist(), np.asarray(image.convert("RGB")).reshape(-1, 3)[firsts], strict=True))
    return {}


def _deep_tiff(path: Path) -> Pixels | None:
    import tifffile

    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        _check_tiff_size(page)
        if not isinstance(page.bitspersample, int) or page.bitspersample <= 8:
            return None
        _check_tiff_frames(page)
        values = np.moveaxis(page.asarray(), page.axes.index("S"), -1) if "S" in page.axes else page.asarray()
        values = _upright(values, int(page.tags.valueof("Orientation", 1)))
        return _deep(values, page.bitspersample, inverted=page.photometric == tifffile.PHOTOMETRIC.MINISWHITE)


def _check_tiff_size(page: Any) -> None:
    """Decoders take memory for a whole tile, however little of it the image fills."""
    check_pixel_count(page.imagewidth, page.imagelength)
    if page.tilewidth * page.tilelength > max(ANY_TILE, 4 * page.imagewidth * page.imagelength):
        raise ValueError(f"its tiles of {page.tilewidth}x{page.tilelength} px are far larger than the image")
    if max(page.size, math.prod(page.chunks)) > MAX_CHANNELS * MAX_PIXELS:
        raise ValueError(f"its channels and slices are above the limit of {MAX_CHANNELS * MAX_PIXELS:,} values")


def _check_tiff_frames(page: Any) -> None:
    codec = getattr(page.compression, "name", str(page.compression))
    if TIFF_STREAM_CODECS.fullmatch(codec):
        return
    if not TIFF_FRAME_CODECS.fullmatch(codec):
        raise ValueError(f"it is compressed by {codec}; save it with Deflate or LZW")
    width, height = page.tilewidth or page.imagewidth, page.tilelength or page.rowsperstrip
    for frame, _ in page.parent.filehandle.read_segments(page.dataoffsets, page.databytecounts):
        if frame:
            check_frame((page.jpegheader or b"") + frame, width, height, may_be_smaller=True)


def _deep(values: np.ndarray, bits: int = 16, *, inverted: bool = False) -> Pixels:
    if values.ndim == 3:
        values = values[..., :3] if values.shape[-1] >= 3 else values[..., 0]
    own_range = (0, 2.0**bits - 1) if bits < 16 else None
    return Pixels(values, "float" if values.dtype.kind == "f" else "whole", own_range, inverted)


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Applies an EXIF orientation, from 1 to 8."""
    values = values.swapaxes(0, 1) if orientation > 4 else values
    values = values[:, ::-1] if orientation in (2, 3, 6, 7) else values
    return values[::-1] if orientation in (3, 4, 7, 8) else values
