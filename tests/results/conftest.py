import io
import types
from dataclasses import replace

import pytest
from PIL import Image

from tests.support import data


@pytest.fixture
def project(in_process, settings, tmp_path):
    """Two sources with the same file names, each with a broken file. `a` has a duplicate, and `b` a copy from `a`."""
    root, a, b = tmp_path / "project", data.scenes(12), data.scenes(12, 100)
    b = dict(zip(a, b.values(), strict=True))
    smaller = Image.open(io.BytesIO(a["green/005.png"])).resize((120, 90))
    a |= {"red/twin.png": a["red/000.png"], "red/broken.png": b"?"}
    b |= {"green/leak.png": data.encoded(smaller), "blue/broken.png": b"?"}
    sources = {name: data.write_folder(root / name, files) for name, files in {"a": a, "b": b}.items()}

    def job(command, *arguments, out=root / "out", sets=None, **changes):
        return command(*arguments, out=out, settings=replace(settings, **changes), **sets or {})

    return types.SimpleNamespace(root=root, out=root / "out", job=job, **sources)
