"""Replaces Pillow's size limits and silences its warnings while any thread decodes.

Real cameras and editors exceed those limits. Both settings are global to the process, so the first thread to start
decoding changes them, and the last one to finish restores them.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from PIL import Image, PngImagePlugin

_lock, _originals = threading.Lock(), ExitStack()
_asked: list[int] = []  # the pixel limit of each block that is running


@contextmanager
def pillow_limits(max_pixels: int) -> Iterator[None]:
    """Let Pillow open images of up to `max_pixels` within the block. Of several threads' limits, the largest holds."""
    with _lock:
        if not _asked:
            _originals.enter_context(warnings.catch_warnings(action="ignore"))
            _originals.callback(_set, Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK)
        _asked.append(max_pixels)
        _set(max(_asked), PngImagePlugin.MAX_TEXT_MEMORY)
    try:
        yield
    finally:
        with _lock:
            _asked.remove(max_pixels)
            if _asked:
                Image.MAX_IMAGE_PIXELS = max(_asked)
            else:
                _originals.close()


def _set(max_pixels: int | None, max_text_bytes: int) -> None:
    Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = max_pixels, max_text_bytes
