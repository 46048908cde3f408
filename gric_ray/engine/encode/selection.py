"""Chooses the device, precision and decoding mode of a job, and warns of any request that cannot be met."""

from dataclasses import replace
from functools import partial

from gric_ray.data.decoding.levels import Levels
from gric_ray.data.embeddings.spec import FIRST_RECIPE, NATIVE_INT8, EncoderSpec
from gric_ray.engine.cluster import resources, worker_warnings
from gric_ray.engine.cluster.autoscaling import requesting_resources
from gric_ray.engine.cluster.tasks import run_on_worker, wait_for_a_worker
from gric_ray.engine.encode.config import SMALL_MODEL_BYTES, EncodingConfig
from gric_ray.engine.encode.gpu_decode import check_gpu_decode
from gric_ray.errors import InputError
from gric_ray.models import precision as on_cpu
from gric_ray.models.checkpoints import checkpoint_of
from gric_ray.models.devices import CPU, CUDA, usable_gpu
from gric_ray.models.model import Model
from gric_ray.models.native.loading import is_native
from gric_ray.settings import Settings

SLIVER_OF_A_GPU = 0.1

_MAX_THREADS = 16


def choose_encoding(model: Model, settings: Settings, earlier: EncoderSpec | None, *, binding: bool) -> EncodingConfig:
    """Choose how to encode so as to match the `earlier` embeddings: exactly if `binding`, as they share a folder."""
    if not model.spec.preprocessing.patch:
        check_gpu_decode(settings, SLIVER_OF_A_GPU)
    spec, precision = model.spec, settings.precision
    if precision == "auto" and earlier:
        precision = earlier.precision
    if precision == "int8" and settings.gpus_per_actor:
        raise InputError("int8 runs on CPUs; on a GPU use --precision fp16")
    gpus, device = _hardware(replace(settings, gpus_per_actor=0) if precision == "int8" else settings)

    if precision == "auto":
        precision = (
            "fp16" if device != CPU else "fp32" if model.weight_bytes < SMALL_MODEL_BYTES else _best_cpu_precision(spec)
        )
    elif settings.precision == "auto" and precision == "fp16" and device == CPU and not binding:
        precision = "fp32"  # fp16 would only be imitated; `check_compatible` notes the change
    spec = replace(spec, precision=precision)
    if precision == "int8":
        spec = _with_int8_recipe(spec, earlier)

    if settings.gpu_decode and (device != CUDA or spec.preprocessing.patch):
        worker_warnings.report("--gpu-decode needs an NVIDIA GPU and a model with a fixed input size, so CPUs decode.")
    if settings.compile == "on" and device != CUDA:
        worker_warnings.report("--compile needs an NVIDIA GPU, so the model is not compiled.")
    if settings.value_range or settings.bands:
        spec = replace(spec, levels=Levels(bands=settings.bands, given=settings.value_range))
    spec = replace(spec, decoding=_decoding(spec, model, device, settings, earlier, binding=binding))
    return EncodingConfig(spec, model.weight_bytes, gpus, settings, device=device)


def threads_for_one_task() -> int:
    """Return the threads for a task that runs alone. It asks Ray for one CPU, and may use its whole node."""
    return min(resources.max_node_cpus(), _MAX_THREADS)


def gpus_for_one_task(settings: Settings) -> float:
    """Return the share of a GPU for a short task that runs a model. It is 0 unless the cluster already has one."""
    cluster = resources.Cluster.now()
    return min(cluster.gpu_share(settings), SLIVER_OF_A_GPU) if cluster.total("GPU") else 0


def _decoding(
    spec: EncoderSpec, model: Model, device: str, settings: Settings, earlier: EncoderSpec | None, *, binding: bool
) -> str:
    """Choose "exact" or "fast". Left to itself, it is exact where decoding is a small part of the time."""
    recorded = earlier and earlier.decoding
    if recorded and binding and settings.decoding not in ("auto", recorded):
        worker_warnings.report(
            f"The output folder holds embeddings made with --decoding {recorded}, so this job uses that too. "
            f"For --decoding {settings.decoding}, choose another --out."
        )
    if recorded and (binding or settings.decoding == "auto"):
        return recorded
    if settings.decoding != "auto":
        return settings.decoding
    # The first int8 recipe keeps the fast pixels on which its detectors were calibrated.
    is_slow = spec.precision == "fp32" or (device == CPU and (spec.precision == "bf16" or spec.recipe != FIRST_RECIPE))
    return "exact" if is_slow and model.weight_bytes >= SMALL_MODEL_BYTES else "fast"


def _hardware(settings: Settings) -> tuple[float, str]:
    """Return an encoder's share of a GPU, and its device. On an empty cluster, wait for the first node."""
    known = resources.Cluster.now()
    gpus = known.gpu_share(settings)
    is_empty = not known.local and not known.total("GPU" if gpus else "CPU")
    if is_empty or gpus:
        actors = (settings.actor_range or (1,))[0] if is_empty else 0  # asked for now, so that nodes start together
        with requesting_resources(actors, {"GPU": gpus} if gpus else {"CPU": 1}):
            wait_for_a_worker(gpus=min(gpus, SLIVER_OF_A_GPU))
        gpus = resources.Cluster.now().gpu_share(settings)  # a cluster that names no node types may have sent a GPU
    if not gpus:
        return 0, CPU
    device, why_not = run_on_worker(usable_gpu, gpus=min(gpus, SLIVER_OF_A_GPU))
    if why_not:
        worker_warnings.report(f"Ray sees a GPU that torch cannot use ({why_not}), so the model runs on CPUs.")
        return settings.gpus_per_actor or 0, CPU
    return gpus, device


def _with_int8_recipe(spec: EncoderSpec, earlier: EncoderSpec | None) -> EncoderSpec:
    """Quantise as the `earlier` embeddings were, or else in the best way that this model allows."""
    if earlier and earlier.precision == "int8":
        return replace(spec, recipe=earlier.recipe, float_layers=earlier.float_layers)
    if not is_native(checkpoint_of(spec).folder):
        return spec
    spec = replace(spec, recipe=NATIVE_INT8)
    if resources.is_local() and on_cpu.is_int8_checked(spec):
        layers, note = on_cpu.check_int8(spec)
    else:
        layers, note = run_on_worker(partial(on_cpu.check_int8, spec, threads_for_one_task()), alone=True)
    worker_warnings.report(note)
    return replace(spec, float_layers=layers)


def _best_cpu_precision(spec: EncoderSpec) -> str:
    if resources.is_local() and on_cpu.is_auto_cached(spec):
        name, note = on_cpu.best_on_cpu(spec)
    else:
        name, note = run_on_worker(partial(on_cpu.best_on_cpu, spec, threads_for_one_task()), alone=True)
    worker_warnings.report(note)
    return name
