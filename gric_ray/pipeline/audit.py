"""The auditing stage: copies first, so that they count once; then a jury from a sample; then each image's findings."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.auditing.findings import count_findings, opinions_of, own_findings, with_copies
from gric_ray.auditing.groups import MEMBER, members_of, settle_groups
from gric_ray.auditing.jury import Jury
from gric_ray.auditing.quality import Norms
from gric_ray.decoding.looks import LOOKS_COLUMN, looks_of
from gric_ray.embeddings.stored import among
from gric_ray.files import tables
from gric_ray.fitting.knowledge import Knowledge
from gric_ray.fitting.lessons import Lessons
from gric_ray.fitting.rows import UNLABELLED, Array, Batch, draw
from gric_ray.fitting.split import POOL_ROWS, SAMPLE_ROWS, Grouping
from gric_ray.pipeline.copy_search import CopySearch
from gric_ray.pipeline.shares import Share
from gric_ray.pipeline.tasks import spread_for
from gric_ray.settings import Settings
from gric_ray.storage.audits import findings_url
from gric_ray.storage.failures import cause, write_failures
from gric_ray.storage.output import Output

_A_CLASS, _LOOKS_A_SET, _FEWEST_FOR_NORMS = 25, 2000, 30


@dataclass(frozen=True)
class Audited:
    """One set's `counts` are by kind of finding, with `audited` and `clean`."""

    counts: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)
    has_pixels: bool = False


