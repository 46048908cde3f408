"""Runs random sequences of commands on one result folder, and checks its six rules against a simple model.

The rules are in docs/architecture.md. GRIC_RAY_SEQUENCES sets how many sequences run, and GRIC_RAY_SEED their seed.
"""

import itertools
import os
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import gric_ray
from gric_ray import InputError
from gric_ray.data.decoding.thumbnails import thumbnail
from tests.support import data, folders
from tests.support.folders import Reviewer, contents, ids

# Both sources use the same file names, for different images.
IDS = [f"{label}/{number}.png" for number in range(7) for label in ("red", "green")]
SOURCES, NAMES, SOME_IDS = st.sampled_from("AB"), st.sampled_from(["data", "new"]), st.sampled_from(IDS[:4])
DATES = st.sampled_from([None, "2026-03-02", "2026-03-03"])
SAID = st.sampled_from(["keep", "remove", "blue"])
KILLS = st.none() | st.integers(0, 25)
PICKS = st.integers(0, 20)


@dataclass(frozen=True)
class Made:
    """One set's scores or findings, as the model knows them."""

    part: str
    name: str
    source: str
    files: dict  # id: bytes, of the whole source when it was encoded
    date: str | None
    rows: dict  # id: score
    partners: tuple = ()  # (name, source, files) of the sets that it was audited with


