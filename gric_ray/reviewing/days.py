"""Describes a monitored folder's days for the page's trend."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import date, timedelta

from gric_ray.results.folder import ResultFolder
from gric_ray.results.records import DayRecord
from gric_ray.reviewing.queries import Row


def describe_days(folder: ResultFolder, history: Sequence[ResultFolder]) -> Row:
    """Return each checked set's verdict by date, and the totals of the last seven days and of the seven before."""
    days = folder.manifest.daily_verdicts
    stored = {(name, record.date) for one in (folder, *history) for name, record in one.manifest.scored.items()}
    dates = [date.fromisoformat(day.date) for day in days if day.date]
    return {
        "days": [asdict(day) | {"verdict": day.in_words, "has_images": (day.set, day.date) in stored} for day in days],
        "weeks": [_week(days, max(dates) - timedelta(weeks=ago)) for ago in (0, 1) if dates],
    }


def _week(days: Sequence[DayRecord], last: date) -> Row:
    start, end = (last - timedelta(days=6)).isoformat(), last.isoformat()
    own = [day for day in days if day.date and start <= day.date <= end]
    return {
        "start": start,
        "end": end,
        "days": len({day.date for day in own}),
        "abnormal": len({day.date for day in own if day.abnormal}),
        "scored": sum(day.scored for day in own),
        "flagged": sum(day.flagged for day in own),
        "strays": sum(day.strays_estimate or 0 for day in own if day.abnormal),
    }
