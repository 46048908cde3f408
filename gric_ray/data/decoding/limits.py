"""The size limits that a reader checks an image's header against, before it decompresses anything."""

from dataclasses import dataclass

from gric_ray.errors import BadImageError


@dataclass(frozen=True)
class Limits:
    """The most pixels and decompressed bytes that one image may have."""

    pixels: int
    bytes: int

    def check(self, pixels: int, unpacked: int) -> None:
        if pixels > self.pixels:
            raise BadImageError(f"too many pixels: more than --max-pixels {self.pixels}")
        if unpacked > self.bytes:
            raise BadImageError(f"too many bytes: {unpacked} unpacked is more than --max-bytes {self.bytes}")
