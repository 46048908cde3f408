"""What people decided about images, and which images of a set each decision is about.

A decision belongs to a file, not to a set: it holds wherever that file appears unchanged, under any set's name.
Files of decisions are only ever added, and an image's latest decision stands.
"""

import contextlib
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gric_ray.errors import GricRayError, InputError
from gric_ray.io import files, tables
from gric_ray.results.folder import ResultFolder
from gric_ray.results.images import ImageSet
from gric_ray.results.linked_sets import folder_of
from gric_ray.wording import counted

KEEP, REMOVE, RELABEL = CHOICES = ("keep", "remove", "relabel")

# A null decision withdraws the one before. Rows of gric-ray 0.1 end at `date`, and so identify no file.
DECISIONS = pa.schema(
    dict.fromkeys(["set", "id", "decision", "label"], pa.string())
    | {"time": pa.timestamp("us", "UTC"), "source": pa.string(), "date": pa.string()}
    | {"source_key": pa.string(), "version": pa.string(), "fingerprints": pa.list_(pa.string())}
)
_LOG = DECISIONS.append(pa.field("root", pa.string()))  # where each row's source is now
_MATCHED = pa.schema([DECISIONS.field(name) for name in ("id", "decision", "label", "time")] + [("key", pa.string())])

Edits = dict[str, str | None]  # by id, as `EmbeddingFiles` takes them: "" to keep, a new label, or None to leave out


@dataclass(frozen=True)
class Decided:
    """The decisions on one set's images, as rows of id, decision, label and time, including overruled ones."""

    rows: pa.Table

    @property
    def latest(self) -> pa.Table:
        """Each image's last row, oldest first. Its decision is null if it was withdrawn."""
        rows = self.rows.sort_by("time")
        numbered = rows.append_column("row", pa.array(np.arange(len(rows))))
        return rows.take(np.sort(numbered.group_by("id").aggregate([("row", "max")])["row_max"].to_numpy()))

    @property
    def standing(self) -> pa.Table:
        """Each image's latest decision, oldest first."""
        latest = self.latest
        return latest.filter(pc.is_valid(latest["decision"]))

    @property
    def edits(self) -> Edits:
        rows = self.standing.select(["id", "decision", "label"]).to_pylist()
        return {row["id"]: {KEEP: "", REMOVE: None, RELABEL: row["label"]}[row["decision"]] for row in rows}

    @property
    def until(self) -> str:
        """The time of the last decision, or "" if there is none."""
        return pc.max(self.rows["time"]).as_py().isoformat(timespec="microseconds") if len(self.rows) else ""

    def only(self, ids: Collection[str]) -> "Decided":
        return Decided(self.rows.filter(pc.is_in(self.rows["id"], pa.array(ids, pa.string()))))

    def as_of(self, until: str | None) -> "Decided":
        """Return the decisions as they were when `until` had this value. None leaves them as they are."""
        if not until:
            return self if until is None else Decided(self.rows[:0])
        return Decided(self.rows.filter(pc.less_equal(self.rows["time"], datetime.fromisoformat(until))))

    def __add__(self, other: "Decided") -> "Decided":
        return Decided(pa.concat_tables([self.rows, other.rows]).combine_chunks())


