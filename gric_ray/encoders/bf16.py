"""Whether `--precision auto` may use bf16 on this processor."""

from pathlib import Path

from gric_ray.embeddings.spec import EncoderSpec
from gric_ray.encoders.cache import cached
from gric_ray.fitting.rows import unit

LEAST_COSINE = 0.9999


def processor_has_bf16() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and not {"amx_bf16", "avx512_bf16"}.isdisjoint(info.read_text().split())


def suits(spec: EncoderSpec) -> bool:
    """The processor has the instructions, and this model's embeddings survive them."""
    if not processor_has_bf16():
        return False
    folder = cached("bf16", spec.fingerprint, lambda to: (to / "cosine").write_text(str(least_cosine(spec))))
    return float((folder / "cosine").read_text()) >= LEAST_COSINE


def least_cosine(spec: EncoderSpec) -> float:
    import torch

    from gric_ray.encoders.probes import probe_images
    from gric_ray.encoders.torch_runtime import TorchRuntime
    from gric_ray.encoders.tower import load_tower

    tower, images = load_tower(spec), probe_images(spec.preprocessing)
    exact, half = (unit(TorchRuntime(tower, torch.device("cpu"), name, 2)(images)) for name in ("fp32", "bf16"))
    return float((exact * half).sum(axis=1).min())
