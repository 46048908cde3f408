"""Extends decisions on copies to their groups, so that an export has one copy of each image rather than two or none."""

from collections.abc import Mapping

from gric_ray.results.decisions import KEEP, REMOVE
from gric_ray.results.layout import AUDIT
from gric_ray.reviewing.filters import Filter
from gric_ray.reviewing.queries import NONE_DECIDED, Row
from gric_ray.reviewing.saving import Decision, Image, by_set
from gric_ray.reviewing.session import ReviewSession
from gric_ray.wording import counted

_MEMBERS = """
    SELECT set_name AS set, id, label, duplicate_group, is_clean, is_label_conflict FROM chosen
    WHERE duplicate_group IN (SELECT duplicate_group FROM chosen WHERE set_name = ? AND id IN (SELECT unnest(?)))
    ORDER BY is_duplicate, is_stray OR is_wrong_label OR len(quality) > 0, set_name != best_set, set_name, id
"""


def leaving_one_copy(session: ReviewSession, asked: Mapping[Image, Decision]) -> tuple[dict[Image, Decision], str]:
    """Return the decisions to store, and a message on how they differ from those asked for.

    Keeping a copy removes the others. Removing the last copy that would be exported keeps the next best instead,
    or spares that last copy if the whole group was selected. Removing all copies but those of one label settles a
    label conflict, and keeps the best of those.
    """
    groups: dict[str, dict[Image, Row]] = {}
    for result, part, name, own in by_set(session, (image for image in asked if image.part == AUDIT)):
        for row in result.described(part, result.queries.rows(Filter(part), NONE_DECIDED, _MEMBERS, [name, list(own)])):
            groups.setdefault(row["duplicate_group"], {})[Image.of(row)] = row
    decisions, spared, emptied = dict(asked), 0, 0
    for members in groups.values():
        chosen = {image: asked[image].decision for image in members if image in asked}
        others = [image for image in members if image not in chosen]
        exported = [image for image, row in members.items() if _is_exported(row)]
        if set(chosen.values()) - {REMOVE, None}:
            decisions |= dict.fromkeys(others, Decision(REMOVE))
        elif exported and all(chosen.get(image) == REMOVE for image in exported):
            if successor := next((image for image in others if members[image]["decision"] is None), None):
                decisions[successor] = Decision(KEEP)
            elif len(chosen) > 1:
                del decisions[exported[0]]
            else:
                emptied += 1
                continue
            spared += 1
        elif not exported and set(chosen.values()) == {REMOVE}:
            left = [image for image in others if members[image]["decision"] is None]
            if len({members[image]["label"] for image in left}) == 1 and members[left[0]]["is_label_conflict"]:
                decisions[left[0]], spared = Decision(KEEP), spared + 1
    messages = [f"One copy stays in {counted(spared, 'group')}."] * bool(spared)
    return decisions, " ".join(messages + [f"No copy is left in {counted(emptied, 'group')}."] * bool(emptied))


def _is_exported(row: Row) -> bool:
    return bool(row["is_clean"] if row["decision"] is None else row["decision"] != REMOVE)
