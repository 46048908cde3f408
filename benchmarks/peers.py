"""Baselines: common ways to embed images. `python -m benchmarks.peers NAME MODEL IMAGES OUT PREPARED` runs one of them.

Each writes one .npz per batch to OUT, with the file names, the embeddings, and the model's start and end times.
"""

import importlib.util
import os
import sys
import time
import uuid
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.peer_engines import onnx_runtime, openvino, pytorch

BATCH, CALIBRATION_IMAGES = 32, 16


class Model:
    def __init__(self, name, out, run=None):
        self.run, self.out = run or pytorch(name), out

    def embed(self, paths, pixels):
        began = time.time()
        vectors = self.run(np.asarray(pixels, np.float32))
        names = [Path(path).name for path in paths]
        np.savez(f"{self.out}/{uuid.uuid4().hex}.npz", names=names, vectors=vectors, times=[began, time.time()])
        return vectors


def processor_of(model):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(model)


def loop(engine, model, images, out, prepared, **options):
    """Embed with a DataLoader that has one worker per core, and the model's own image processor."""
    from PIL import Image
    from torch.utils.data import DataLoader

    processor, files = processor_of(model), sorted(Path(images).iterdir())

    def load(paths):
        return paths, processor([Image.open(p).convert("RGB") for p in paths], return_tensors="pt")["pixel_values"]

    run = engine(model, Path(prepared), lambda: load(files[:CALIBRATION_IMAGES])[1].numpy(), **options)
    encoder, workers = Model(model, out, run), {"num_workers": os.cpu_count(), "multiprocessing_context": "fork"}
    for paths, pixels in DataLoader(files, BATCH, collate_fn=load, **workers):
        encoder.embed(paths, pixels)


def ray_recipe(model, images, out, _):
    """Embed with read_images, map and map_batches, as in Ray's guide to batch inference."""
    import ray

    from gric_ray.engine.cluster.session import start_local

    processor = processor_of(model)

    def preprocess(row):
        return {"path": row["path"], "pixels": np.asarray(processor(row["image"])["pixel_values"][0])}

    class Predictor(Model):
        def __call__(self, batch):
            return {"embedding": self.embed(batch["path"], batch["pixels"])}

    start_local()
    dataset = ray.data.read_images(images, mode="RGB", include_paths=True).map(preprocess)
    pool = ray.data.ActorPoolStrategy(size=1)
    dataset.map_batches(Predictor, fn_constructor_args=[model, out], batch_size=BATCH, compute=pool).materialize()


def daft_native(model, images, out, _):
    """Embed with Daft's own download, decode and resize. That is its fastest way, but not the model's resize filter."""
    import daft
    import torch
    from daft.functions import decode_image, download, resize

    processor = processor_of(model)
    mean, std = (255 * torch.tensor(v).view(3, 1, 1) for v in (processor.image_mean, processor.image_std))

    @daft.cls
    class Predictor:
        def __init__(self):
            self.encoder = Model(model, out)

        @daft.method.batch(return_dtype=daft.DataType.list(daft.DataType.float32()), batch_size=BATCH)
        def embed(self, paths, pictures):
            pixels = torch.from_numpy(np.stack(pictures.to_pylist())).permute(0, 3, 1, 2)
            return list(self.encoder.embed(paths.to_pylist(), (pixels - mean) / std))

    frame = daft.from_glob_path(f"{images}/*").into_batches(4 * BATCH)
    pictures = resize(decode_image(download(frame["path"]), mode="RGB"), 224, 224)
    frame.with_column("image", pictures).select(Predictor().embed(daft.col("path"), daft.col("image"))).collect()


PEERS = {
    "plain loop": partial(loop, pytorch),
    "plain bf16 loop": partial(loop, pytorch, dtype="bfloat16"),
    "torch.compile": partial(loop, pytorch, compiled=True),
    "torch.compile bf16": partial(loop, pytorch, dtype="bfloat16", compiled=True),
    "ONNX Runtime": partial(loop, onnx_runtime),
    "ONNX Runtime int8": partial(loop, onnx_runtime, int8=True),
    "OpenVINO": partial(loop, openvino),
    "OpenVINO bf16": partial(loop, openvino, floats="bf16"),
    "OpenVINO int8": partial(loop, openvino, int8=True),
    "OpenVINO int8 and bf16": partial(loop, openvino, floats="bf16", int8=True),
    "Ray recipe": ray_recipe,
    "Daft": daft_native,
}
_PACKAGES = {"OpenVINO": "openvino", "OpenVINO int8": "nncf", "Daft": "daft"}  # by the start of a baseline's name


def missing_package(name):
    """Return the package that a baseline needs, if it is not installed."""
    needed = (package for start, package in _PACKAGES.items() if name.startswith(start))
    return next((package for package in needed if not importlib.util.find_spec(package)), None)


if __name__ == "__main__":
    os.environ |= {"DO_NOT_TRACK": "true", "SCARF_NO_ANALYTICS": "true", "DAFT_ANALYTICS_ENABLED": "0"}
    os.environ |= {"CI": "true", "NNCF_CI": "1"}  # these switch off the telemetry of OpenVINO and NNCF
    PEERS[sys.argv[1]](*sys.argv[2:])
