"""Decodes and resizes JPEGs on the model's device with torchvision, for --gpu-decode."""

from collections.abc import Sequence

import torch
from PIL import Image

from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.data.rows import Array
from gric_ray.errors import BadImageError, InputError, first_line


def decode_jpegs(jpegs: Sequence[Array], preprocessing: Preprocessing, device: torch.device) -> torch.Tensor:
    """Decode, resize and crop JPEG files to one (n, height, width, 3) uint8 tensor on `device`."""
    try:
        from torchvision.io import ImageReadMode, decode_jpeg
    except (ImportError, RuntimeError) as error:
        raise InputError(f"--gpu-decode needs a torchvision built for this torch ({first_line(error)})") from error
    if device.type == "cuda":
        # nvJPEG writes on a stream of its own, without waiting for ours, into memory that ours has freed and may still
        # be reading (pytorch/vision#9606). Called on the stream that copies, this does not wait for the model.
        torch.cuda.current_stream().synchronize()
    try:
        images = decode_jpeg([torch.tensor(jpeg) for jpeg in jpegs], ImageReadMode.RGB, device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise BadImageError(f"damaged image: {first_line(error)}") from error
    # Launching a kernel takes longer than running it on one image, so the whole batch is rounded at once.
    resized = torch.stack([_resize(image, preprocessing) for image in images])
    return resized.round_().clamp_(0, 255).to(torch.uint8).permute(0, 2, 3, 1)


def _resize(image: torch.Tensor, preprocessing: Preprocessing) -> torch.Tensor:
    size = preprocessing.resized(*image.shape[1:])
    mode = "bilinear" if preprocessing.resample == Image.Resampling.BILINEAR else "bicubic"
    scaled = torch.nn.functional.interpolate(image[None].float(), size, mode=mode, antialias=True)[0]
    if size == preprocessing.crop:
        return scaled
    (top, left), (height, width) = preprocessing.crop_corner(*size), preprocessing.crop
    return scaled[:, top : top + height, left : left + width].clone()  # a view would keep all of a long strip
