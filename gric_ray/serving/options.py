"""The options of a service, and the checks that need no Ray."""

import hashlib
import os
from dataclasses import dataclass, replace
from typing import Self

from gric_ray.detection.detector import Detector
from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.results.layout import FolderLayout
from gric_ray.results.traffic.journal import Journal
from gric_ray.settings import DEFAULT_MAX_BODY_BYTES, DEFAULT_MAX_QUEUE, DEFAULT_UPLOAD_PIXELS, Settings

TOKEN_VARIABLE = "GRIC_RAY_TOKEN"

Path = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class ServiceOptions:
    """What the ingress is started with. Ray stores it, so it has only a hash of the token."""

    detector: str  # the output folder of a fit, or the folder of a saved detector
    out: str | None
    settings: Settings
    token_hash: bytes | None
    max_body_bytes: int
    max_queue: int

    @classmethod
    def of(
        cls,
        detector: Path,
        settings: Settings,
        *,
        out: Path | None = None,
        token: str | None = None,
        max_body_bytes: int = DEFAULT_MAX_BODY_BYTES,
        max_queue: int = DEFAULT_MAX_QUEUE,
        max_pixels: int = DEFAULT_UPLOAD_PIXELS,
    ) -> Self:
        """Check a user's options. The token defaults to the environment's, and `max_pixels` yields to the settings'."""
        if settings.max_pixels != Settings.max_pixels:
            max_pixels = settings.max_pixels
        for flag, value in {"max-body-bytes": max_body_bytes, "max-queue": max_queue, "max-pixels": max_pixels}.items():
            if not isinstance(value, int) or value < 1:
                raise InputError(f"--{flag} must be a whole number above 0, not {value!r}")
        token = (token or os.environ.get(TOKEN_VARIABLE, "")).strip()  # a secret's file often ends in a line break
        if not (token.isascii() and token.isprintable()):
            raise InputError("the token must be printable ASCII, so that it can be sent in a header")
        return cls(
            detector=files.normalise_path(detector).removesuffix("/detector.json"),
            out=None if out is None else files.normalise_path(out),
            settings=replace(settings, max_pixels=max_pixels),
            token_hash=hash_of(token) if token else None,
            max_body_bytes=max_body_bytes,
            max_queue=max_queue,
        )

    def journal_for(self, detector: Detector) -> Journal | None:
        """Start or reopen the journal of a detector's answers, if they are logged."""
        return Journal.create(FolderLayout(self.out), detector, self.fit_folder) if self.out else None

    @property
    def fit_folder(self) -> str:
        """The output folder of the detector's fit, if it came from one. A review finds the trusted images there."""
        return self.detector.removesuffix("/detector")


def hash_of(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
