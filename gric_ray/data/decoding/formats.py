"""Recognises image files. The name decides which files are tried; only the contents decide which decoder is used."""

import functools
import importlib.util

from PIL import Image

SIGNATURE_BYTES = 132
NUMPY_MAGIC = b"\x93NUMPY"
TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
CODECS_HINT = "the codecs extra: pip install '.[codecs]'"

# Not every format that Pillow opens: EPS, for one, runs Ghostscript on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "ICO", "PSD", "QOI", "HEIF")
# Includes pictures that cannot be decoded, so that they become error rows and do not vanish.
_IMAGE_SUFFIXES = frozenset(
    "jpg jpeg jpe jfif png apng webp gif bmp tif tiff avif jp2 j2k ppm pgm pbm pnm ico psd qoi mpo heic heif hif "
    "jxl svg exr hdr tga dcm dicom dng cr2 cr3 nef arw orf raf rw2".split()
)
_OTHER_SUFFIXES = frozenset(
    "txt md rst csv tsv json jsonl yaml yml xml xmp html log ini cls npy npz pt pkl pdf doc docx xls xlsx py ipynb "
    "sh db zip tar gz tgz parquet crc mp4 mov avi mkv webm mp3 wav aae".split()
)
_HEIF_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"heim", b"heis", b"mif1", b"msf1")
# The modules of the heic and codecs extras, and those that pydicom decodes with if they are installed.
_OPTIONAL_CODECS = ("pillow_heif", "imagecodecs", "gdcm", "pylibjpeg", "libjpeg", "openjpeg", "jpeg_ls", "rle")


def is_image_by_name(name: str) -> bool | None:
    """Tell from its name whether a file is an image. Returns None if the name does not say."""
    if name.rpartition("/")[2] == "DICOMDIR":
        return False
    suffix = name.rpartition("/")[2].rpartition(".")[2].lower() if "." in name else ""
    return True if suffix in _IMAGE_SUFFIXES else False if suffix in _OTHER_SUFFIXES else None


def has_heif_support() -> bool:
    return importlib.util.find_spec("pillow_heif") is not None


@functools.cache
def decodable_formats() -> tuple[str, ...]:
    """List the Pillow formats that are both allowed and installed, registering HEIF if it is available."""
    Image.init()
    if has_heif_support():
        import pillow_heif

        pillow_heif.register_heif_opener()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def has_codecs() -> bool:
    """Tell whether the optional imagecodecs package is installed."""
    return importlib.util.find_spec("imagecodecs") is not None


def installed_codecs() -> tuple[str, ...]:
    """List the optional packages that are installed and let more images decode."""
    return tuple(filter(importlib.util.find_spec, _OPTIONAL_CODECS))


def is_dicom(head: bytes) -> bool:
    return head[128:132] == b"DICM"


def is_heif(head: bytes) -> bool:
    return head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS


def suffix_of(data: bytes) -> str:
    """Guess a file suffix from an image's bytes, for an image that has no file name."""
    if is_dicom(data) or data.startswith(NUMPY_MAGIC):
        return ".dcm" if is_dicom(data) else ".npy"
    kind = next(
        (name for name in decodable_formats() if (accepts := Image.OPEN[name][1]) and accepts(data[:32])), "bin"
    )
    return {"JPEG": ".jpg", "JPEG2000": ".jp2"}.get(kind, f".{kind.lower()}")


def has_image_signature(head: bytes) -> bool:
    """Tell whether a file's first `SIGNATURE_BYTES` are those of a known image format."""
    checks = (Image.OPEN[name][1] for name in decodable_formats())
    return len(head) >= 16 and (is_heif(head) or is_dicom(head) or any(accepts and accepts(head) for accepts in checks))
