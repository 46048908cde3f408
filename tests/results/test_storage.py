import errno
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import gric_ray
from gric_ray import Detector, InputError, Settings, StorageError
from gric_ray.data.decoding.image_stats import unpack_stats
from gric_ray.data.rows import Batch
from gric_ray.data.sources.base import to_items
from gric_ray.detection.training import fit_detector
from gric_ray.io import files
from gric_ray.io.serialisation import digest
from gric_ray.results.same_fit import stored_equivalent
from tests.support.data import assert_same_scores, blob_priors, blobs, by_id, discover


@pytest.fixture
def detector():
    return fit_detector(blobs(100), blob_priors(), Settings(detectors="all,vim+gm")).detector


def test_a_saved_detector_scores_the_same_and_replaces_only_its_own_files(detector, tmp_path):
    (tmp_path / "mine.safetensors").write_text("not ours")
    fit_detector(blobs(50, 3), blob_priors(), Settings()).detector.save(tmp_path)
    detector.save(tmp_path)
    assert Detector.load(tmp_path).score(blobs(20, 1).features) == detector.score(blobs(20, 1).features)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors", ".safetensors"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"format": 2', '"format": 3', "newer gric-ray"), ('"Fused"', '"os.system"', "damaged"), ("{", "", "damaged")],
)
def test_a_newer_or_damaged_detector_is_refused(detector, tmp_path, old, new, message):
    detector.save(tmp_path)
    (tmp_path / "detector.json").write_text((tmp_path / "detector.json").read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        Detector.load(tmp_path)


@pytest.mark.parametrize(("count", "detectors"), [(600, "all"), (20, "fused,gric,mahalanobis")])
def test_a_refit_is_the_stored_detector_unless_more_than_rounding_changed(tmp_path, count, detectors):
    rows = blobs(count)

    def fit(rows, priors=None, **changes):
        settings = Settings(**{"detectors": detectors} | changes)
        return fit_detector(rows, priors or blob_priors(), settings).detector

    assert stored_equivalent(fit(rows), str(tmp_path)) is None
    fit(rows).save(tmp_path)
    rounded_otherwise = fit(rows, replace(blob_priors(), plain=np.nextafter(blob_priors().plain, 1)))
    assert (
        digest(rounded_otherwise)
        != digest(stored_equivalent(rounded_otherwise, str(tmp_path)))
        == digest(fit(rows[::-1]))
    )
    assert stored_equivalent(fit(rows, false_alarm_rate=0.1), str(tmp_path)).false_alarm_rate == 0.1

    others = [
        fit(rows[1:]),
        fit(rows.with_features(np.vstack([-rows.features[:1], rows.features[1:]]))),
        fit(Batch(rows.ids, np.roll(rows.labels, 1), rows.features)),
        fit(rows, replace(blob_priors(), lexicon=-blob_priors().lexicon)),
        fit(rows, temperature=2),
        fit(rows, detectors=f"gric,{detectors}"),
    ]
    assert [stored_equivalent(other, str(tmp_path)) for other in others] == [None] * len(others)


def test_changed_arrays_are_noticed(detector, tmp_path):
    detector.save(tmp_path)
    arrays = next(tmp_path.glob("*.safetensors"))
    arrays.write_bytes(arrays.read_bytes()[:-1] + b"\x7e")
    with pytest.raises(InputError, match="checksum"):
        Detector.load(tmp_path)


def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    files.write(f"{tmp_path}/a", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match=r"cannot write .*/a: No space left"):
        files.write(f"{tmp_path}/a", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}


def test_a_store_without_atomic_writes_gets_a_renamed_file(tmp_path):
    files.write(f"local://{tmp_path}/deep/a", b"data")
    assert files.sizes(f"local://{tmp_path}/deep") == {"a": 4}
    assert files.read_range(f"local://{tmp_path}/deep/a", 1, 2) == b"at"


def test_an_unknown_protocol_is_named():
    with pytest.raises(InputError, match="cannot open s4://bucket"):
        discover("s4://bucket/x")


@pytest.mark.parametrize(
    "folder", sorted((Path(__file__).parents[1] / "formats").glob("*/")), ids=lambda path: path.name
)
def test_what_every_release_stored_opens_whole(folder):
    """Never regenerate these folders: add one for each new format."""
    detector, stored = Detector.load(folder), discover(str(folder / "embeddings/set=new")).embeddings
    assert list(detector.methods) == json.loads((folder / "run.json").read_text())["detector"]["detectors"]
    assert stored.encoder == detector.encoder
    assert detector.prompts[0].plain == "a photo of a blue"
    assert len(gric_ray.export(folder, false_alarm_rate=0.99)) == len(gric_ray.Result(folder).scores("new")) == 4
    ((batch, _),) = stored.files.read()
    scores = detector.score(batch.features).append_column("id", [list(batch.ids)])
    assert_same_scores(scores, pq.read_table(folder / "scores/set=new").select(scores.column_names))
    listing = pq.read_table(folder / "listing/set=new")  # other stamps would have every image encoded again
    assert [item.fingerprint for item in to_items(listing)] == listing["stamp"].to_pylist()


def test_the_findings_and_decisions_of_format_2_open():
    folder = Path(__file__).parents[1] / "formats/2"
    assert len(gric_ray.Result(folder).findings("new")) == 4
    assert by_id(gric_ray.export(folder), "decision")["000.png"] == "remove"
    assert unpack_stats(pq.read_table(folder / "embeddings/set=new")["looks"])["width"].tolist() == [48] * 4