@dataclass(frozen=True)
class DecisionLog:
    """Decisions on any images, from one or more result folders or from a user's table."""

    rows: pa.Table

    @classmethod
    def joined(cls, logs: Iterable["DecisionLog"] = ()) -> "DecisionLog":
        return cls(pa.concat_tables([_LOG.empty_table(), *(log.rows for log in logs)]).combine_chunks())

    @classmethod
    def of(
        cls, images: ImageSet, decisions: Sequence[Mapping[str, Any]], known: Mapping[str, list[str]] | None = None
    ) -> "DecisionLog":
        """Tie rows of id, decision, label and time to the files that `images` has under those ids.

        `known` has fingerprints, by id, that need not be looked up.
        """
        known = dict(known or {})
        known |= images.fingerprints([row["id"] for row in decisions if row["id"] not in known])
        shared = {"set": images.name, "date": images.date, "source": images.source.source, "root": images.source.root}
        shared |= {"source_key": images.set_version.source_key, "version": images.version}
        rows = [{**row, **shared, "fingerprints": known.get(row["id"])} for row in decisions]
        return cls(pa.Table.from_pylist(rows, _LOG))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def next_time(self) -> datetime:
        """A time for a new decision. It is after every earlier one, even if the clock was set back."""
        latest = pc.max(self.rows["time"]).as_py() or datetime.min.replace(tzinfo=UTC)
        return max(datetime.now(UTC), latest + timedelta(microseconds=1))

    @property
    def keys(self) -> pa.ChunkedArray:
        """For each row, a text that all decisions on that image of that source and date share."""
        return pc.binary_join_element_wise(
            self.rows["source_key"], self.rows["date"].fill_null(""), self.rows["id"], "/"
        )

    @property
    def standing_keys(self) -> set[str]:
        """The keys of the decisions that have not been withdrawn."""
        return {key for key, *_ in self._standing}

    def keys_also_in(self, other: "DecisionLog") -> set[str]:
        """Return the keys whose latest decision is the same in both logs, and on the same version of the source."""
        return {key for key, *_ in self._standing & other._standing}

    def with_keys(self, keys: Collection[str]) -> "DecisionLog":
        return DecisionLog(self.rows.filter(pc.is_in(self.keys, pa.array(keys, pa.string()))))

    @property
    def _standing(self) -> set[tuple[str, ...]]:
        latest = Decided(self.rows.drop_columns("id").append_column("id", self.keys)).standing
        return {tuple(row.values()) for row in latest.select(["id", "version", "decision", "label"]).to_pylist()}

    def about(self, images: ImageSet) -> Decided:
        """Return the decisions on this set's images. Two dates never share a decision; an undated set shares all."""
        rows = self.rows.append_column("key", self.keys)
        if images.date:
            rows = rows.filter(pc.equal(rows["date"], images.date).fill_null(True))
        is_same_version = pc.equal(rows["version"], images.version)
        others = pa.Table.from_pylist(list(_on_same_files(rows.filter(pc.invert(is_same_version)), images)), _MATCHED)
        return Decided(pa.concat_tables([others, rows.filter(is_same_version).select(_MATCHED.names)]))

    def note_on_unused(self, images: ImageSet, decided: Decided) -> str | None:
        """Warn of decisions on this set that do not apply, because other files have taken those images' names."""
        rows = self.rows.filter(pc.equal(self.rows["set"], images.name))
        rows = rows.filter(pc.equal(rows["date"].fill_null(""), images.date or ""))
        ids = Decided(rows).standing["id"]
        ids = ids.filter(pc.invert(pc.is_in(ids, decided.rows["id"].combine_chunks())))
        if not (count := len(images.fingerprints(ids.to_pylist()))):
            return None
        return (
            f"Not using {counted(count, 'decision')} on the set {images.name}: other files have those names now. "
            "Review the new files."
        )


def _on_same_files(rows: pa.Table, images: ImageSet) -> Iterator[dict[str, Any]]:
    """Yield the rows, made on other versions or sources, whose files are in `images` too, under its own ids."""
    own, candidates = images.source.root, []
    for key, root in zip(*rows.group_by(["source_key", "root"]).aggregate([]).to_pydict().values(), strict=True):
        is_own = key == images.set_version.source_key
        some = rows.filter(pc.and_(pc.equal(rows["source_key"], key), pc.equal(rows["root"], root)))
        is_related = f"{root}/".startswith(f"{own}/") or own.startswith(f"{root}/")
        # Only a file list can have images outside its root.
        if (
            is_own
            or is_related
            or images.is_list
            or pc.any(pc.match_substring_regex(some["id"], r"^\.?\.?/|://")).as_py()
        ):
            for row in some.to_pylist():
                ids = [row["id"]] if is_own else images.ids_at(_path(root, row["id"]))
                candidates += [row | {"id": id_} for id_ in ids]
    known = images.fingerprints({row["id"] for row in candidates})
    for row in candidates:
        fingerprints = known.get(row["id"])
        if fingerprints == [] or set(fingerprints or ()).intersection(row["fingerprints"] or ()):
            yield row


