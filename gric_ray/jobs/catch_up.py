"""Brings a service's folder up to date with its journal, before a command reads it."""

import logging
import os

from gric_ray.errors import GricRayError, first_line
from gric_ray.io import files
from gric_ray.results.layout import FolderLayout
from gric_ray.results.traffic.journal import waiting_files

log = logging.getLogger(__name__)


def catch_up(folder: str | os.PathLike[str]) -> None:
    """Add what a running or a killed service has left in the journal. If that fails, the rest can still be read."""
    layout = FolderLayout(files.normalise_path(folder))
    if files.is_web(layout.root) or not waiting_files(layout):
        return
    from gric_ray.jobs.traffic import publish  # it is slow to import, and most folders have no journal

    try:
        publish(layout.root)
    except (GricRayError, OSError) as error:
        log.warning("The service's latest images are left out: %s.", first_line(error))
