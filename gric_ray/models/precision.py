"""Checks the quicker precisions of a CPU against fp32, once for each model and machine."""

import json
from dataclasses import replace
from pathlib import Path

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import l2_normalise
from gric_ray.models import cpu
from gric_ray.models.cache import cached, is_cached
from gric_ray.models.checkpoints import checkpoint_of
from gric_ray.models.encoder import Encoder
from gric_ray.models.native.loading import read_vision
from gric_ray.models.native.start import fastest_float
from gric_ray.wording import counted

MIN_COSINE = 0.999


def is_auto_cached(spec: EncoderSpec) -> bool:
    """Tell whether `best_on_cpu` can answer at once, without loading the model."""
    return not cpu.has_bf16() or is_cached("precisions", _key(spec))


def best_on_cpu(spec: EncoderSpec, threads: int = 1) -> tuple[str, str | None]:
    """Resolve `--precision auto`: bf16 if it is faster here and barely changes the embeddings, else fp32.

    Also returns a note if bf16 is faster but too inaccurate for this model.
    """

    def measure(folder: Path) -> None:
        if fastest_float() == "bf16":
            from gric_ray.models.probe_images import probe_images  # imports scikit-learn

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


def is_int8_checked(spec: EncoderSpec) -> bool:
    """Tell whether `check_int8` can answer at once, without loading the model."""
    return is_cached("int8-checks", _key(spec))


def check_int8(spec: EncoderSpec, threads: int = 1) -> tuple[tuple[str, ...], str | None]:
    """Return the layers of a native model that are too inexact in int8, and a note if there are any."""

    def measure(folder: Path) -> None:
        from gric_ray.models.native.int8_check import find_float_layers

        tower = read_vision(checkpoint_of(spec).folder, spec.preprocessing.crop)
        assert tower
        (folder / "found.json").write_text(json.dumps(find_float_layers(tower, spec, threads)))

    layers, before, after = json.loads((cached("int8-checks", _key(spec), measure) / "found.json").read_text())
    note = (
        f"In int8 this model's cosine to fp32 falls to {before:.4f} on test images. Keeping "
        f"{counted(len(layers), 'layer')} in fp32 raises it to {after:.4f}, at some cost in speed: {', '.join(layers)}."
    )
    return tuple(layers), note if layers else None


def _key(spec: EncoderSpec) -> object:
    return spec.fingerprint, spec.preprocessing, cpu.key()
