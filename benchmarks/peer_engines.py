"""The inference engines that the baselines run. Each maps a batch of normalised pixels to embeddings.

Each is set up for throughput as its own guide advises. What is slow to convert is kept in the folder `prepared`.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

CORES = os.cpu_count()


def _tower(name, dtype="float32"):
    import torch
    from transformers import AutoModel

    class Tower(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModel.from_pretrained(name, dtype=dtype)

        def forward(self, pixels):
            embed = getattr(self.model, "get_image_features", self.model)
            return embed(pixel_values=pixels.to(self.model.dtype)).pooler_output.float()

    torch.set_num_threads(CORES)  # Ray's default would leave its actor one core
    return Tower().eval()


def pytorch(name, prepared=None, sample=None, *, dtype="float32", compiled=False):
    import torch

    tower = _tower(name, dtype)
    if compiled:  # freezing lets the compiler pack the weights for oneDNN
        tower = torch.compile(tower, dynamic=False, options={"freezing": True})
    return torch.no_grad()(lambda pixels: tower(torch.as_tensor(pixels)).numpy())


def _exported(name, prepared, sample):
    import torch

    if not (path := prepared / "model.onnx").exists():
        torch.onnx.export(_tower(name), (torch.as_tensor(sample()[:1]),), path, input_names=["pixels"], dynamo=False)
    return path


def onnx_runtime(name, prepared, sample, *, int8=False):
    """Run one image on each core, after the transformer optimiser and perhaps dynamic quantisation by channel."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    if not (path := prepared / "fused.onnx").exists():
        optimize_model(str(_exported(name, prepared, sample)), "clip", opt_level=1).save_model_to_file(str(path))
    if int8 and not (path := prepared / "int8.onnx").exists():
        options = {"op_types_to_quantize": ["MatMul", "Attention"], "extra_options": {"DefaultTensorType": 1}}
        quantize_dynamic(prepared / "fused.onnx", path, per_channel=True, **options)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, pool = onnxruntime.InferenceSession(path, options), ThreadPoolExecutor(CORES)
    return lambda pixels: np.stack(list(pool.map(lambda x: session.run(None, {"pixels": x[None]})[0][0], pixels)))


def openvino(name, prepared, sample, *, floats="f32", int8=False):
    """Run in throughput mode. NNCF quantises for int8, calibrated on the very images that are then timed."""
    import openvino as ov

    if not (path := prepared / f"{'int8' if int8 else 'floats'}.xml").exists():
        model = ov.convert_model(_exported(name, prepared, sample))
        if int8:
            import nncf

            model = nncf.quantize(model, nncf.Dataset(list(sample()[:, None])), model_type=nncf.ModelType.TRANSFORMER)
        ov.save_model(model, path, compress_to_fp16=False)
    config = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": floats, "NUM_STREAMS": CORES}
    queue, found = ov.AsyncInferQueue(ov.compile_model(path, "CPU", config)), {}
    queue.set_callback(lambda request, row: found.update({row: request.get_output_tensor().data[0].copy()}))

    def embed(pixels):
        for row, image in enumerate(pixels):
            queue.start_async(image[None], row)
        queue.wait_all()
        return np.stack([found[row] for row in range(len(pixels))])

    return embed
