"""torch has no upper version bound, so its private oneDNN operators may vanish or change."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from gric_ray.models.native import float_steps
from gric_ray.models.native.layers import Affine
from gric_ray.models.native.torch_blocks import ACTIVATIONS, NO_ACTIVATION

RANDOM = np.random.default_rng(1)
LAYER = Affine(RANDOM.standard_normal((24, 32), np.float32), RANDOM.standard_normal(24, np.float32))
X = torch.from_numpy(RANDOM.standard_normal((5, 32), np.float32))


def operators(linear):
    return SimpleNamespace(
        _reorder_linear_weight=lambda weight, rows: weight, _linear_pointwise=SimpleNamespace(default=linear)
    )


CHANGES = {
    "missing": SimpleNamespace(),
    "another signature": operators(torch.ops.aten.linear.default),
    "another meaning": operators(lambda x, weight, bias, *_: x @ weight.T + bias),
}


@pytest.fixture(autouse=True)
def _check_again():
    float_steps._private_ops_work.cache_clear()
    yield
    float_steps._private_ops_work.cache_clear()


def outputs(dtype):
    return [
        float_steps.packed_linear(dtype, len(X), LAYER, post_op)(X)
        for post_op in (NO_ACTIVATION, *ACTIVATIONS.values())
    ]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch is built without oneDNN")
def test_the_installed_torch_takes_the_fast_path():
    assert float_steps._private_ops_work(torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("change", CHANGES)
def test_public_operators_take_over_with_the_same_result(monkeypatch, warned, change, dtype):
    expected = outputs(dtype)
    float_steps._private_ops_work.cache_clear()
    warned.clear()
    monkeypatch.setattr(torch.ops, "mkldnn", CHANGES[change])
    torch.testing.assert_close(outputs(dtype), expected)
    assert len(warned) == 1
    assert "oneDNN operators cannot be used" in warned[0]
