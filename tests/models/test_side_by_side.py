from dataclasses import replace

import numpy as np
import pytest
import torch

from gric_ray.models.encoder import Encoder
from gric_ray.models.model import describe
from gric_ray.models.side_by_side import SideBySide


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_any_number_of_images_gets_its_embeddings_in_order(clip, precision):
    encoder = Encoder(spec=replace(describe(clip).spec, precision=precision), threads=3)
    images = list(np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype=np.uint8))
    runtime, expected = SideBySide(encoder), replace(encoder, threads=1).start()(images)
    for count in range(1, 9):
        np.testing.assert_allclose(
            runtime(images[:count]), expected[:count], atol=1e-5 if precision == "fp32" else 0.05
        )


def test_each_copy_keeps_its_own_number_of_torch_threads(clip):
    runtime = SideBySide(Encoder(spec=replace(describe(clip).spec, precision="bf16"), threads=3))
    threads = (runtime._shared_thread, *runtime._own_threads)
    assert [thread.submit(torch.get_num_threads).result() for thread in threads] == [3, 1, 1, 1]
