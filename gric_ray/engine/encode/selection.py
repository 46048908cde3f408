"""Chooses how a job encodes on this cluster's hardware, and warns of any request that cannot be met."""

from dataclasses import replace
from functools import partial

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.engine.cluster import resources, worker_warnings
from gric_ray.engine.cluster.autoscaling import requesting_resources
from gric_ray.engine.cluster.tasks import run_on_worker, wait_for_a_worker
from gric_ray.engine.encode.config import EncodingConfig
from gric_ray.engine.encode.gpu_decode import check_gpu_decode
from gric_ray.models import precision as on_cpu
from gric_ray.models.choice import model_of_detector
from gric_ray.models.devices import CPU, CUDA, usable_gpu
from gric_ray.models.encoder import MAX_THREADS
from gric_ray.models.model import Model
from gric_ray.models.spec_choice import SpecChooser, may_use_gpu
from gric_ray.settings import Settings

SLIVER_OF_A_GPU = 0.1


def choose_encoding(model: Model, settings: Settings, earlier: EncoderSpec | None, *, binding: bool) -> EncodingConfig:
    """Choose how to encode so as to match the `earlier` embeddings: exactly if `binding`, as they share a folder."""
    gpus, chooser = _on_this_cluster(model, settings, earlier)
    spec = chooser.like(earlier, binding=binding)
    return EncodingConfig(spec, model.weight_bytes, gpus, settings, device=chooser.device)


def encoding_for_detector(recorded: EncoderSpec | None, settings: Settings) -> EncodingConfig:
    """Choose how to encode images for a detector, given the encoder that it has `recorded`."""
    model = model_of_detector(recorded, settings)
    gpus, chooser = _on_this_cluster(model, settings, recorded)
    return EncodingConfig(chooser.for_detector(recorded), model.weight_bytes, gpus, settings, device=chooser.device)


def threads_for_one_task() -> int:
    """Return the threads for a task that runs alone. It asks Ray for one CPU, and may use its whole node."""
    return min(resources.max_node_cpus(), MAX_THREADS)


def gpus_for_one_task(settings: Settings) -> float:
    """Return the share of a GPU for a short task that runs a model. It is 0 unless the cluster already has one."""
    cluster = resources.Cluster.now()
    return min(cluster.gpu_share(settings), SLIVER_OF_A_GPU) if cluster.total("GPU") else 0


def _on_this_cluster(model: Model, settings: Settings, earlier: EncoderSpec | None) -> tuple[float, SpecChooser]:
    """Return an encoder's share of a GPU, and a chooser for its device whose trial runs happen on workers."""
    has_fixed_size = not model.spec.preprocessing.patch
    if has_fixed_size:
        check_gpu_decode(settings, SLIVER_OF_A_GPU)
    gpus, device = _hardware(settings if may_use_gpu(settings, earlier) else replace(settings, gpus_per_actor=0))
    if settings.gpu_decode and not (device == CUDA and has_fixed_size):
        worker_warnings.report("--gpu-decode needs an NVIDIA GPU and a model with a fixed input size, so CPUs decode.")
    if settings.compile == "on" and device != CUDA:
        worker_warnings.report("--compile needs an NVIDIA GPU, so the model is not compiled.")
    return gpus, SpecChooser(model, settings, device, _best_on_cpu, _check_int8, worker_warnings.report)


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


def _check_int8(spec: EncoderSpec) -> tuple[tuple[str, ...], str | None]:
    if resources.is_local() and on_cpu.is_int8_checked(spec):
        return on_cpu.check_int8(spec)
    return run_on_worker(partial(on_cpu.check_int8, spec, threads_for_one_task()), alone=True)


def _best_on_cpu(spec: EncoderSpec) -> tuple[str, str | None]:
    if resources.is_local() and on_cpu.is_auto_cached(spec):
        return on_cpu.best_on_cpu(spec)
    return run_on_worker(partial(on_cpu.best_on_cpu, spec, threads_for_one_task()), alone=True)
