"""Multiplies uint8 inputs by int8 weights on oneDNN's kernels, through private torch operators."""

import logging
from functools import cache

import numpy as np
import torch

from gric_ray.data.rows import Array
from gric_ray.errors import first_line
from gric_ray.models.native.float_steps import Linear, emulated_linear
from gric_ray.models.native.layers import ZERO_POINT, Affine
from gric_ray.models.native.torch_blocks import ACTIVATIONS, NO_ACTIVATION

log = logging.getLogger(__name__)


def int8_linear(
    rows: int, layer: Affine, scale: Array, zero: int, post_op: tuple[str, str], output: torch.dtype
) -> Linear:
    """Build a linear layer from int8 weights with a `scale` for each output. It takes uint8 levels around `zero`."""
    weight = torch.ops.onednn.qlinear_prepack(torch.tensor(layer.weight).contiguous(), [rows, layer.weight.shape[1]])
    # Subtracting the zero point in the bias is quicker than leaving it to oneDNN.
    bias = torch.tensor(layer.bias - zero * layer.weight.sum(axis=1) * scale, dtype=torch.float32)
    weights = weight, torch.tensor(scale), torch.zeros(len(scale), dtype=torch.int32), bias
    product = torch.ops.onednn.qlinear_pointwise.default
    return lambda levels: product(levels, 1.0, 0, *weights, 1.0, 0, output, post_op[0], [], post_op[1])


@cache
def private_ops_work() -> bool:
    """Check torch's private int8 operators against public ones, since any torch release may change them."""
    random = np.random.default_rng(0)
    layer = Affine(random.integers(-64, 64, (16, 16), np.int8), random.standard_normal(16, np.float32))
    levels, scale = torch.from_numpy(random.integers(0, 256, (16, 16), np.uint8)), np.full(16, 1e-4, np.float32)
    floats = Affine(layer.weight * scale[:, None], layer.bias)
    try:
        for post_op in (NO_ACTIVATION, *ACTIVATIONS.values()):
            for output in (torch.float32, torch.bfloat16):
                found = int8_linear(len(levels), layer, scale, ZERO_POINT, post_op, output)(levels)
                expected = emulated_linear(torch.float32, floats, post_op)(levels.float() - ZERO_POINT)
                if not torch.allclose(found.float(), expected, rtol=0.02, atol=0.02):
                    raise ValueError("they give wrong results")
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        log.warning("This torch's int8 operators cannot be used (%s), so slower ones run instead.", first_line(error))
        return False
    return True
