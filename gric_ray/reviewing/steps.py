"""Carries out each browser tab's steps, in order and once each, and keeps what the tab needs to undo them.

A step is one key press or click: decisions on some images, or an undo. A tab numbers its steps, and sends each until
it is confirmed. So a step may arrive twice, after a reload or a lost answer.
"""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from gric_ray.errors import InputError
from gric_ray.reviewing.copies import leaving_one_copy
from gric_ray.reviewing.queries import Row
from gric_ray.reviewing.saving import Decision, Image, described, latest_decisions, parse_decisions, store
from gric_ray.reviewing.session import ReviewSession, UnknownImageError
from gric_ray.wording import counted

_MAX_TABS = 50
_UNDOABLE_IMAGES = 100_000  # in one tab; older steps are forgotten


@dataclass(frozen=True)
class Step:
    """Without `decisions`, a step undoes the tab's last one."""

    number: int
    decisions: dict[Image, Decision] | None
    one_copy: bool = False  # see copies.py
    only_undecided: bool = False  # leave alone the images that have another decision by now

    @classmethod
    def of(cls, data: Any) -> Self:
        if not (isinstance(data, dict) and isinstance(data.get("number"), int)):
            raise InputError("A step needs a number, and either decisions or undo.")
        decisions = None if data.get("undo") else parse_decisions(data.get("decisions"))
        return cls(data["number"], decisions, bool(data.get("one_copy")), bool(data.get("only_undecided")))


@dataclass(frozen=True)
class _Undoable:
    time: datetime | None  # at which the step was stored
    before: dict[Image, tuple[Decision, datetime | None]]


@dataclass(frozen=True)
class _Outcome:
    images: tuple[Image, ...] = ()
    message: str = ""
    is_refused: bool = False


@dataclass
class _Tab:
    last_number: int = 0
    undoable: list[_Undoable] = field(default_factory=list)
    unconfirmed: dict[int, _Outcome] = field(default_factory=dict)


class Steps:
    def __init__(self, session: ReviewSession) -> None:
        self._session, self._lock = session, threading.Lock()
        self._tabs: OrderedDict[str, _Tab] = OrderedDict()
        # An undo stores an earlier decision again. This has the time of the original, by image and time of the undo.
        self._restored: dict[tuple[Image, datetime | None], datetime | None] = {}

    def can_undo(self, tab_name: str) -> bool:
        return bool(self._tabs.get(tab_name, _Tab()).undoable)

    def carry_out(self, tab_name: str, steps: list[Step]) -> list[Row]:
        """Return what each step did. If one cannot be stored just now, this raises, and the tab sends them again."""
        with self._lock:
            tab = self._tabs[tab_name] = self._tabs.pop(tab_name, _Tab())
            while len(self._tabs) > _MAX_TABS:
                self._tabs.popitem(last=False)
            tab.unconfirmed = {number: done for number, done in tab.unconfirmed.items() if number >= steps[0].number}
            for step in steps:
                if step.number > tab.last_number:
                    tab.unconfirmed[step.number], tab.last_number = self._outcome_of(step, tab), step.number
            outcomes = [tab.unconfirmed.get(step.number, _Outcome()) for step in steps]
        return [vars(outcome) | {"images": described(self._session, outcome.images)} for outcome in outcomes]

    def decide(self, decisions: dict[Image, Decision]) -> dict[Image, Decision]:
        """Store decisions that belong to no tab, and return those that they replace."""
        with self._lock:
            before = latest_decisions(self._session, decisions)
            store(self._session, decisions)
        return {image: before[image][0] for image in decisions}

    def _outcome_of(self, step: Step, tab: _Tab) -> _Outcome:
        try:
            return self._decide(step, step.decisions, tab) if step.decisions else self._undo(tab)
        except UnknownImageError as error:  # trying again would not help
            if step.decisions:
                tab.undoable.append(_Undoable(None, {}))  # an undo that is already on its way means this step
            else:
                tab.undoable.pop()
            return _Outcome(message=f"Not saved. {error}", is_refused=True)

    def _decide(self, step: Step, decisions: dict[Image, Decision], tab: _Tab) -> _Outcome:
        asked, message = self._allowed(step, decisions), ""
        skipped, decisions = len(decisions) - len(asked), asked
        if step.one_copy:
            decisions, message = leaving_one_copy(self._session, asked)
            decisions = self._allowed(step, decisions)
        if skipped:
            message = f"{message} The earlier decision stands on {counted(skipped, 'image')}.".strip()
        before = self._originals(list(decisions))
        tab.undoable.append(_Undoable(store(self._session, decisions), before))
        while len(tab.undoable) > 1 and sum(len(one.before) for one in tab.undoable) > _UNDOABLE_IMAGES:
            del tab.undoable[0]
        return _Outcome(tuple(decisions), message)

    def _allowed(self, step: Step, decisions: dict[Image, Decision]) -> dict[Image, Decision]:
        if not step.only_undecided:
            return decisions
        present = latest_decisions(self._session, decisions)
        return {image: new for image, new in decisions.items() if present[image][0] in (Decision(), new)}

    def _undo(self, tab: _Tab) -> _Outcome:
        """Restore the images of the last step, except those that someone has decided on since."""
        if not tab.undoable:
            return _Outcome(message="There is nothing to undo in this tab.")
        last = tab.undoable[-1]
        unchanged = [image for image, (_, time) in self._originals(list(last.before)).items() if time == last.time]
        time = store(self._session, {image: last.before[image][0] for image in unchanged})
        self._restored |= {(image, time): last.before[image][1] for image in unchanged}
        tab.undoable.pop()
        what = unchanged[0].id if len(unchanged) == 1 else counted(len(unchanged), "image")
        message = f"Undid the decision on {what}." if unchanged else "Nothing was undone."
        if skipped := len(last.before) - len(unchanged):
            message += f" A later decision from another tab stands on {counted(skipped, 'image')}."
        return _Outcome(tuple(last.before), message)

    def _originals(self, images: list[Image]) -> dict[Image, tuple[Decision, datetime | None]]:
        """Return each image's decision, with the time at which it was first made."""
        latest = latest_decisions(self._session, images).items()
        return {image: (decision, self._restored.get((image, time), time)) for image, (decision, time) in latest}
