"""Every setting of a job. The command line builds its flags from these fields, so this module stays light."""

import math
import os
import string
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any

from gric_ray.errors import InputError

DEFAULT_MODEL = "google/siglip-base-patch16-224"
DEFAULT_MODEL_DIMENSIONS = 768
DEFAULT_BOX_MODEL = "facebook/dinov2-small"
DEFAULT_DECODE_TIMEOUT = 60.0
DEFAULT_STALL_TIMEOUT = 1800.0
# A service's defaults. Its pixel limit is lower than a job's, since a 60 kB upload can unpack to 5 GB at that one.
DEFAULT_PORT, DEFAULT_MAX_BODY_BYTES, DEFAULT_MAX_QUEUE, DEFAULT_UPLOAD_PIXELS = 8000, 50_000_000, 64, 100_000_000
NONE = "none"

# A command takes the flags of the stages it runs.
CLASSES, FIT, VERDICT, SCORE = "what the images should be", "fitting", "verdict", "scoring"
MODEL, ENCODE, BOXES = "model", "reading and encoding", "detection data sets"


def _option(default: Any, stage: str, help_: str, **parser: Any) -> Any:
    return field(default=default, metadata={"stage": stage, "help": help_, **parser})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is also a flag: `false_alarm_rate` is `--false-alarm-rate`."""

    classes: str | None = _option(
        None,
        CLASSES,
        "CSV of label,name,superclass; or one name a line; or a preset such as imagenet-1k",
        metavar="FILE",
    )
    keep_classes: str | None = _option(
        None, CLASSES, "use only the trusted images with these labels: a list, or a preset", metavar="FILE"
    )
    detectors: tuple[str, ...] = _option(
        (),
        FIT,
        "names, or all; the first gives the verdict; NAME+gm puts GRIC's mask in front "
        "(default: fused,gric,mcm,mahalanobis)",
        metavar="A,B,...",
    )
    template: str = _option("a photo of a {name}", CLASSES, "the plain prompt", metavar="TEXT")
    informative_template: str = _option(
        "a photo of a {name}, a type of {superclass}",
        CLASSES,
        "the prompt of a class with a superclass",
        metavar="TEXT",
    )
    lexicon: str | None = _option(
        None, CLASSES, "negative words, one a line, or none (default: 4,000 WordNet nouns)", metavar="FILE"
    )
    k: int | None = _option(None, FIT, "how many coordinates GRIC masks (default: from the spectrum)", type=int)
    k_threshold: float = _option(1e-4, FIT, "the gap between eigenvalue shares that sets k", type=float, metavar="GAP")
    temperature: float = _option(1.0, FIT, "softmax temperature of mcm and gric", type=float, metavar="T")
    pca_variance: float = _option(0.95, FIT, "variance that the pca detectors keep", type=float, metavar="SHARE")
    neighbours: int | None = _option(
        None, FIT, "k of knn (default: one for every 200 sampled images)", type=int, metavar="K"
    )
    flag_camera_changes: bool = _option(
        False, FIT, "also flag images that differ only by re-saving, resizing or exposure (default: tolerate those)"
    )
    seed: int = _option(0, CLASSES, "draws other folds and samples", type=int, metavar="N")
    group_by: str | None = _option(
        None,
        CLASSES,
        "a column, or folder: trusted or calibration images that share it, such as a video's frames, count once",
        metavar="COLUMN",
    )

    decisions: str | None = _option(
        None, CLASSES, "learn from a review: its result folder, or a table with id and decision", metavar="FILE|DIR"
    )
    false_alarm_rate: float | None = _option(
        None,
        VERDICT,
        "share of trusted-like images that may be flagged (default: 0.05, or the detector's own)",
        type=float,
        metavar="RATE",
    )
    false_discovery_rate: float | None = _option(
        None,
        VERDICT,
        "flag so that at most this share of a set's flags is expected to be false",
        type=float,
        metavar="Q",
    )
    adapt: bool = _option(False, SCORE, "raise the scores of suspects that resemble one another within a set")

    date: str | None = _option(None, SCORE, "the day of the checked sets, such as 2026-03-31", metavar="DAY")
    fail_if_abnormal: bool = _option(False, SCORE, "exit with status 3, after writing everything, if a set is abnormal")
    boxes: bool = _option(
        False, BOXES, f"audit each box of a COCO, YOLO or VOC data set (default model: {DEFAULT_BOX_MODEL})"
    )
    box_resolution: int | None = _option(
        None,
        BOXES,
        "the side at which DINOv2 sees an image; raise it for small objects (default: 336)",
        type=int,
        metavar="PIXELS",
    )
    model: str | None = _option(
        None,
        MODEL,
        "hub name, folder or URL; auto lets an audit try a few and take the one that predicts the labels best; "
        f"none for embeddings of an unknown model (default: {DEFAULT_MODEL})",
    )
    precision: str = _option(
        "auto",
        ENCODE,
        "fp32 is exact; fp16 is for GPUs; bf16 keeps cosine 0.999, and is quicker only on some processors; "
        "int8 is for CPUs, about twice as quick as fp32, and may cost cosine 0.005 and half a point of AUROC; "
        "auto is fp16 on a GPU, and on a CPU bf16 where that is quicker, else fp32",
        choices=("auto", "fp32", "fp16", "bf16", "int8"),
    )
    decoding: str = _option(
        "auto",
        ENCODE,
        "exact gives the model's own pixels; auto follows the detector or the folder, "
        "and else is exact where the model takes far longer than decoding",
        choices=("auto", "exact", "fast"),
    )
    value_range: tuple[float, float] | None = _option(
        None, ENCODE, "the values that are black and white in deep images (default: measured)", metavar="LOW:HIGH"
    )
    bands: tuple[int, ...] = _option(
        (), ENCODE, "one or three bands of a scientific image, from 1 (default: the first)", metavar="R,G,B"
    )
    label_column: str | None = _option(None, ENCODE, "the column or JSON field that holds labels", metavar="NAME")
    class_level: int | None = _option(
        None,
        ENCODE,
        "which folder on a path is the class, from 1 (default: the first past wrappers and splits)",
        type=int,
        metavar="N",
    )
    crop_boxes: bool = _option(False, ENCODE, "take each annotated box as an image")
    exclude: tuple[str, ...] = _option(
        (),
        ENCODE,
        "leave out the images, folders and shards that match, such as '*_thumb.jpg'; repeats",
        action="append",
        metavar="GLOB",
    )
    masks_as_images: bool = _option(False, ENCODE, "take x_mask.png or masks/x.png as an image, not as the mask of x")
    ignore_labels: bool = _option(False, ENCODE, "treat every image as unlabelled, as when folders are dates")
    keep_columns: tuple[str, ...] = _option(
        (), ENCODE, "columns of the source to carry into scores, findings and exports", metavar="A,B,..."
    )
    list_root: str | None = _option(
        None, ENCODE, "folder that the paths in file lists start from (default: the list's own)", metavar="DIR"
    )
    max_failed_share: float = _option(0.5, ENCODE, "stop when more of a set fails", type=float, metavar="SHARE")
    max_pixels: int = _option(500_000_000, ENCODE, "refuse larger images undecoded", type=int, metavar="N")
    max_bytes: int = _option(1_000_000_000, ENCODE, "refuse larger files unread", type=int, metavar="N")
    decode_timeout: float = _option(
        DEFAULT_DECODE_TIMEOUT, ENCODE, "give up an image that takes longer to decode", type=float, metavar="SECONDS"
    )
    stall_timeout: float = _option(
        DEFAULT_STALL_TIMEOUT, ENCODE, "stop a job that gets nowhere for so long", type=float, metavar="SECONDS"
    )
    retry_failed: bool = _option(False, ENCODE, "try again the images that failed in an earlier run")
    address: str | None = _option(None, ENCODE, "Ray cluster to join (default: $RAY_ADDRESS, else start a local one)")
    actors: str | None = _option(
        None,
        ENCODE,
        "encoders: a number, or MIN:MAX; a cluster is asked to grow (default: fill the cluster)",
        metavar="N",
    )
    gpus_per_actor: float | None = _option(
        None, ENCODE, "0.5 puts two encoders on a GPU, 0 uses CPUs (default: 1 if there are GPUs)", type=float
    )
    batch_size: int = _option(256, ENCODE, "images a forward pass on a GPU", type=int, metavar="N")
    compile: str = _option(
        "off", ENCODE, "torch.compile on a GPU; auto compiles for long jobs only", choices=("off", "auto", "on")
    )
    gpu_decode: bool = _option(False, ENCODE, "decode plain JPEGs on the GPU (needs torchvision)")

    def __post_init__(self) -> None:
        names = self.detectors.split(",") if isinstance(self.detectors, str) else self.detectors
        object.__setattr__(self, "detectors", tuple(n.strip().lower() for n in names if n.strip()))
        columns = self.keep_columns.split(",") if isinstance(self.keep_columns, str) else self.keep_columns
        object.__setattr__(
            self, "keep_columns", tuple({c.strip().lower(): c.strip() for c in columns if c.strip()}.values())
        )
        patterns = [self.exclude] if isinstance(self.exclude, str | os.PathLike) else self.exclude or ()
        object.__setattr__(self, "exclude", tuple(dict.fromkeys(map(str, patterns))))
        self._require("exclude", all(pattern.strip("/ ") for pattern in self.exclude), "a pattern such as '*.gif'")
        object.__setattr__(self, "bands", self._numbers("bands", ",", int, "one band or three, from 1, such as 4,3,2"))
        self._require(
            "bands", len(self.bands) in (0, 1, 3) and min(self.bands, default=1) > 0, "one band or three, from 1"
        )
        if self.value_range is not None:
            span = self._numbers("value_range", ":", float, "LOW:HIGH, such as 0:4095")
            self._require(
                "value_range", len(span) == 2 and 0 < span[1] - span[0] < math.inf, "LOW:HIGH, such as 0:4095"
            )
            object.__setattr__(self, "value_range", span)
        object.__setattr__(self, "date", None if self.date is None else _day(str(self.date)))
        for name in ("classes", "keep_classes", "lexicon", "model", "list_root", "actors", "decisions"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, str(getattr(self, name)))
        for option in fields(self):
            if hasattr(value := getattr(self, option.name), "item"):  # a NumPy number, which JSON would refuse
                object.__setattr__(self, option.name, value.item())
            if choices := option.metadata.get("choices"):
                self._require(option.name, getattr(self, option.name) in choices, "one of " + ", ".join(choices))
        for name in (
            "temperature",
            "k_threshold",
            "max_pixels",
            "max_bytes",
            "batch_size",
            "neighbours",
            "class_level",
        ):
            self._require(name, getattr(self, name) is None or getattr(self, name) > 0, "above 0")
        self._require("decode_timeout", 0 < self.decode_timeout <= 86_400, "above 0 and at most 86400")
        self._require("stall_timeout", 0 < self.stall_timeout < math.inf, "a number of seconds above 0")
        for name in ("false_alarm_rate", "false_discovery_rate"):
            rate = getattr(self, name)
            self._require(name, rate is None or 0 < rate < 1, "between 0 and 1, such as 0.05 for 5%")
        self._check_boxes()
        self._require("k", self.k is None or self.k >= 0, "0 or more")
        self._require("seed", isinstance(self.seed, int) and abs(self.seed) < 2**63, "a 64-bit integer")
        self._require("pca_variance", 0 < self.pca_variance < 1, "between 0 and 1")
        self._require("max_failed_share", 0 <= self.max_failed_share <= 1, "from 0 to 1")
        self._require("gpus_per_actor", self.gpus_per_actor is None or 0 <= self.gpus_per_actor <= 1, "from 0 to 1")
        self._require("actors", self.actors is None or self.actor_range is not None, "a number or MIN:MAX, from 1")
        self._require("template", _fields(self.template) == {"name"}, "text with {name} in it")
        self._require(
            "informative_template",
            _fields(self.informative_template) in ({"name"}, {"name", "superclass"}),
            "text with {name} and {superclass} in it",
        )

    @property
    def actor_range(self) -> tuple[int, int] | None:
        bounds = (self.actors or "").split(":")
        if len(bounds) <= 2 and all(map(str.isdecimal, bounds)) and 1 <= int(bounds[0]) <= int(bounds[-1]):
            return int(bounds[0]), int(bounds[-1])
        return None

    def _check_boxes(self) -> None:
        self._require(
            "box_resolution", 28 <= (self.box_resolution or 28) <= 896 and self.box_resolution != 0, "from 28 to 896"
        )
        if self.box_resolution and not self.boxes:
            raise InputError("--box-resolution needs --boxes")
        self._require("precision", not self.boxes or self.precision != "int8", "fp32, fp16 or bf16 with --boxes")
        for name in ("crop_boxes", "ignore_labels", "classes", "keep_classes"):
            if self.boxes and getattr(self, name):
                raise InputError(
                    f"--boxes takes its classes from the annotations, so leave out --{name.replace('_', '-')}"
                )

    def _numbers(self, name: str, separator: str, kind: type, expected: str) -> tuple[Any, ...]:
        given = getattr(self, name)
        try:
            return tuple(map(kind, given.split(separator) if isinstance(given, str) else given))
        except (TypeError, ValueError):
            raise InputError(f"--{name.replace('_', '-')} must be {expected}, not {given!r}") from None

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise InputError(f"--{name.replace('_', '-')} must be {expected}, not {getattr(self, name)!r}")


def possible_days(text: str) -> set[str]:
    """Return the days, as YYYY-MM-DD, that a typed date may mean: two if its year or its order must be guessed."""
    from dateutil.parser import parse

    is_year_first = text.strip()[:4].isdecimal()
    guesses = ((datetime(2001, 1, 1), False), (datetime(2002, 3, 2), not is_year_first))
    try:
        return {parse(text, default=day, dayfirst=dayfirst).date().isoformat() for day, dayfirst in guesses}
    except (ValueError, OverflowError):
        return set()


def _day(text: str) -> str:
    if not (days := possible_days(text)):
        raise InputError(f"--date must be a day such as 2026-03-31, not {text!r}")
    if len(days) > 1:
        raise InputError(f"--date {text} could be {' or '.join(sorted(days))}; write it as YYYY-MM-DD")
    return days.pop()


def _fields(template: str) -> set[str]:
    try:
        return {name + (spec or "") for _, name, spec, _ in string.Formatter().parse(template) if name is not None}
    except ValueError:
        return set()
