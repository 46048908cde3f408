"""Starts the runtime of a method that scores pixels rather than embeddings, such as odin or patch_knn."""

import pkgutil

from gric_ray.detection.methods import Method, pixel_method_of
from gric_ray.detection.methods.masked import Masked
from gric_ray.models.encoder import Encoder, Runtime


def start_pixel_method(method: Method, encoder: Encoder) -> Runtime:
    """Start the runtime that the method declares. It is imported only now, because it imports torch."""
    name = (method.inner if isinstance(method, Masked) else method).name
    runtime: Runtime = pkgutil.resolve_name(pixel_method_of(name).runtime)(encoder, method)
    return runtime
