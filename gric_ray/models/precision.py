"""Resolves `--precision auto` on a CPU: bf16 if it is faster here and barely changes the embeddings, else fp32."""

from dataclasses import replace
from pathlib import Path

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import l2_normalise
from gric_ray.models import cpu
from gric_ray.models.cache import cached, is_cached
from gric_ray.models.encoder import Encoder

MIN_COSINE = 0.999


def is_known(spec: EncoderSpec) -> bool:
    """Tell whether `best_on_cpu` can answer at once, without loading the model."""
    return not cpu.has_bf16() or is_cached("precisions", _key(spec))


def best_on_cpu(spec: EncoderSpec, threads: int = 1) -> tuple[str, str | None]:
    """Choose between fp32 and bf16. Also returns a note if bf16 is faster but too inaccurate for this model."""

    def measure(folder: Path) -> None:
        from gric_ray.models.native.kernels import fastest_float  # these import torch and scikit-learn

        if fastest_float() == "bf16":
            from gric_ray.models.probe_images import probe_images

            images = probe_images(spec.preprocessing)
            encoders = (Encoder(spec=replace(spec, precision=name), threads=threads) for name in ("fp32", "bf16"))
            exact, half = (l2_normalise(encoder.start()(images)) for encoder in encoders)
            (folder / "cosine").write_text(str((exact * half).sum(axis=1).min()))

    if not cpu.has_bf16() or not (found := cached("precisions", _key(spec), measure) / "cosine").exists():
        return "fp32", None
    if (cosine := float(found.read_text())) >= MIN_COSINE:
        return "bf16", None
    return (
        "fp32",
        f"bf16 would be faster here, but its cosine to fp32 falls to {cosine:.4f} for this model; using fp32.",
    )


def _key(spec: EncoderSpec) -> object:
    return spec.fingerprint, spec.preprocessing, cpu.key()
