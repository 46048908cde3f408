"""Defines the inputs and the result of the encoding stage for one set."""

from collections import Counter
from dataclasses import dataclass, field

from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.sources.base import LabelCounts, Shard
from gric_ray.data.sources.listings import Listings
from gric_ray.errors import TooManyFailuresError
from gric_ray.results.checkpoints.store import SetStore, ShardFiles


@dataclass(frozen=True)
class EncodeTarget:
    """A set to encode: its listings, and the store for its rows. It is small, as it is sent with every shard.

    If `keep` is given, only images with one of those labels are encoded.
    """

    name: str
    kind: str
    listings: Listings
    store: SetStore
    keep: frozenset[str] | None = None


@dataclass(frozen=True)
class ShardTask:
    """One shard to encode. `images_left` estimates how many images the pass still has to do when it reaches this shard.

    `shard_files` is fixed at the start, so that a retried task yields the same chunks, as Ray requires.
    """

    target: EncodeTarget
    shard: Shard
    shard_files: ShardFiles
    images_left: int


@dataclass(frozen=True)
class EmbeddedSet:
    """A set after encoding: its embeddings, and counts of its images and failures.

    `listed` counts the wanted images. `set_aside` counts, by label, the embeddings whose images have left the set.
    """

    embeddings: EmbeddingFiles
    label_counts: LabelCounts
    listed: int
    failures: Counter[str]
    encoded: int = 0
    set_aside: Counter[str] = field(default_factory=Counter)

    @property
    def usable(self) -> int:
        return self.listed - self.failures.total()


def check_failures(name: str, failures: Counter[str], listed: int, max_failed_share: float) -> None:
    """Raise an error if all of a set's images failed, or more than the fraction `max_failed_share` of them."""
    failed = failures.total()
    if failed and (failed > max_failed_share * listed or failed == listed):
        cause, count = failures.most_common(1)[0]
        images = "the only image" if listed == 1 else f"{failed:,} of the {listed:,} images"
        raise TooManyFailuresError(
            f"{images} of the set {name} failed "
            f"(--max-failed-share is {max_failed_share:g}); the commonest cause, for {count:,}: {cause}"
        )
