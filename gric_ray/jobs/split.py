"""`gric-ray split`: divides the kept images into stratified splits or folds, and never parts a scene or a group."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.io.row_writer import write_list
from gric_ray.io.sorting import external_sort
from gric_ray.jobs.catch_up import catch_up
from gric_ray.jobs.export import copy_dataset, require_format
from gric_ray.results.export.selection import SPLIT, Selection
from gric_ray.results.folder import ResultFolder
from gric_ray.results.lists import IMAGE_COLUMNS, unchanged_rows
from gric_ray.results.overwrite_guard import require_harmless
from gric_ray.results.records import AuditRecord
from gric_ray.results.scenes import kept_images, notes_on_scenes
from gric_ray.results.splitting.notes import note_on_moves, notes_on_classes
from gric_ray.results.splitting.plan import ClassCounts, Plan
from gric_ray.results.splitting.recipe import Recipe
from gric_ray.results.splitting.selection import MOVED_FROM, SplitSelection, piece_key
from gric_ray.results.writer import FolderWriter

log = logging.getLogger(__name__)

Path = str | os.PathLike[str]


def split(
    folder: Path,
    *,
    ratios: Mapping[str, float] | None = None,
    folds: int | None = None,
    group_by: str | None = None,
    seed: int = 0,
    sets: Sequence[str] | None = None,
    to: Path | None = None,
    copy_to: Path | None = None,
    format: str | None = None,
) -> pa.Table:
    """Return the set, id, path, label and split of each kept image, in memory and in order of set and id.

    Each class is divided in the `ratios`, which are 80% train, 10% val and 10% test by default, or into `folds`. Given
    both, the folds divide the largest split. Images of one scene stay together, as do those that share a value of the
    column `group_by`. The folder remembers the splits, so a later call with the same options only adds the new images.
    `to` also writes the list, as .parquet or .csv. `copy_to` copies each split into a subfolder, as `export` copies.
    """
    with splitting(folder, Recipe.of(ratios, folds, group_by, seed), sets, to, copy_to, format) as made:
        table = pa.concat_tables(made.rows())
        if to is not None:
            write_list([table], to)
    return table


@dataclass(frozen=True)
class Split:
    """A split that has been worked out, and copied if that was asked for."""

    selection: SplitSelection
    classes: Sequence[ClassCounts]
    has_moves: bool
    copied: int | None

    def rows(self) -> Iterator[pa.Table]:
        """Yield an empty table with the list's columns, and then its rows. It has `moved_from` only if images moved."""
        names = [*IMAGE_COLUMNS.names, SPLIT, *[MOVED_FROM] * self.has_moves]
        selection = self.selection
        kept = (t.select(names) for result in selection.sets for t in unchanged_rows(result, selection.rows(result)))
        ordered = external_sort(kept, [("set", "ascending"), ("id", "ascending")])
        return itertools.chain([selection.schema.empty_table().select(names)], ordered)


@contextlib.contextmanager
def splitting(
    folder: Path, recipe: Recipe, sets: Sequence[str] | None, to: Path | None, copy_to: Path | None, format: str | None
) -> Iterator[Split]:
    """Work out a split and copy it, for the block to write its list to `to`.

    The folder remembers the split only once the block has ended well. Until then the same command gives the same
    split, so one that is killed resumes.
    """
    require_format(format, copy_to)
    if to is not None and not files.normalise_path(to).lower().endswith((".csv", ".parquet")):
        raise InputError(
            f"--to {os.fspath(to)} would list only paths, without their splits; choose a .csv or .parquet file"
        )
    catch_up(folder)
    with FolderWriter.open(ResultFolder.finished(folder).owner.root) as writer:
        selection = kept_images(folder, sets)
        if to is not None:
            require_harmless(to, selection.folder)
        with Plan.made(selection, recipe) as plan:
            if not plan.classes:
                raise InputError(f"there is nothing to split: {selection.folder.root} keeps no image of these sets")
            moves = list(note_on_moves(plan))
            notes = [*_notes_on_groups(plan, selection, recipe.group_by), *notes_on_scenes(selection.sets), *moves]
            for note in (*notes, *notes_on_classes(plan.classes, recipe.shares)):
                log.warning(note)
            pieces = ((piece_key(piece["set_name"][0].as_py(), piece["id"]), piece) for piece in plan.pieces())
            with writer.working_files(pieces):
                with_splits = SplitSelection.adding_to(selection)
                copied = None if copy_to is None else copy_dataset(with_splits, copy_to, format)
                yield Split(with_splits, plan.classes, bool(moves), copied)
            writer.add_assignments(recipe.key, plan.new_assignments())


def _notes_on_groups(plan: Plan, selection: Selection, group_by: str | None) -> Iterator[str]:
    """Refuse a column that no image has, and warn of images that are in no group although the user may expect it."""
    if group_by is None:
        audits = (result.record for result in selection.sets if isinstance(result.record, AuditRecord))
        if audited_by := next(filter(None, (record.basis.get("group_by") for record in audits)), None):
            yield f"The audit had --group-by {audited_by}. Give that here too, to keep those groups whole."
        return
    counts = plan.without_value()
    if all(lacking == total for lacking, total in counts.values()):
        raise InputError(f"no kept image has a value for {group_by!r}; --group-by takes a column of a table, or folder")
    for name, (lacking, total) in counts.items():
        if lacking:
            yield f"The set {name} has no {group_by} for {lacking:,} of {total:,} kept images; each is alone."
