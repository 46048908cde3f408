"""Runs every `gric-ray` command and Python example of the manual that needs no cluster, store or data set."""

import re
import shlex
import shutil
from dataclasses import fields

import pytest

from gric_ray import Settings
from gric_ray.cli import demo, main
from gric_ray.cli.parser import build_parser
from gric_ray.data.vocabulary import wordnet
from gric_ray.detection.methods import METHODS
from gric_ray.models import choice
from tests.support import data, detection
from tests.support.data import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOT_LOCAL = ("s3://", "gric-ray imagenet", "--model openai", "--model microsoft", "--address", "gric-ray review")
NOT_LOCAL += ("gric-ray serve",)  # it runs until it is stopped


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [line for line in lines if line.startswith("gric-ray ")]


def test_the_examples_run(in_process, images, clip, box_settings, tmp_path, monkeypatch):
    """In one folder and in reading order, with a tiny model as the default."""
    monkeypatch.setattr(choice, "DEFAULT_MODEL", clip)
    monkeypatch.setattr(wordnet, "lexicon", lambda: ["lemon", "sky", "wall"])
    monkeypatch.setattr(demo, "_FIT", 8)
    monkeypatch.chdir(tmp_path)
    for name, source in {"photos": "id", "trusted": "id", "held-out": "id_test", "incoming": "new"}.items():
        shutil.copytree(images / source, name)
    monkeypatch.setattr(choice, "DEFAULT_BOX_MODEL", box_settings.model)
    data.write_folder(tmp_path / "smears", detection.files_of("yolo", detection.with_faults(24)))
    ran = 0
    for page in sorted(PAGES, key=lambda page: (page.name != "README.md", page.name != "inputs-and-outputs.md")):
        for line in commands(page):
            words = shlex.split(line, comments=True)[1:]
            build_parser().parse_args(words)
            if not any(sign in line for sign in NOT_LOCAL):
                assert main(words) == 0, line
                ran += 1
        names = {}
        for example in blocks(page, "python"):
            exec(example, names)
            ran += 1
    assert ran > 10
    assert len((tmp_path / "flagged.txt").read_text().splitlines()) == 24
    assert len((tmp_path / "days.csv").read_text().splitlines()) == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_detector_and_flag_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    names = [f"`{name}`" for name in METHODS] + [f"--{field.name.replace('_', '-')}" for field in fields(Settings)]
    assert [name for name in names if name not in manual] == []
