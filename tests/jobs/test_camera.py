import io
import shutil
from dataclasses import replace

import pytest
from PIL import Image

import gric_ray
from gric_ray.cli import summary
from gric_ray.detection.verdicts.changes import Change
from tests.support import data
from tests.support.folders import Reviewer

pytestmark = pytest.mark.usefixtures("in_process")


def test_a_resaved_day_says_so_everywhere_and_after_its_files_are_gone(reference, settings, tmp_path):
    smaller = {
        name.replace(".png", ".jpg"): data.encoded(Image.open(io.BytesIO(contents)).resize((36, 30)), "JPEG")
        for name, contents in data.colours(8, 200).items()
    }
    monday, out = data.write_tar(tmp_path / "monday.tar.gz", smaller), tmp_path / "days"
    result = gric_ray.score(
        reference.detector, {"monday": monday}, out=out, settings=replace(settings, date="2026-03-02")
    )
    assert result.run["sets"]["monday"]["verdict"]["changes"] == [
        {"measure": "format", "trusted": "PNG", "now": "JPEG"},
        {"measure": "size", "trusted": 48, "now": 36},
    ]
    words = "These files are in another format (JPEG, was PNG) and smaller (36 px, was 48)."
    assert words in summary.of_job(result)
    assert words in (out / "report.html").read_text()
    assert Reviewer(out).get("folder")["changes"] == [{"set": "monday", "text": words, "is_latest": True}]

    monday.unlink()
    tuesday = data.write_folder(tmp_path / "tuesday", data.colours(8, 300))
    later = replace(settings, date="2026-03-03", false_alarm_rate=0.1)
    result = gric_ray.score(reference.detector, {"tuesday": tuesday}, out=out, settings=later)
    assert result.verdict("monday").changes[1] == Change("size", 48, 36)
    assert gric_ray.history(out)["changes"].to_pylist() == [words, None]


def test_altered_copies_are_encoded_once_and_can_be_switched_off(reference, images, settings, tmp_path, warned):
    trusted = shutil.copytree(images / "id", tmp_path / "id")
    gric_ray.embed({"photos": trusted}, out=tmp_path / "vectors", settings=settings)
    source = tmp_path / "vectors/embeddings/set=photos"

    def fit(out, **options):
        result = gric_ray.run(source, out=tmp_path / out, settings=replace(settings, **options))
        return type(result.detector.methods["fused"]).__name__, result.run.get("altered_copies")

    assert fit("out") == ("CameraTolerant", len(reference.detector.calibration["fused"]))
    calibration = gric_ray.Result(tmp_path / "out").detector.calibration["fused"]
    assert calibration == pytest.approx(reference.detector.calibration["fused"], rel=1e-3)
    assert fit("strict", flag_camera_changes=True) == ("Fused", None)
    shutil.rmtree(trusted)
    assert fit("out") == ("CameraTolerant", 0)
    assert not (tmp_path / "out/history").exists()
    assert not any("cannot learn to tolerate" in message for message in warned)
    assert fit("late") == ("Fused", None)
    assert any("cannot learn to tolerate" in message for message in warned)
