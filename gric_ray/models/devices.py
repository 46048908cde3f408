"""Checks whether torch can use the GPU that Ray has detected."""

from gric_ray.errors import first_line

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
