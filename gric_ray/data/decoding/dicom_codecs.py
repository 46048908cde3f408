"""A pydicom decoding plugin that gives imagecodecs the compressions which Pillow lacks.

pydicom's own plugins need a different package for nearly each one, and for 12-bit JPEG one under the GPL.
"""

import contextlib
from typing import Any

from gric_ray.data.decoding.deep_jpeg import jpeg_values
from gric_ray.data.decoding.formats import has_codecs

PLUGIN = "gric-ray"


def register(decoder: Any) -> None:
    """Add this plugin to a pydicom decoder, after its own, if imagecodecs is installed and reads its compression."""
    if PLUGIN not in decoder.available_plugins and is_available(decoder.UID):
        with contextlib.suppress(ValueError):  # another thread has just added it
            decoder.add_plugin(PLUGIN, (__name__, decode_frame.__name__))


def is_available(syntax: str) -> bool:
    """Tell whether the plugin can decode a transfer syntax. pydicom calls this by name."""
    from pydicom import uid

    supported = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes)
    return syntax in supported and has_codecs()


def decode_frame(data: bytes, runner: Any) -> bytes:
    """Decompress one frame to its stored values. pydicom corrects their sign and converts their colours."""
    import imagecodecs
    from pydicom import uid

    # A frame that is larger than the file's header says does not fit, and so cannot get past the size limits.
    out: Any = bytearray(runner.rows * runner.columns * runner.samples_per_pixel * runner.pixel_dtype.itemsize)
    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        values = imagecodecs.jpeg2k_decode(data, out=out)
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(data, out=out)
    else:
        unconverted = "RGB" if runner.samples_per_pixel == 3 else None
        values = jpeg_values(data, colorspace=unconverted, outcolorspace=unconverted, out=out)
    runner.set_option("planar_configuration", 0)
    return bytes(values.astype(runner.pixel_dtype).tobytes())
