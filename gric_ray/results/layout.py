"""Says where each file of a result folder is. Nothing here reads or writes."""

from dataclasses import dataclass

from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.sources.layouts import MARKER
from gric_ray.detection.detector import Detector
from gric_ray.detection.methods import needs_pixels
from gric_ray.io import tables
from gric_ray.io.serialisation import digest

FORMAT = 2  # Format 1 named no file for its shard; `checkpoints/resharding.py` moves its rows.

ID, ID_TEST, CALIBRATION = "id", "id_test", "calibration"
TRUSTED = (ID, ID_TEST, CALIBRATION)
SEEN_BY_FIT = (ID, CALIBRATION)  # so they get no verdict and no q-values

SCORES, AUDIT, EMBEDDINGS_DIR, ERRORS_DIR, LISTING_DIR = "scores", "audit", "embeddings", "errors", "listing"
HISTORY, SET_ASIDE, VERSIONS, PIXEL_SCORES = "history", "set-aside", "versions", "pixel_scores"
ASSIGNMENTS_DIR = "assignments"
BOXES, PATCHES, CROPS = "boxes", "patches", "crops"
JOURNAL = "journal"


def pixel_score_folders(detector: Detector) -> dict[str, str]:
    """Return the subfolder that keeps the scores of each method that needs a pass over the pixels."""
    return {name: f"{PIXEL_SCORES}/{digest(method)}" for name, method in detector.methods.items() if needs_pixels(name)}


@dataclass(frozen=True)
class FolderLayout:
    """The paths inside one result folder. `root` is an absolute path or a URL."""

    root: str

    @property
    def manifest(self) -> str:
        return f"{self.root}/{MARKER}"

    @property
    def run(self) -> str:
        return f"{self.root}/run.json"

    @property
    def detector(self) -> str:
        return f"{self.root}/detector"

    @property
    def metrics(self) -> str:
        return f"{self.root}/metrics.parquet"

    @property
    def report(self) -> str:
        return f"{self.root}/report.html"

    @property
    def decisions(self) -> str:
        return f"{self.root}/decisions"

    @property
    def box_decisions(self) -> str:
        return f"{self.root}/box_decisions"

    @property
    def patches(self) -> str:
        return f"{self.root}/{PATCHES}"

    @property
    def stray_kinds(self) -> str:
        return f"{self.root}/kinds"

    @property
    def altered_copies(self) -> str:
        return f"{self.root}/altered"

    @property
    def journal(self) -> str:
        """Where a service writes what it has answered, until that is added to the day's set."""
        return f"{self.root}/{JOURNAL}"

    @property
    def work(self) -> str:
        """Scratch space for the files that a running job passes between its tasks."""
        return f"{self.root}/work"

    def assignments(self, recipe: str) -> str:
        """Return the folder that remembers each image's split, for the split with this key."""
        return f"{self.root}/{ASSIGNMENTS_DIR}/{recipe}"

    def of_set(self, part: str, name: str) -> str:
        """Return the folder with one set's files of one `part`, such as its scores or its embeddings."""
        return f"{self.root}/{part}/set={name}"

    def of_version(self, part: str, version: str) -> str:
        """Return the folder that keeps the listing, errors or thumbnails of one version of a set."""
        return f"{self.root}/{VERSIONS}/{version}/{part}"

    def inside(self, subfolder: str) -> "FolderLayout":
        return FolderLayout(f"{self.root}/{subfolder}")

    def scores_file(self, name: str, partition: int) -> str:
        return tables.part_url(self.of_set(SCORES, name), [partition])

    def boxes_file(self, name: str, piece: tuple[int, int]) -> str:
        return tables.part_url(self.of_set(BOXES, name), piece)

    def findings_file(self, name: str, partition: EmbeddingFiles) -> str:
        """Name a file of findings after the embeddings it describes, so that it is never applied to others."""
        return tables.part_url(self.of_set(AUDIT, name), [(p.name, p.size, p.groups) for p in partition.parts])
