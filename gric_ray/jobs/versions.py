"""The versions of gric-ray and its libraries, which run.json records."""

import platform
from importlib import metadata

from gric_ray.version import __version__

_LIBRARIES = ("ray", "torch", "transformers", "onnxruntime", "pillow", "pyarrow", "numpy")


def installed_versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in _LIBRARIES}
    return {"gric-ray": __version__, "python": platform.python_version()} | libraries
