"""What one set brings to the encoding stage, and what it has afterwards."""

from collections import Counter
from dataclasses import dataclass, field

from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.sources.base import LabelCounts, Shard
from gric_ray.data.sources.listings import Listings
from gric_ray.errors import TooManyFailuresError
from gric_ray.results.checkpoints.store import SetStore, ShardFiles


@dataclass(frozen=True)
class EncodeTarget:
    """Small enough to go along with each of the set's shards. Only images with a label to `keep` are wanted."""

    name: str
    kind: str
    listings: Listings
    store: SetStore
    keep: frozenset[str] | None = None


@dataclass(frozen=True)
class ShardTask:
    """`shard_files` is fixed at the start, so a task that runs again yields the same chunks, as Ray requires.

    `left` guesses how many images the pass still has to do when it comes to this shard.
    """

    target: EncodeTarget
    shard: Shard
    shard_files: ShardFiles
    left: int


@dataclass(frozen=True)
class EmbeddedSet:
    """`listed` counts the wanted images. `set_aside` counts, by label, embeddings whose images left the set."""

    embeddings: EmbeddingFiles
    label_counts: LabelCounts
    listed: int
    failures: Counter[str]
    encoded: int = 0
    set_aside: Counter[str] = field(default_factory=Counter)

    @property
    def usable(self) -> int:
        return self.listed - self.failures.total()


def check_failures(name: str, failures: Counter[str], listed: int, most_share: float) -> None:
    failed = failures.total()
    if failed and (failed > most_share * listed or failed == listed):
        cause, count = failures.most_common(1)[0]
        raise TooManyFailuresError(
            f"{failed:,} of the {listed:,} images of the set {name} failed "
            f"(--max-failed-share is {most_share:g}); the commonest cause, for {count:,}: {cause}"
        )
