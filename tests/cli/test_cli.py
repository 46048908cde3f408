import csv
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import gric_ray
from gric_ray import InputError, Settings
from gric_ray.cli import main
from gric_ray.cli.parser import EXPERIMENTS
from gric_ray.jobs import experiments
from tests.support import data

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def cli(capsys):
    def run(*words):
        try:
            code = main([str(word) for word in words])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "gric_ray", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--false-alarm-rate" in done.stdout
    assert not {"numpy", "ray", "pyarrow", "torch"} & {
        line.rpartition("|")[2].strip() for line in done.stderr.splitlines()
    }


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--score new", 2, "write NAME=SRC"),
        ("--precision fp8", 2, "invalid choice"),
        ("--score a=nowhere", 1, "no such file or folder"),
        ("--score a=empty", 1, "no images"),
        ("--score a=id --score a=id", 1, "two sets have one name"),
        ("--score id=id", 1, "kept for trusted images"),
        ("--score ..=id", 1, "a set's name is"),
        ("--model ./nowhere", 1, "no such model folder"),
        ("--model none", 1, "images need a model"),
        ("--detectors gric,nope", 1, "unknown detector 'nope'"),
        ("--classes nowhere.csv", 1, "cannot read"),
        ("--false-alarm-rate 5", 1, "such as 0.05 for 5%"),
        ("--template {name.__class__}", 1, "text with {name} in it"),
        ("--actors 3:1", 1, "MIN:MAX"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing_behind(cli, tmp_path, monkeypatch, flags, code, message):
    monkeypatch.chdir(data.write_folder(tmp_path, {"id/a.png": b"", "empty/.keep": b""}))
    found, out, err = cli("run", "--id", "id", "--out", "out", *flags.split())
    assert (found, out, len(err.splitlines())) == (code, "", 1)
    assert message in err
    assert not (tmp_path / "out").exists()


def test_export_lists_files_at_any_rate(cli, reference, images):
    code, out, _ = cli("export", reference.folder)
    assert (code, sorted(out.splitlines())) == (0, sorted(map(str, (images / "new").iterdir())))
    p = reference.scores("id_test")["p_value"].to_numpy()
    flagged, kept = (
        gric_ray.export(reference.folder, sets=["id_test"], false_alarm_rate=0.5, kept=k) for k in (False, True)
    )
    assert (len(flagged), len(kept)) == ((p <= 0.5).sum(), (p > 0.5).sum())
    assert sorted(flagged["id"].to_pylist() + kept["id"].to_pylist()) == sorted(data.colours(10, 100))
    assert cli("export", reference.folder, "--false-alarm-rate", 0.01)[2].startswith("Nothing can be flagged")
    assert "choose among the scored sets" in cli("export", reference.folder, "--set", "old")[2]


def test_exported_text_stays_text(local_ray, tmp_path):
    new = data.blobs(3, 1, world=1)
    new.ids[:] = ["=HYPERLINK(1)", "two\nlines", 'a "b", c']
    sets = {"new": data.write_embeddings(tmp_path / "new.parquet", new)}
    trusted = data.write_embeddings(tmp_path / "id.parquet", data.blobs(200))
    out = gric_ray.run(trusted, score=sets, out=tmp_path / "out", settings=Settings(model="none")).folder
    for suffix in ("csv", "parquet"):
        gric_ray.export(out, to=tmp_path / f"list.{suffix}")
    with (tmp_path / "list.csv").open(encoding="utf-8-sig", newline="") as file:
        assert {row["id"] for row in csv.DictReader(file)} == {"'=HYPERLINK(1)", "two\nlines", 'a "b", c'}
    assert set(pq.read_table(tmp_path / "list.parquet")["id"].to_pylist()) == set(new.ids)
    with pytest.raises(InputError, match="line break"):
        gric_ray.export(out, to=tmp_path / "list.txt")


def test_the_experiments_agree_with_the_job(cli, reference, tmp_path):
    assert tuple(experiments.EXPERIMENTS) == EXPERIMENTS
    auroc = {row["detector"]: pytest.approx(row["auroc"]) for row in reference.run["metrics"]}

    def table(name, key, *flags, column="new auroc"):
        assert cli("experiment", reference.folder, name, "--to", tmp_path / "table.parquet", *flags)[0] == 0
        return {row[key]: row[column] for row in pq.read_table(tmp_path / "table.parquet").to_pylist()}

    by_k, masking, by_class = table("k", "k"), table("masking", "detector"), table("class-masks", "mask from")
    assert (
        by_k[reference.detector.mask.k] == masking["mcm_informative+gm"] == by_class["(all classes)"] == auroc["gric"]
    )
    assert by_k[0] == masking["mcm_informative"]
    assert (masking["fused"], list(by_class)[1:]) == (auroc["fused"], sorted(data.COLOURS))
    assert table("temperature", "detector", "--values", "1") == {"gric": auroc["gric"], "mcm": auroc["mcm"]}
    assert table("prompts", "prompts", column="accuracy")["informative"] == reference.run["sets"]["id_test"]["accuracy"]


def test_the_imagenet_protocol_prints_the_published_figures_beside_ours(cli, local_ray, settings, images, tmp_path):
    for split, source in (("train", "id"), ("val", "id_test")):
        for synset, colour in zip(("n01530575", "n01641577", "n01440764"), data.COLOURS, strict=True):
            shutil.copytree(images / source / colour, tmp_path / split / synset)
    flags = [f"--{name}={images / 'new'}" for name in ("inaturalist", "sun", "places", "textures")]
    flags += [f"--{name}={tmp_path / name}" for name in ("train", "val", "out")]
    code, out, err = cli("imagenet", *flags, "--model", settings.model, "--lexicon", "none", "--classes", "imagenet-10")
    assert code == 0, err
    assert [line.split()[-2:] for line in out.splitlines() if " mean " in line][1:3] == [
        ["96.8", "20.3"],
        ["90.8", "42.7"],
    ]
    result = gric_ray.Result(tmp_path / "out")
    assert (result.run["sets"]["id"]["scored"], len(result.detector.prompts)) == (60, 10)
    assert "a photo of a bullfrog, a type of true frog" in Path(result.folder, "detector/detector.json").read_text()


def test_the_flags_offer_every_kind_and_format():
    """The parser repeats them, so that `--help` need not import NumPy."""
    from gric_ray.auditing.findings import KINDS
    from gric_ray.cli import parser
    from gric_ray.results.export.copying import FORMATS

    assert (list(KINDS), tuple(FORMATS)) == (parser.KINDS, parser.FORMATS)


def test_the_flags_offer_every_box_fault():
    from gric_ray.auditing.boxes.findings import FAULTS
    from gric_ray.cli.parser import BOX_FAULTS

    assert list(FAULTS) == BOX_FAULTS
