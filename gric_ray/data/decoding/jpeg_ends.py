"""Some cameras write a whole JPEG and no end mark. With a mark added, libjpeg would also fill a cut file with grey."""

import io
import re

from PIL import Image

END = b"\xff\xd9"
_FILLER = b"\x5a\xa5\x3c" * 64


def is_whole(data: bytes) -> bool:
    """If the last block is there, what follows it changes nothing."""

    def pixels(ending: bytes) -> bytes:
        return Image.open(io.BytesIO(data + ending), formats=["JPEG"]).tobytes()

    return _has_every_scan(data) and pixels(END) == pixels(_FILLER + END)


def _has_every_scan(data: bytes) -> bool:
    """A progressive file may be cut between two scans. Each component needs the last bit of its last coefficient."""
    image = Image.open(io.BytesIO(data), formats=["JPEG"])
    if not image.info.get("progressive"):
        return True
    scans = re.findall(rb"(?s)\xff\xda\x00\x08\x01(.).[\x01-\x3f]\x3f[\x00\x10]", data)
    return len(set(scans)) >= len(image.getbands())
