"""Generated images and embeddings, the forms they come in, and the shared benchmarks."""

import io
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from gric_ray.data.embeddings.columns import embedding_array
from gric_ray.data.rows import Batch, l2_normalise
from gric_ray.data.sources import discovery
from gric_ray.data.sources.base import to_items
from gric_ray.data.sources.kinds import SOURCES
from gric_ray.data.sources.layouts import LabelOptions
from gric_ray.data.sources.listings import Listings
from gric_ray.detection.fitting.priors import Priors, text_head

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the benchmark data in ../shared is absent")

MARKUP = "<img src=x onerror=alert(1)> {{7*7}} \"'&"
COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def picture(colour, seed, size=(48, 40)):
    noise = np.random.default_rng([seed, *colour]).normal(0, 25, (5, 6, 3))
    return Image.fromarray(np.clip(colour + noise, 0, 255).astype(np.uint8)).resize(size)


def colours(each, first=0):
    """{relative path: PNG bytes} of a class-folder set."""
    seeds = range(first, first + each)
    return {f"{name}/{n:03}.png": encoded(picture(colour, n)) for name, colour in COLOURS.items() for n in seeds}


def strays(count):
    return {f"{n:03}.png": encoded(picture((230, 230, 30), n)) for n in range(count)}


def write_folder(folder, contents):
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.name.endswith("gz") else "w") as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def write_parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def write_embeddings(path, batch, **options):
    columns = {"id": list(batch.ids), "label": list(batch.labels), "embedding": embedding_array(batch.features)}
    return write_parquet(path, columns, **options)


def blobs(n, seed=0, *, d=16, classes=4, world=0):
    """Rows around class centres that `world` fixes, and `seed` does not."""
    centres = np.random.default_rng(1000 + world).normal(size=(classes, d)) * 2 + 1
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=n)
    features = (centres[labels] + random.normal(size=(n, d))).astype(np.float32)
    return Batch.of(features, [f"c{label}" for label in labels], [f"{seed}-{row}" for row in range(n)])


def blob_priors(d=16, classes=4):
    random = np.random.default_rng(7)
    centres = np.random.default_rng(1000).normal(size=(classes, d)) * 2 + 1
    plain, informative = (l2_normalise(centres + random.normal(size=centres.shape) * noise) for noise in (1, 0.5))
    return Priors(
        labels=tuple(f"c{label}" for label in range(classes)),
        head=text_head(plain, 20),
        plain=plain,
        informative=informative,
        lexicon=l2_normalise(random.normal(size=(60, d))),
    )


def discover(source, **options):
    return discovery.discover(discovery.SourceSpec.of(str(source), **options))


def shared_rows(benchmark, name):
    table = pq.read_table(SHARED / "data/embeddings" / benchmark / f"{name}.parquet")
    return Batch.of(np.stack(table["embedding"].to_pylist()), table["label"].to_pylist(), table["id"].to_pylist())


def by_id(table, column):
    return dict(zip(table["id"].to_pylist(), table[column].to_pylist(), strict=True))


def assert_same_scores(table, expected):
    table, expected = table.sort_by("id"), expected.sort_by("id")
    assert table.column_names == expected.column_names
    for name in table.column_names:
        is_float = pa.types.is_floating(table[name].type) and not table[name].null_count
        wanted = expected[name].to_pylist()
        assert table[name].to_pylist() == (pytest.approx(wanted, rel=1e-7, abs=1e-9) if is_float else wanted), name


def scene(seed, colour=(120, 120, 120), size=(160, 120)):
    """A picture with detail at several scales, as a photo has."""
    random = np.random.default_rng(seed)
    layers = (Image.fromarray(random.normal(0, 22, (n, n)).astype(np.float32)) for n in (4, 12, 30, 90))
    grey = sum(np.asarray(layer.resize(size, Image.Resampling.BICUBIC)) for layer in layers)
    return Image.fromarray(np.clip(grey[..., None] * 0.7 + colour, 0, 255).astype(np.uint8))


def shots(seed, colour):
    """Two PNG files of one scene, from a camera that moved and turned a little."""
    world = scene(seed, colour, (220, 170))
    views = (world.rotate(n, Image.Resampling.BICUBIC).crop((20 + 3 * n, 20, 180 + 3 * n, 140)) for n in (0, 4))
    return [encoded(view) for view in views]


def scenes(each, first=0):
    """{relative path: PNG bytes} of class folders of scenes."""
    return {
        f"{name}/{n:03}.png": encoded(scene([n, *colour], colour))
        for name, colour in COLOURS.items()
        for n in range(first, first + each)
    }


def tiff(values, **options):
    import tifffile

    tifffile.imwrite(buffer := io.BytesIO(), values, **options)
    return buffer.getvalue()


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def listed(source, folder, **reading):
    """{id: (label, contents)} of a source of images, as a job would list and read it; `folder` takes its listing."""
    found, listings = discover(source, options=LabelOptions(**reading)), Listings(str(folder))
    for key, index in found.unsaved.items():
        listings.save(key, index)
    shards = [
        *found.shards,
        *(s for f in found.containers for s in listings.open_container(SOURCES[found.kind], f, reading=True)[0]),
    ]
    items = [item for shard in shards for item in to_items(listings.load(shard.key).items)]
    return {item.id: (item.label, item.failure or next(SOURCES[found.kind].read([item]))) for item in items}
