"""Works out what the decisions on an image do to the boxes that its annotations have now."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from gric_ray.auditing.boxes.findings import ADD, CHANGE, PROPOSED, REMOVE, box_keys
from gric_ray.auditing.boxes.geometry import overlaps_any
from gric_ray.data.boxes import LabelledBox
from gric_ray.results.boxes.decisions import BoxDecision


@dataclass(frozen=True)
class BoxEdits:
    """`changed` maps a box's index to its edit. None removes the box, and a field that is None stays as it is."""

    changed: Mapping[int, LabelledBox | None] = field(default_factory=dict)
    added: Sequence[LabelledBox] = ()
    unused: int = 0  # the decisions on boxes that the annotations no longer have

    @classmethod
    def of(cls, boxes: Sequence[LabelledBox], decisions: Mapping[str, BoxDecision]) -> Self:
        keys = {key: at for at, key in enumerate(box_keys(boxes) if decisions else ())}
        changed, added, unused = dict[int, LabelledBox | None](), [], 0
        for key, one in decisions.items():
            if one.decision == ADD:
                # The user may have drawn it in another tool since.
                newer = [boxes[at].visible for other, at in keys.items() if other not in one.among]
                is_there = overlaps_any(one.corners, newer)
                added += [LabelledBox(one.label, one.corners)] * (not is_there)
                unused += is_there
            elif key in keys and one.decision in (REMOVE, CHANGE):
                changed[keys[key]] = LabelledBox(one.label, one.corners) if one.decision == CHANGE else None
            else:
                unused += one.decision in (REMOVE, CHANGE) and not key.startswith(PROPOSED)
        return cls(changed, added, unused)

    def __bool__(self) -> bool:
        return bool(self.changed or self.added)

    @property
    def labels(self) -> set[str]:
        return {box.label for box in (*self.changed.values(), *self.added) if box and box.label is not None}

    def applied_to(self, boxes: Sequence[LabelledBox]) -> list[LabelledBox]:
        result = []
        for at, box in enumerate(boxes):
            if new := self.changed.get(at, box._replace(corners=None)):
                box = box._replace(corners=new.corners, rescaled=None) if new.corners else box
                result.append(box._replace(label=box.label if new.label is None else new.label))
        return [*result, *self.added]