class Commands(RuleBasedStateMachine):
    def __init__(self, settings, warned):
        super().__init__()
        self.settings, self.warned, self.serial = settings, warned, itertools.count()
        self.top = Path(tempfile.mkdtemp())
        self.parent, self.out_name = self.top / "project", "out"
        self.files = {source: {} for source in "AB"}
        for source, id_ in itertools.product("AB", IDS):
            self.write(source, id_)
        self.write("B", "red/leak.png", self.files["A"]["red/0.png"])
        self.current, self.archived = {}, []  # results by (part, name), and those that were replaced
        self.encoded = {}  # name: (source, files) of its embeddings
        self.decisions = []  # (source, id, bytes, date, what was said), oldest first

    def teardown(self):
        shutil.rmtree(self.top)

    @property
    def out(self):
        return self.parent / self.out_name

    def write(self, source, id_, image=None):
        image = image or data.encoded(data.scene(next(self.serial), data.COLOURS[id_.partition("/")[0]], (64, 48)))
        data.write_folder(self.parent / source, {id_: image})
        self.files[source] = self.files[source] | {id_: image}

    # What the model expects

    def standing(self, source, files, date=None):
        """Each image's latest decision. Two dates share none, and a file that has changed has none."""
        said = {
            id_: what
            for their_source, id_, image, day, what in self.decisions
            if (their_source, image) == (source, files.get(id_)) and (day == date or None in (day, date))
        }
        return {id_: what for id_, what in said.items() if what}

    def kept_by(self, folder, made):
        table = rows_of(folder, made.part, made.name)
        is_kept = (
            data.by_id(table, "is_clean")
            if made.part == "audit"
            else {i: not f for i, f in data.by_id(table, "is_ood").items()}
        )
        said = self.standing(made.source, made.files, made.date)
        return {id_ for id_ in made.rows if (said[id_] != "remove" if id_ in said else is_kept[id_])}

    def lost_partners(self, made):
        now = {name: (other.source, other.files) for (part, name), other in self.current.items() if part == "audit"}
        return [name for name, *then in made.partners if now[name] != tuple(then)]

    def is_unusable(self, made):
        """Whether an audit dropped images for their copies in a set that has been audited again without it."""
        return bool(self.lost_partners(made)) and any(rows_of(self.out, "audit", made.name)["is_leak"].to_pylist())

    def record(self, part, name, source, files, date=None, partners=()):
        new = Made(part, name, source, files, date, scores_of(self.out, part, name), partners)
        if (old := self.current.get((part, name))) and replace(old, partners=()) != replace(new, partners=()):
            self.archived.append(old)
        self.current[part, name] = new

    def drop_scores_of_earlier_detector(self):
        scored = gric_ray.Result(self.out).run["sets"]
        for key in [key for key in self.current if key[0] == "scores" and "scored" not in scored.get(key[1], {})]:
            self.archived.append(self.current.pop(key))

    def job(self, kill, command, *arguments, **options):
        """Run a job, after a try at it that is killed part of the way through."""
        options = {"out": self.out, "settings": self.settings} | options
        if kill is not None:
            with folders.killed_after(kill, self.out):
                command(*arguments, **options)
        return command(*arguments, **options)

    def refused(self, message, command, *arguments, **options):
        before = contents(self.top)
        with pytest.raises(InputError, match=message):
            command(*arguments, **options)
        assert contents(self.top) == before

    def pick(self, number, part=None):
        choices = [made for made in self.current.values() if part in (None, made.part)]
        return choices[number % len(choices)]

    def has(self, part):
        return any(key[0] == part for key in self.current)

    # Commands

    @initialize(source=SOURCES, both=st.booleans(), kill=KILLS)
    def start(self, source, both, kill):
        self.audit("data", source, both, False, kill)

    @rule(name=NAMES, source=SOURCES, both=st.booleans(), learns=st.booleans(), kill=KILLS)
    def audit(self, name, source, both, learns, kill):
        sets = {"data": "A", "new": "B"} if both else {name: source}
        settings = replace(self.settings, decisions=self.out if learns and self.decisions else None)
        self.job(kill, gric_ray.audit, {n: self.parent / s for n, s in sets.items()}, settings=settings)
        partners = tuple((n, s, self.files[s]) for n, s in sets.items())
        for one, source, files in partners:
            self.encoded[one] = source, files
            self.record("audit", one, source, files, partners=partners)
            assert self.current["audit", one].rows.keys() == files.keys()
            if settings.decisions:
                is_clean = data.by_id(rows_of(self.out, "audit", one), "is_clean")
                assert all(is_clean[id_] == (what != "remove") for id_, what in self.standing(source, files).items())

    @rule(source=SOURCES, kill=KILLS)
    def fit_on_images(self, source, kill):
        self.job(kill, gric_ray.fit, self.parent / source)
        self.drop_scores_of_earlier_detector()
        self.record("scores", "id", source, self.files[source])

    @rule(number=PICKS, table=st.dictionaries(SOME_IDS, SAID, max_size=2), kill=KILLS)
    def fit_on_an_audit(self, number, table, kill):
        made = self.pick(number, "audit")
        source, settings = self.out / f"audit/set={made.name}", self.settings
        if self.is_unusable(made) or self.encoded[made.name] != (made.source, made.files):
            self.refused("out of date|have changed", gric_ray.fit, source, out=self.out, settings=settings)
            return
        if table := {id_: what for id_, what in table.items() if id_ in made.files}:
            rows = [
                {"set": made.name, "id": i, "decision": "relabel" if w == "blue" else w, "label": w}
                for i, w in table.items()
            ]
            settings = replace(settings, decisions=folders.write_csv(self.top / "decisions.csv", rows))
            self.decisions += [(made.source, id_, made.files[id_], None, what) for id_, what in table.items()]
        self.job(kill, gric_ray.fit, source, settings=settings)
        self.drop_scores_of_earlier_detector()
        self.record("scores", "id", made.source, made.files)
        assert self.current["scores", "id"].rows.keys() == self.kept_by(self.out, made)

    @precondition(lambda self: self.has("scores"))
    @rule(name=NAMES, source=SOURCES, date=DATES, kill=KILLS)
    def score(self, name, source, date, kill):
        result = self.job(
            kill, gric_ray.score, self.out, {name: self.parent / source}, settings=replace(self.settings, date=date)
        )
        self.encoded[name] = source, self.files[source]
        assert date in (None, result.run["sets"][name]["date"])
        self.record("scores", name, source, self.files[source], result.run["sets"][name]["date"])
        assert self.current["scores", name].rows.keys() == self.files[source].keys()

    @rule(name=NAMES, source=SOURCES, kill=KILLS)
    def embed(self, name, source, kill):
        self.job(kill, gric_ray.embed, {name: self.parent / source})
        self.encoded[name] = source, self.files[source]

    @rule(number=PICKS, said=st.dictionaries(SOME_IDS, SAID | st.none(), min_size=1), in_history=st.booleans())
    def decide(self, number, said, in_history):
        made = self.archived[number % len(self.archived)] if in_history and self.archived else self.pick(number)
        if said := {id_: what for id_, what in said.items() if id_ in made.rows}:
            Reviewer(self.folder_with(made)).decide(made.part, made.name, said)
            self.decisions += [(made.source, id_, made.files[id_], made.date, what) for id_, what in said.items()]

    @rule(number=PICKS, copies=st.booleans(), kill=KILLS)
    def export(self, number, copies, kill):
        made = self.pick(number)
        if ("scores", made.name) in self.current:  # a name that has both stands for its scores
            made = self.current["scores", made.name]
        options = {"sets": [made.name], "kept": True}
        if made.part == "audit" and self.is_unusable(made):
            self.refused("out of date", gric_ray.export, self.out, **options)
            return
        now, kept = self.files[made.source], self.kept_by(self.out, made)
        replaced = {id_ for id_, image in made.files.items() if now.get(id_, image) != image}
        self.warned.clear()
        listed = gric_ray.export(self.out, **options)
        assert ids(listed) == kept - replaced
        source, files = self.encoded.get(made.name, (made.source, made.files))
        if kept & replaced or self.lost_partners(made) or (source == made.source and files != made.files):
            assert any("out of date" in message for message in self.warned)
        assert ids(gric_ray.export(self.out, sets=[made.name])) == made.rows.keys() - kept - replaced
        assert set(listed["path"].to_pylist()) == {f"{self.parent}/{made.source}/{id_}" for id_ in ids(listed)}
        if copies:
            self.copy(made, kept, kill)

    def copy(self, made, kept, kill):
        target, there = (
            self.top / f"copy{next(self.serial)}",
            {i for i in kept if self.files[made.source].get(i) == made.files[i]},
        )
        if kill is not None and kill < len(there):
            with folders.killed_after(kill + 1, target):
                gric_ray.export(self.out, sets=[made.name], copy_to=target)
            assert (target / "INCOMPLETE.txt").exists()
        if there == kept:
            gric_ray.export(self.out, sets=[made.name], copy_to=target)
        else:
            with pytest.raises(InputError, match="is incomplete"):
                gric_ray.export(self.out, sets=[made.name], copy_to=target)
            (target / "INCOMPLETE.txt").unlink()
        said = self.standing(made.source, made.files, made.date)
        expected = [("blue" if said.get(id_) == "blue" else id_.partition("/")[0], made.files[id_]) for id_ in there]
        assert sorted((path.partition("/")[0], image) for path, image in contents(target).items()) == sorted(expected)

    @rule()
    def clean(self):
        gric_ray.clean(self.out)
        self.archived.clear()
        assert not (self.out / "history").exists()

    @rule(source=SOURCES, id_=SOME_IDS, change=st.sampled_from(["replace", "delete", "add"]))
    def change_a_source(self, source, id_, change):
        if change != "delete":
            self.write(source, id_ if change == "replace" else f"green/extra{next(self.serial)}.png")
        elif id_ in self.files[source]:
            (self.parent / source / id_).unlink()
            self.files[source] = {other: image for other, image in self.files[source].items() if other != id_}

    @rule(with_images=st.booleans())
    def move(self, with_images):
        if with_images:
            self.parent = self.parent.rename(self.top / f"project{next(self.serial)}")
        else:
            self.out_name = self.out.rename(self.parent / f"out{next(self.serial)}").name

    @rule(number=PICKS, source=SOURCES, mistake=st.integers(0, 3))
    def make_a_mistake(self, number, source, mistake):
        name, images = self.pick(number, "audit").name, self.parent / source
        table = folders.write_csv(self.top / "unknown.csv", [{"id": "nobody.png", "decision": "keep"}])
        message, sets, changes = [
            ("would replace", {name: self.out / f"audit/set={name}"}, {}),
            ("no source has that column", {name: images}, {"keep_columns": "lens"}),
            ("no id in", {name: images}, {"decisions": table}),
            ("no such file", {name: images, "other": self.parent / "absent"}, {}),
        ][mistake]
        self.refused(message, gric_ray.audit, sets, out=self.out, settings=replace(self.settings, **changes))

    # What holds after every command

    def folder_with(self, made):
        """The folder, or else the entry of its history, that holds these results."""
        if self.current.get((made.part, made.name)) == made:
            return self.out
        for entry in sorted(self.out.glob("history/*")):
            run = gric_ray.Result(entry).run
            record = run.get("audits", {}).get(made.name) if made.part == "audit" else run["sets"].get(made.name)
            is_of_part = record and (made.part == "audit" or "scored" in record)
            if is_of_part and record["date"] == made.date and scores_of(entry, made.part, made.name) == made.rows:
                return entry
        raise AssertionError(f"the {made.part} of {made.name} are lost")

    @invariant()
    def every_result_is_whole_and_shows_its_own_images_and_decisions(self):
        reviewers = {}
        for made in (*self.current.values(), *self.archived):
            folder = self.folder_with(made)
            assert scores_of(folder, made.part, made.name) == made.rows
            reviewer = reviewers[folder] = reviewers.get(folder) or Reviewer(folder)
            said, shown = self.standing(made.source, made.files, made.date), reviewer.decided(made.part, made.name)
            assert {i: shown.get(i) for i in made.rows} == {i: said.get(i) for i in made.rows}
            for id_ in made.rows.keys() & IDS[:4]:
                picture, own = reviewer.picture(made.part, made.name, id_), thumbnail(made.files[id_], 320, None)
                if self.files[made.source].get(id_) == made.files[id_]:
                    assert picture == own
                elif made.date or picture:  # a dated set has saved thumbnails
                    assert picture == thumbnail(thumbnail(made.files[id_], 256, None), 320, None)

    @invariant()
    def no_image_was_touched(self):
        assert {source: contents(self.parent / source) for source in "AB"} == self.files


def rows_of(folder, part, name):
    result = gric_ray.Result(folder)
    return result.findings(name) if part == "audit" else result.scores(name)


def scores_of(folder, part, name):
    return data.by_id(rows_of(folder, part, name), "stray_score" if part == "audit" else "ood_score")


def test_the_rules_hold_after_any_sequence_of_commands(in_process, settings, warned):
    limits = hypothesis.settings(
        max_examples=int(os.environ.get("GRIC_RAY_SEQUENCES", 4)),
        stateful_step_count=16,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],  # shrinking would take hours; a failure prints its sequence
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    machine = hypothesis.seed(int(os.environ.get("GRIC_RAY_SEED", 0)))(lambda: Commands(settings, warned))
    run_state_machine_as_test(machine, settings=limits)
