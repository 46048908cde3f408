"""Carries out `gric-ray split`, `select` and `search`, and prints their results."""

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tabulate import tabulate

import gric_ray
from gric_ray.errors import InputError
from gric_ray.io.row_writer import write_lines, write_list
from gric_ray.wording import counted

if TYPE_CHECKING:
    from gric_ray.results.splitting.plan import ClassCounts


def run_split(arguments: Namespace) -> None:
    """Split without holding the list in memory, which `gric_ray.split` would."""
    from gric_ray.jobs.split import splitting
    from gric_ray.results.splitting.recipe import Recipe

    recipe, to, copy_to = (
        Recipe.of(arguments.ratios, arguments.folds, arguments.group_by, arguments.seed),
        arguments.to,
        arguments.copy_to,
    )
    if to is None and copy_to is None:
        raise InputError("say where the split goes, with --to FILE or --copy-to DIR2")
    with splitting(arguments.folder, recipe, arguments.sets, to, copy_to, arguments.format) as made:
        listed = None if to is None else write_list(made.rows(), to)
    print(_class_table(made.classes))
    if made.copied is not None:
        print(f"{counted(made.copied, 'image')} copied to {copy_to}")
    if listed is not None:
        print(f"{counted(listed, 'image')} listed in {to}")


def run_select(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("count", "sets", "seed", "to")}
    chosen = gric_ray.select(arguments.folder, **options)
    if arguments.to is None:
        write_lines(sys.stdout.buffer, chosen)
        sys.stdout.flush()
    else:
        print(f"{counted(len(chosen), 'image')} listed in {arguments.to}")


def run_search(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in ("text", "like", "count", "sets", "to")}
    found = gric_ray.search(arguments.folder, **options)
    if arguments.to is None:
        rows = [[f"{row['similarity']:.3f}", row["set"], row["label"], row["path"]] for row in found.to_pylist()]
        print(tabulate(rows, ["similarity", "set", "label", "path"], disable_numparse=True))
    else:
        print(f"{counted(len(found), 'image')} listed in {arguments.to}")


def _class_table(classes: Sequence["ClassCounts"]) -> str:
    def cells(name: str, counts: dict[str, int]) -> list[str]:
        total = sum(counts.values())
        return [name, *(f"{count:,} {f'({count / total:.0%})':>6}" for count in counts.values()), f"{total:,}"]

    overall = Counter[str]()
    for one in classes:
        overall.update(one.counts)
    of_boxes = any(one.counts_boxes for one in classes)
    unlabelled = "(images with no box)" if of_boxes else "(no label)"
    rows = [cells(unlabelled if one.label is None else one.label, one.counts) for one in classes]
    rows += [cells("(all)", overall)] * (len(classes) > 1 and not of_boxes)
    alignment = ["left"] + ["right"] * (len(overall) + 1)
    return tabulate(
        rows, ["class", *overall, "boxes" if of_boxes else "images"], disable_numparse=True, colalign=alignment
    )