def _path(root: str, id_: str) -> str:
    if "://" in id_:
        return id_
    return posixpath.normpath(posixpath.join(root, id_)) if files.is_local(root) else f"{root}/{id_}"


class DecisionReader:
    """Reads the decisions of a folder, and of the folders that its sets were taken from. It reads each file once."""

    def __init__(self, folder: ResultFolder) -> None:
        self._folders, self._read = {folder.root: folder, folder.owner.root: folder.owner}, set[str]()
        for result in folder.result_sets:
            record = result.record
            for root in {record.images.folder, record.from_audit is not None and folder_of(record.source)}:
                with contextlib.suppress(GricRayError, OSError):  # that folder is not at hand
                    if root and root not in self._folders and (linked := ResultFolder.if_present(root)):
                        self._folders[root] = linked

    def read_new(self) -> DecisionLog:
        """Return the decisions that were stored since the last call."""
        logs, read = [], set[str]()
        for folder in self._folders.values():
            urls = [url for url in tables.parts(folder.layout.decisions) if url not in self._read]
            if urls:
                rows = read_rows(urls)
                logs += [located(rows, folder), identify_old_rows(rows, folder)]
                read.update(urls)
        self._read |= read
        return DecisionLog.joined(logs)


def read_log(folder: ResultFolder) -> DecisionLog:
    return DecisionReader(folder).read_new()


def read_rows(urls: Sequence[str], schema: pa.Schema = DECISIONS) -> pa.Table:
    """Read files of decisions. A damaged one is an error, since going on would bring back images that were removed."""

    def read(url: str) -> pa.Table:
        try:
            table = pa.concat_tables([schema.empty_table(), tables.read_table(url)], promote_options="permissive")
            return table.select(schema.names).cast(schema)
        except tables.DAMAGE_ERRORS as error:
            if getattr(error, "errno", None):
                raise
            raise InputError(f"{url} is damaged; restore it, or move it away to go on without its decisions") from error

    return pa.concat_tables([schema.empty_table(), *files.map_requests(urls[0] if urls else "", read, urls)])


def identify_old_rows(rows: pa.Table, folder: ResultFolder) -> DecisionLog:
    """Tie rows of gric-ray 0.1, which name only a set, source and date, to its files. Skips rows already migrated."""
    is_old = pc.is_null(rows["source_key"])
    if not pc.any(is_old).as_py():
        return DecisionLog.joined()
    done = {tuple(row.values()) for row in rows.filter(pc.invert(is_old)).select(["set", "id", "time"]).to_pylist()}
    waiting: dict[tuple[str, str, str | None], list[dict[str, Any]]] = {}
    for row in rows.filter(is_old).to_pylist():
        if (row["set"], row["id"], row["time"]) not in done:
            waiting.setdefault((row["set"], row["source"], row["date"]), []).append(row)
    logs = []
    for holder in (folder, *folder.history()) if waiting else ():
        for result in holder.result_sets:
            source = result.record.source
            for known_as in {source, holder.former_sources.get(source, source)}:
                if own := waiting.pop((result.name, known_as, result.record.date), None):
                    logs.append(DecisionLog.of(result.images, own))
    return DecisionLog.joined(logs)


def located(rows: pa.Table, folder: ResultFolder) -> DecisionLog:
    """Add to stored rows where each one's source is now."""
    rows, sources = rows.filter(pc.is_valid(rows["source_key"])), folder.owner.manifest.sources
    places = pc.index_in(rows["source_key"], pa.array(sources, pa.string()))
    roots = pa.array([source.root for source in sources.values()], pa.string()).take(places)
    return DecisionLog(rows.append_column("root", pc.coalesce(roots, rows["source"], "")))
