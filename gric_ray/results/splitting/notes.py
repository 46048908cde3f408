"""Puts into words what a user must know of a split: images that moved, and classes that could not be spread."""

from collections.abc import Iterator, Mapping, Sequence

from gric_ray.data.vocabulary.classes import quote_labels
from gric_ray.results.splitting.plan import ClassCounts, Plan
from gric_ray.wording import counted

_TOLERANCE = 0.03  # of a class's images, beyond the one image that rounding may cost
_EXAMPLES, _CLASSES_NAMED = 3, 10


def note_on_moves(plan: Plan) -> Iterator[str]:
    count, examples = plan.moves(_EXAMPLES)
    if count:
        listed = "; ".join(f"{name}={id_} (from {before} to {now})" for name, id_, before, now in examples)
        yield (
            f"{counted(count, 'earlier image')} moved to another split, because groups that lay in different splits "
            f"are now joined: {listed}{'; and more' * (count > len(examples))}. A model that was trained on the "
            "earlier split may have seen images that it would now be tested on."
        )


def notes_on_classes(classes: Sequence[ClassCounts], shares: Mapping[str, float]) -> Iterator[str]:
    """Yield a note for each class that is missing from a split, or is divided far from the shares."""
    uneven = [(one, fault) for one in classes if (fault := _fault(one, shares))]
    for one, fault in uneven[:_CLASSES_NAMED]:
        what = "The class of unlabelled images" if one.label is None else f"The class {one.label!r}"
        yield f"{what} cannot be spread as asked: {fault}, because {_cause(one, shares)}."
    if rest := uneven[_CLASSES_NAMED:]:
        yield f"Nor can {len(rest):,} more: {quote_labels({one.label or '(no label)' for one, _ in rest})}."


def _fault(one: ClassCounts, shares: Mapping[str, float]) -> str | None:
    total = sum(one.counts.values())
    if empty := [name for name, count in one.counts.items() if not count]:
        return f"there is no image in {' or '.join(empty)}"
    worst = max(shares, key=lambda name: abs(one.counts[name] - total * shares[name]))
    if abs(one.counts[worst] - total * shares[worst]) > max(_TOLERANCE * total, 1):
        return f"{worst} has {one.counts[worst] / total:.0%} instead of {shares[worst]:.0%}"
    return None


def _cause(one: ClassCounts, shares: Mapping[str, float]) -> str:
    total = sum(one.counts.values())
    noun = "object" if one.counts_boxes else "image"
    causes = [f"{one.fixed:,} of its {counted(total, noun)} had a split already"] * bool(one.fixed)
    if one.counts_boxes:
        causes.append(f"its boxes lie in {counted(one.units, 'scene')}, with up to {one.largest_unit:,} in one")
    elif one.units == 1 and total > 1:
        causes.append("its images form one group")
    elif one.largest_unit > 1:
        causes.append(f"its images form {counted(one.units, 'group')}, of which the largest has {one.largest_unit:,}")
    elif total * min(shares.values()) < 1:
        causes.append(f"it has only {counted(total, 'image')}")
    return " and ".join(causes) or "its images are grouped with those of other classes"
