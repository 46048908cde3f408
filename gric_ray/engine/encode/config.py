"""Describes how one job encodes images: the model, its precision, the decoder and the actor pool."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.decoding.levels import Levels
from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.engine.cluster import worker_warnings
from gric_ray.engine.cluster.resources import Cluster, Pool
from gric_ray.models.devices import CPU, CUDA
from gric_ray.models.embedding import decoder_for
from gric_ray.models.encoder import Encoder, Runtime
from gric_ray.settings import Settings

# torch.compile takes about a minute, which a GPU earns back over some million images.
MIN_IMAGES_PER_ACTOR_TO_COMPILE = 2_000_000


@dataclass(frozen=True)
class EncodingConfig:
    """The settled choices of an encoding pass. `start` builds the runtime on a worker, from which the vectors come."""

    spec: EncoderSpec
    weight_bytes: int
    gpus: float  # per actor
    settings: Settings
    start: Callable[[Encoder], Runtime] = Encoder.start
    measures: bool = False  # whether to store image statistics for an audit
    device: str = CPU  # the CPU even with `gpus`, where torch cannot use them

    @property
    def decoder(self) -> Decoder:
        leave_jpegs = bool(self.settings.gpu_decode and self.device == CUDA and not self.spec.preprocessing.patch)
        return replace(decoder_for(self.spec, self.settings), leave_jpegs=leave_jpegs, measures=self.measures)

    def with_levels(self, levels: Levels | None) -> "EncodingConfig":
        return replace(self, spec=replace(self.spec, levels=levels))

    def pool(self) -> Pool:
        pool = Cluster.now().plan_pool(self.settings, gpus=self.gpus, weight_bytes=self.weight_bytes)
        if (asked := self.settings.actor_range) and pool.max_actors < asked[0]:
            worker_warnings.report(
                f"--actors asks for {asked[0]} encoders, and this machine has room for {pool.max_actors}."
            )
        return pool

    def gpu_batch_size(self, pool: Pool) -> int | None:
        return self.settings.batch_size if pool.gpus else None

    def starter(self, pool: Pool, images: int) -> Callable[[], Runtime]:
        """Return the function that loads the model on an actor, for a pass over this many images."""
        is_long = images >= MIN_IMAGES_PER_ACTOR_TO_COMPILE * pool.max_actors
        encoder = Encoder(
            spec=self.spec,
            threads=max(pool.cpus, 1),
            on_gpu=self.device != CPU,
            batch_size=self.settings.batch_size,
            compile=self.device == CUDA and {"off": False, "auto": is_long, "on": True}[self.settings.compile],
        )
        return partial(self.start, encoder)
