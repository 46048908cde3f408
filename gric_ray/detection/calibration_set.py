"""Scores a separate calibration set, leaving out the images that are not independent of the fit."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from gric_ray.data.rows import UNLABELLED, Array, Batch, Grouping, Rows, hash_vectors
from gric_ray.detection.fitting.folds import unit_numbers
from gric_ray.detection.fitting.held_out import HeldOut
from gric_ray.detection.verdicts.reference import Reference
from gric_ray.errors import InputError
from gric_ray.wording import counted


@dataclass(frozen=True)
class CalibrationSet:
    """The images of `--calibration` that are used, ordered by hash, with each method's scores and notes on the rest."""

    images: HeldOut
    scores: dict[str, Array]
    first_embeddings: Array  # as many as a `Reference` keeps
    notes: list[str]

    @classmethod
    def score(
        cls,
        rows: Rows,
        method_scores: Callable[[Array], dict[str, Array]],
        pool: Batch,
        grouping: Grouping | None,
        fitted_groups: frozenset[str],
    ) -> Self:
        """Score the `rows`, except exact copies of one another or of the fit's `pool`, and those of `fitted_groups`."""

        def of_batch(batch: Batch) -> list[tuple[Array, Array, Array, dict[str, Array]]]:
            return [(hash_vectors(batch.features), batch.ids, batch.labels, method_scores(batch.features))]

        *columns, scored = zip(*rows.reduce(of_batch, operator.add), strict=True)
        hashes, ids, labels = map(np.concatenate, columns)
        if not len(ids):
            raise InputError("no usable image is left to calibrate on")
        distinct, used = np.unique(hashes, return_index=True)
        is_new = ~np.isin(distinct, hash_vectors(pool.features))
        used = used[is_new] if is_new.any() else used
        notes = [_note_on_copies(len(ids) - len(used))] * (len(used) < len(ids))
        if not is_new.any():
            notes.append("Every calibration image is also a trusted one, so expect more false alarms than asked for.")
        groups = np.full(len(used), UNLABELLED, dtype=object)
        if grouping:
            groups = grouping(Batch(ids[used], labels[used], np.zeros((len(used), 0))))
            was_fitted = np.array([group in fitted_groups for group in groups])
            notes += [_note_on_groups(groups, was_fitted)] if was_fitted.any() else []
            used, groups = used[~was_fitted], groups[~was_fitted]
        first = hashes[used[: Reference.MOST_ROWS]]
        vectors = Batch.concatenate(
            rows.reduce(lambda batch: [batch[np.isin(hash_vectors(batch.features), first)]], operator.add)
        ).features
        return cls(
            HeldOut(ids[used], labels[used], np.full(len(used), -1), unit_numbers(groups)),
            {name: np.concatenate([scores[name] for scores in scored])[used] for name in scored[0]},
            vectors[np.unique(hash_vectors(vectors), return_index=True)[1]],
            notes,
        )


def _note_on_copies(count: int) -> str:
    if count == 1:
        return "1 calibration image is a copy of another or of a trusted one, and is left out."
    return f"{count:,} calibration images are copies of others or of trusted ones, and are left out."


def _note_on_groups(groups: Array, was_fitted: Array) -> str:
    """Say which groups are left out because the fit saw them, or raise an error if that leaves no image."""
    shared = sorted(set(groups[was_fitted]))
    if was_fitted.all():
        raise InputError(
            f"every calibration image is in a group that the trusted set has too, such as {shared[0]!r}; "
            "give --calibration other groups, or leave out --group-by"
        )
    return (
        f"Leaving out {counted(int(was_fitted.sum()), 'calibration image')} in {counted(len(shared), 'group')} that "
        f"the trusted set has too, such as {shared[0]!r}."
    )
