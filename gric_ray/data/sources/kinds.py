"""Registers each kind of image source under its name."""

from gric_ray.data.sources.base import Container, Source
from gric_ray.data.sources.loose_files import LooseFiles
from gric_ray.data.sources.parquet_images import Arrays, ParquetImages
from gric_ray.data.sources.tars import Tars
from gric_ray.data.sources.zips import Zips

SOURCES: dict[str, Source] = {
    source.name: source for source in (LooseFiles(), Tars(), ParquetImages(), Zips(), Arrays())
}
CONTAINERS = {name: source for name, source in SOURCES.items() if isinstance(source, Container)}
# Two kinds of set have no image files: a user's own embeddings, and what a service has logged.
EMBEDDINGS, SERVED = WITHOUT_FILES = ("embeddings", "served")
