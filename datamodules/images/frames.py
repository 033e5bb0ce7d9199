"""The size that a compressed frame states for itself. Its decoder goes by that, whatever the file around it says."""

import re
import struct
from collections.abc import Iterator

JPEG_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd9\xff])")
"""Of a segment that has a length."""
JPEG_FRAME_HEADERS = {*range(0xC0, 0xD0), 0xDE, 0xF7} - {0xC4, 0xCC}
JPEG_START_OF_SCAN = 0xDA
JPEG_2000_START = b"\xff\x4f\xff\x51"
PNG_START = b"\x89PNG"
MAX_CHANNELS = 4

Size = tuple[int, int, int]
"""Width, height and channels."""


def check_frame(frame: bytes, width: int, height: int, *, may_be_smaller: bool = False) -> None:
    """Raises ValueError unless a JPEG, JPEG-LS, JPEG 2000 or PNG frame has the size that its file's header gives."""
    try:
        sizes = list(_stated_sizes(frame))
    except struct.error:
        sizes = []
    if not sizes:
        raise ValueError("its compressed frame is damaged, and states no size")
    for own_width, own_height, channels in sizes:
        is_inside = 0 < own_width <= width and 0 < own_height <= height
        if not (is_inside if may_be_smaller else (own_width, own_height) == (width, height)):
            raise ValueError(f"its frame has {own_width}x{own_height} px, unlike its header's {width}x{height}")
        if channels > MAX_CHANNELS:
            raise ValueError(f"its frame has {channels} channels")


def _stated_sizes(frame: bytes) -> Iterator[Size]:
    if frame.startswith(PNG_START):
        if frame[12:16] == b"IHDR":
            width, height = struct.unpack_from(">II", frame, 16)
            yield width, height, 1
    elif frame.startswith(JPEG_2000_START):
        yield _jpeg_2000_size(frame, 0)
    elif frame[4:8] == b"jP  ":
        yield _jpeg_2000_size(frame, _codestream_start(frame))
    else:
        yield from _jpeg_sizes(frame)


def _jpeg_sizes(frame: bytes) -> Iterator[Size]:
    """Of each frame header before the first scan (ITU-T T.81, B.2.2, and T.87, C.2.2)."""
    position = 0
    while (marker := JPEG_MARKER.search(frame, position)) and marker[1][0] != JPEG_START_OF_SCAN:
        if marker[1][0] in JPEG_FRAME_HEADERS:
            height, width, channels = struct.unpack_from(">HHB", frame, marker.end() + 3)
            yield width, height, channels
        position = marker.end() + struct.unpack_from(">H", frame, marker.end())[0]


def _jpeg_2000_size(frame: bytes, start: int) -> Size:
    """From the SIZ segment (ITU-T T.800, A.5.1)."""
    right, bottom, left, top, channels = struct.unpack_from(">4I16xH", frame, start + 8)
    return right - left, bottom - top, channels


def _codestream_start(frame: bytes) -> int:
    """Walks the boxes that some writers wrap a JPEG 2000 frame in (T.800, I.4)."""
    position = 0
    while True:
        length, kind = struct.unpack_from(">I4s", frame, position)
        header = 16 if length == 1 else 8
        if kind == b"jp2c":
            return position + header
        position += max(struct.unpack_from(">Q", frame, position + 8)[0] if length == 1 else length, header)
