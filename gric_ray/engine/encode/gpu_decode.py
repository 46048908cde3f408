"""Checks that torchvision works before a job with --gpu-decode spends money on GPU nodes."""

import io
from functools import partial

from PIL import Image

from gric_ray.engine.cluster.resources import Cluster
from gric_ray.engine.cluster.tasks import run_on_worker
from gric_ray.errors import InputError, first_line
from gric_ray.settings import Settings


def check_before_gpu_nodes_start(settings: Settings) -> None:
    """If the job's GPU nodes are still to come, check on the driver, whose installation they normally share."""
    if _gpu_share(settings) and not Cluster.now().total("GPU"):
        _require_torchvision("the machine that runs the job's driver")


def check_gpu_decode(settings: Settings, max_gpus: float) -> None:
    """Check on a GPU node if the cluster has one, and otherwise on the driver."""
    if (gpus := _gpu_share(settings)) and Cluster.now().total("GPU"):
        run_on_worker(partial(_require_torchvision, "the GPU's node", only_with_cuda=True), gpus=min(gpus, max_gpus))
    else:
        check_before_gpu_nodes_start(settings)


def _gpu_share(settings: Settings) -> float:
    """Return an encoder's share of a GPU, or 0 if no GPU will be asked to decode."""
    return Cluster.now().gpu_share(settings) if settings.gpu_decode and settings.precision != "int8" else 0


def _require_torchvision(where: str, *, only_with_cuda: bool = False) -> None:
    """Decode a small JPEG, since torchvision can import even though its image library has failed to load."""
    import torch

    if only_with_cuda and not torch.cuda.is_available():  # the job warns, and CPUs decode
        return
    Image.new("RGB", (8, 8)).save(jpeg := io.BytesIO(), "JPEG")
    try:
        from torchvision.io import decode_jpeg

        decode_jpeg(torch.frombuffer(bytearray(jpeg.getvalue()), dtype=torch.uint8))
    except Exception as error:  # a build for another torch fails with many types of error
        raise InputError(
            f"--gpu-decode needs a torchvision built for torch {torch.__version__} on {where} ({first_line(error)}); "
            "install it on every node, or leave the flag out"
        ) from error
