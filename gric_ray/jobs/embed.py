"""`gric-ray embed`: encodes images, and does nothing else."""

from collections.abc import Mapping
from dataclasses import replace

from gric_ray.errors import InputError
from gric_ray.jobs.context import open_job
from gric_ray.jobs.encoding import encode_images, unscored_records
from gric_ray.jobs.finish import finish_job
from gric_ray.settings import Settings


def embed(sources: Mapping[str, str], out: str, settings: Settings) -> None:
    with open_job(sources, out, replace(settings, decisions=None)) as job:
        if settings.decisions:
            job.note("Decisions are not used when embedding; pass them to fit, run, audit or export.")
        if stored := [name for name, found in job.found.items() if found.embeddings]:
            raise InputError(f"the set {min(stored)} is embeddings already")
        finish_job(job, unscored_records(job, encode_images(job, {})))
