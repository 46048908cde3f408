"""Builds the service's Ray Serve application, for `gric-ray serve` or for a KubeRay RayService."""

from dataclasses import fields
from functools import partial
from typing import Any

from gric_ray.detection.detector import Detector
from gric_ray.engine.cluster.resources import require_shared
from gric_ray.engine.serve.application import Application, build_application
from gric_ray.engine.serve.listener import Address
from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.jobs.traffic import require_no_fit
from gric_ray.models.checkpoints import is_folder
from gric_ray.models.pipeline import check_encoder, for_single_images
from gric_ray.results.folder import ResultFolder
from gric_ray.results.writer import FolderWriter
from gric_ray.serving.gateway import Gateway
from gric_ray.serving.options import TOKEN_VARIABLE, ServiceOptions
from gric_ray.settings import Settings

_OWN_ARGS = ("detector", "out", "max_body_bytes", "max_queue", "max_pixels")  # the others are settings


def build(args: dict[str, Any]) -> Application:
    """Build the application from a Ray Serve config, whose `args` are `detector` and the flags of `gric-ray serve`.

    It always needs a token, because the config and not this function says where the service listens.
    """
    given = {name.replace("-", "_"): value for name, value in args.items()}
    given |= {"actors": given.pop("replicas")} if "replicas" in given else {}
    own = {name: given.pop(name) for name in _OWN_ARGS if name in given}
    if unknown := given.keys() - {field.name for field in fields(Settings)}:
        raise InputError(f"the application's args have {min(unknown)!r}, which is no option of the service")
    if "detector" not in own:
        raise InputError("the application's args need a detector: the output folder of a fit")
    options = ServiceOptions.of(settings=Settings(**given), **own)
    if not options.token_hash:
        raise InputError(f"the service needs a token; set {TOKEN_VARIABLE} in every pod")
    return application_for(options, checked_detector(options))


def checked_detector(options: ServiceOptions) -> Detector:
    """Load the detector, and refuse whatever can be refused without Ray."""
    detector = for_single_images(Detector.load(options.detector), options.settings)
    check_encoder(detector, options.settings)
    if options.out:
        if any(files.is_same(options.out, folder) for folder in (options.detector, options.fit_folder)):
            raise InputError("--out is the detector's own folder; give the service's log a folder of its own")
        FolderWriter.require_own(options.out)
        require_no_fit(ResultFolder.open(options.out))
    return detector


def application_for(options: ServiceOptions, detector: Detector, own_address: Address | None = None) -> Application:
    """Build the application for the cluster that this process has joined. With `own_address`, it needs no proxy."""
    model = options.settings.model or (detector.encoder.model if detector.encoder else "")
    shared = [options.detector, *[model] * is_folder(model)]
    if journal := options.journal_for(detector):
        shared.append(journal.folder)
    require_shared(shared)
    return build_application(
        partial(Gateway, options),
        detector.encoder,
        options.settings,
        max_queue=options.max_queue,
        makes_thumbnails=bool(options.out),
        own_address=own_address,
    )
