"""Reads --decisions, which names either a reviewed result folder or a table."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from gric_ray.data.sources.walk import file_info
from gric_ray.errors import InputError
from gric_ray.io import files
from gric_ray.results.decision_tables import Candidates, DecisionTable, archived_candidates
from gric_ray.results.decisions import DecisionLog, read_log
from gric_ray.results.folder import ResultFolder


@dataclass(frozen=True)
class DecisionInput:
    """Either the `folder` that was reviewed, with its `log`; or a user's `table`, whose images are yet to be found."""

    folder: ResultFolder | None = None
    log: DecisionLog | None = None
    table: DecisionTable | None = None

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "DecisionInput":
        """Read them, and refuse them if there are none. DIR/decisions means the same as DIR."""
        url = files.normalise_path(path)
        if (file_info(url) or {}).get("type") == "directory":
            folder = ResultFolder.if_present(url) or ResultFolder.if_present(url.removesuffix("/decisions"))
            if folder:
                if not len(log := read_log(folder)):
                    raise InputError(f"{url} holds no decisions; make some with gric-ray review")
                return cls(folder, log)
        return cls(table=DecisionTable.read(url))

    def resolve(
        self, folder: ResultFolder, first: Sequence[Candidates], earlier: DecisionLog, more: Sequence[Candidates] = ()
    ) -> tuple[DecisionLog, str | None]:
        """Return the decisions, and a note on any rows that match no image.

        A table's rows come after those that were made `earlier`. Their images are looked for among `first`, then among
        `more` and the other sets of `folder`, and last in its history.
        """
        if self.table is None:
            return self.log or DecisionLog.joined(), None
        searched = {id(candidates.images) for candidates in first}
        others = [
            [Candidates.of(r) for r in some.values() if id(r.images) not in searched]
            for some in folder.results.values()
        ]
        return self.table.match([first, more, *others, *archived_candidates(folder)], earlier.next_time)
