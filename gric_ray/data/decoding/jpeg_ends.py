"""Tells a complete JPEG that only lacks its end marker, as some cameras write, from a truncated one.

Appending the marker is no test by itself, because libjpeg then fills the rest of a truncated image with grey.
"""

import io
import re

from PIL import Image

END = b"\xff\xd9"
_FILLER = b"\x5a\xa5\x3c" * 64


def is_complete(data: bytes) -> bool:
    """Tell whether a JPEG has all its image data. If it has, appending junk does not change its pixels."""

    def pixels(ending: bytes) -> bytes:
        return Image.open(io.BytesIO(data + ending), formats=["JPEG"]).tobytes()

    return _has_every_scan(data) and pixels(END) == pixels(_FILLER + END)


def _has_every_scan(data: bytes) -> bool:
    """Check that a progressive JPEG was not cut between two scans.

    Each colour component needs the scan that holds the last bit of its last coefficient.
    """
    image = Image.open(io.BytesIO(data), formats=["JPEG"])
    if not image.info.get("progressive"):
        return True
    scans = re.findall(rb"(?s)\xff\xda\x00\x08\x01(.).[\x01-\x3f]\x3f[\x00\x10]", data)
    return len(set(scans)) >= len(image.getbands())
