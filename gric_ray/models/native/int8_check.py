"""Compares a tower's int8 embeddings with fp32, and finds the layers that must stay in fp32 to keep them close.

Some models have a few activations that are hundreds of times the others, so the others round to zero.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.data.rows import Array, l2_normalise
from gric_ray.models.native.float_layers import FIRST_MLP, layers_of, with_float_layers
from gric_ray.models.native.layers import ROTATION, Transformer
from gric_ray.models.native.onnx_session import fp32_runner, start_session
from gric_ray.models.native.runtime import Blocks, Patchifier
from gric_ray.models.native.start import int8_runner, int8_weights
from gric_ray.models.probe_images import held_out_images

MIN_COSINE = 0.995


def find_float_layers(tower: Transformer, spec: EncoderSpec, threads: int) -> tuple[list[str], float, float]:
    """Return the layers to keep in fp32, and the least cosine to fp32 without and with them."""
    inputs = list(map(Patchifier(tower, spec.preprocessing), held_out_images(spec.preprocessing)))
    quantised, exact = int8_weights(tower, spec), l2_normalise(fp32_runner(tower, threads)(inputs))

    def cosines(embeddings: Array) -> Array:
        return np.asarray(np.nan_to_num(l2_normalise(embeddings) * exact).sum(axis=1))

    def least_cosine(layers: Sequence[str]) -> float:
        return float(cosines(int8_runner(tower, with_float_layers(quantised, tower, layers), threads)(inputs)).min())

    before = after = least_cosine([])
    chosen = list[str]()
    if before < MIN_COSINE:
        alone = {layer: cosines(found).mean() for layer, found in _each_alone(tower, quantised, inputs, threads)}
        worst_first = sorted(alone, key=alone.__getitem__)
        while after < MIN_COSINE and len(chosen) < len(worst_first):
            after = least_cosine(chosen := worst_first[: len(chosen) + 1 + len(chosen) // 4])
    return [layer for layer in layers_of(tower) if layer in chosen], before, after


def _each_alone(
    tower: Transformer, quantised: Mapping[str, Array], inputs: Sequence[Array], threads: int
) -> Iterator[tuple[str, Array]]:
    """Yield each layer with the embeddings that result when it alone is in int8."""
    rotation, layers = quantised[ROTATION], layers_of(tower)
    all_tokens, pool = replace(tower, shape=replace(tower.shape, pooled=None)), tower.pool.rotated(rotation)

    def block(at: int, *, int8: str = "") -> Blocks:
        floats = [layer for layer in layers if layer.startswith(f"{at}.") and layer != int8]
        weights = {key.partition("."): value for key, value in with_float_layers(quantised, tower, floats).items()}
        own = {f"0.{name}": value for (number, _, name), value in weights.items() if number == str(at)}
        return start_session(all_tokens, own, threads)

    exact = [block(at) for at in range(len(tower.blocks))]
    tokens = [tower.stem.rotated(rotation)(np.concatenate(inputs), tower.shape)]
    for at in range(len(exact)):
        for layer in (layer for layer in layers if layer.startswith(f"{at}.") and layer != FIRST_MLP):
            (last,) = functools.reduce(lambda x, run: run(x), exact[at + 1 :], block(at, int8=layer)(tokens))
            yield layer, np.stack([pool(one, tower.shape) for one in last])
        tokens = exact[at](tokens)
