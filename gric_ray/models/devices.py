"""Checks whether torch can use the GPU that Ray has detected, and moves models to it."""

from typing import TYPE_CHECKING, TypeVar

from gric_ray.errors import InputError, first_line

if TYPE_CHECKING:
    import torch

M = TypeVar("M", bound="torch.nn.Module")

CPU, CUDA, APPLE = "cpu", "cuda", "mps"


def usable_gpu() -> tuple[str, str | None]:
    """Return the GPU's device type and None, or else "cpu" and the reason why the GPU cannot be used.

    It runs a small computation, because torch also lists GPUs that it has no kernels for.
    """
    import torch

    if torch.backends.mps.is_available():
        kind = APPLE
    elif torch.backends.cuda.is_built():
        kind = CUDA
    else:
        return CPU, f"torch {torch.__version__} is not built for it"
    try:
        torch.ones(8, 8, dtype=torch.float16, device=kind).square().sum().item()
    except (RuntimeError, AssertionError) as error:
        return CPU, first_line(error)
    return kind, None


def is_out_of_memory(error: RuntimeError) -> bool:
    """Tell whether an error means that the GPU's memory is full.

    Only torch's CUDA allocator has an error type for it. Apple's GPUs, cuBLAS, cuDNN and the compiler say so in text.
    """
    import torch

    signs = ("out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def to_device(model: M, device: "torch.device") -> M:
    """Move a model's weights to the device. Raises InputError if they do not fit."""
    try:
        return model.to(device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    raise InputError(
        "the GPU has too little memory for the model; free some, raise --gpus-per-actor, or set it to 0 to use CPUs"
    )