@dataclass(frozen=True)
class Audit:
    """`find_copies` and then `judge`. They may run in different processes, and hold a few numbers for each copy."""

    shares: Sequence[Share]
    output: Output

    @property
    def rows(self) -> int:
        return sum(share.embeddings.rows for share in self.shares)

    def find_copies(self) -> None:
        tables.remove_parts(self.output.work)
        members = members_of(CopySearch(self.output.work, spread_for(self.rows)).links(self.shares))
        tables.remove_parts(self.output.work)
        tables.write_table(self._work("members"), pa.table({name: members[name] for name in MEMBER.names or ()}))

    def judge(
        self,
        labels: Counter[str],
        knowledge: Knowledge,
        settings: Settings,
        groupings: Mapping[str, Grouping | None],
        lessons: Lessons | None,
    ) -> tuple[dict[str, Audited], bool]:
        """Also returns whether there were images enough to look for strays and wrong labels."""
        spread, light = spread_for(self.rows), replace(self, shares=())
        members = tables.read_table(self._work("members"))
        keys = members["key"].to_numpy()
        work = [(share, _own(members, share.span(keys))) for share in self.shares]
        sample, grouping, norms = self._sample(work, labels, settings.seed, groupings)
        jury = Jury.fit(sample, knowledge, settings, grouping, lessons)
        del sample

        examined = list(spread(partial(light._examine, jury, norms), work))
        copies = settle_groups(pa.concat_tables(ranked for ranked, _ in examined))
        results = {name: Audited(has_pixels=bool(some.limits.any())) for name, some in norms.items()}
        finished = spread(light._finish, ((share, _own(copies, share.span(keys))) for share in self.shares))
        for share, (_, failures), counts in zip(self.shares, examined, finished, strict=True):
            results[share.set_name].counts.update(counts)
            results[share.set_name].failures.update(failures)
        tables.remove_parts(self.output.work)
        return results, jury is not None

    def _work(self, *name: object) -> str:
        return tables.part_url(self.output.work, name)

    def _sample(
        self,
        work: Sequence[tuple[Share, pa.Table]],
        labels: Counter[str],
        seed: int,
        groupings: Mapping[str, Grouping | None],
    ) -> tuple[Batch, Grouping | None, dict[str, Norms]]:
        """A fair sample of distinct, readable pictures, with more of each rare class. Its ids are keys."""
        later_copies = sum(int(pc.sum(pc.not_equal(own["key"], own["group"]), min_count=0).as_py()) for _, own in work)
        fair, each = (
            SAMPLE_ROWS / max(self.rows - later_copies, 1),
            min(_A_CLASS, (POOL_ROWS // 2) / max(len(labels), 1)),
        )
        chances = {label: max(fair, each / count) for label, count in labels.items()}
        sizes = sum((Counter({share.set_name: share.embeddings.rows}) for share, _ in work), Counter[str]())
        drawn = list(spread_for(self.rows)(partial(_draw, chances, sizes, seed), work))
        looks, groups = dict[str, Array](), dict[int, str]()
        for name in groupings:
            own = [some for (share, _), some in zip(work, drawn, strict=True) if share.set_name == name]
            looks[name] = np.concatenate([some for *_, some in own])
            if grouping := groupings[name]:
                named = grouping(Batch.concatenate([rows for rows, *_ in own]))
                groups |= zip(np.concatenate([keys for _, keys, _ in own]).tolist(), named, strict=True)
        everything = np.concatenate(list(looks.values()))
        norms = {
            name: Norms.of(everything if 0 < len(some) < _FEWEST_FOR_NORMS else some) for name, some in looks.items()
        }
        readable = [
            Batch(keys, rows.labels, rows.features)[~norms[share.set_name].are_unreadable(_looks(rows))]
            for (share, _), (rows, keys, _) in zip(work, drawn, strict=True)
        ]
        return Batch.concatenate(readable), partial(_named_groups, groups) if groups else None, norms

    def _examine(
        self, jury: Jury | None, norms: Mapping[str, Norms], work: tuple[Share, pa.Table]
    ) -> tuple[pa.Table, Counter[str]]:
        """Stores what is found of each image alone. Returns what ranks those that have copies."""
        share, members = work
        rows, failures = share.read()
        write_failures(self.output.folder("errors", share.set_name), failures, share.number)
        keys, places = share.keys(len(rows)), _places(members)
        keys[places] = members["group"].to_numpy()
        opinions = opinions_of(jury, Batch(keys, rows.labels, rows.features))
        own = own_findings(rows, opinions, _looks(rows), norms[share.set_name])
        tables.write_table(self._work("own", share.number), own)
        theirs = share.columns.of(rows, share.embeddings)
        tables.write_table(self._work("theirs", share.number), pa.table({"id": own["id"]} | theirs))
        copies = own.take(places)
        ranked = {name: members[name] for name in members.column_names}
        ranked |= {name: copies[name] for name in ("id", "label", "faults", "bytes")}
        ranked |= {
            "set": pa.repeat(share.set_name, len(copies)),
            "pixels": pc.multiply(copies["width"], copies["height"]),
        }
        return pa.table(ranked), Counter(cause(reason) for _, reason in failures)

    def _finish(self, work: tuple[Share, pa.Table]) -> Counter[str]:
        share, copies = work
        own = tables.read_table(self._work("own", share.number))
        aligned = copies.take(pc.index_in(pa.array(share.keys(len(own))), copies["key"]))
        findings = with_copies(own, aligned, share.set_name)
        theirs = tables.read_table(self._work("theirs", share.number))
        for name in theirs.column_names[1:]:
            findings = findings.append_column(name, theirs[name])
        tables.write_table(findings_url(self.output, share.set_name, share.embeddings), findings)
        return count_findings(findings)


def _own(table: pa.Table, span: slice) -> pa.Table:
    """A copy, since a slice would take the whole table along to its task."""
    return table.take(np.arange(span.start, span.stop))


def _looks(rows: Batch) -> Array:
    assert rows.columns is not None
    return looks_of(rows.columns[LOOKS_COLUMN])


def _places(members: pa.Table) -> Array:
    return np.asarray(members["key"].to_numpy() & 0xFFFFFFFF)


def _named_groups(groups: Mapping[int, str], rows: Batch) -> Array:
    return np.array([groups.get(key, UNLABELLED) for key in rows.ids.tolist()], dtype=object)


def _draw(
    chances: Mapping[str, float], sizes: Mapping[str, int], seed: int, work: tuple[Share, pa.Table]
) -> tuple[Batch, Array, Array]:
    """Rows for the jury with their keys, and the looks of some more."""
    share, members = work
    rows = share.read()[0]
    assert rows.columns is not None
    lots = draw(f"{seed} {id_}" for id_ in rows.ids) / 2.0**64
    looks = looks_of(rows.columns[LOOKS_COLUMN].filter(lots < _LOOKS_A_SET / sizes[share.set_name]))
    lots[_places(members)[members["key"].to_numpy() != members["group"].to_numpy()]] = np.inf
    lots[among(rows.ids, share.removed)] = np.inf
    drawn = np.flatnonzero(lots < np.array([chances.get(label, 1) for label in rows.labels]))
    return (
        replace(rows, columns=rows.columns.select([LOOKS_COLUMN]))[drawn],
        share.keys(len(rows))[drawn],
        looks[looks["width"] > 0],
    )
