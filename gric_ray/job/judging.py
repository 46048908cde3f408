"""Gives each set its q-values, flags and verdict. A set that has them for this rule costs nothing."""

import functools
from dataclasses import asdict
from functools import partial

from gric_ray.detector import Detector
from gric_ray.evaluation.comparison import read_column
from gric_ray.evaluation.metrics import drift
from gric_ray.files import tables
from gric_ray.fitting.rows import Array
from gric_ray.pipeline.tasks import call_for, spread_for
from gric_ray.storage.output import UNJUDGED, Output, Record, scored
from gric_ray.storage.scores import flag_again, tally_scores
from gric_ray.verdicts.discoveries import Rule
from gric_ray.verdicts.sets import Verdict


def judge_sets(output: Output, detector: Detector, false_discovery_rate: float | None) -> None:
    """A set's record has the rule of its flags, or none while they change; so a job cut short is made good."""
    sets, stale = output.state().get("sets", {}), {}
    for name, record in scored(sets).items():
        rule = Rule(detector.false_alarm_rate, None if name in UNJUDGED else false_discovery_rate)
        is_judged = name in UNJUDGED or "verdict" in record
        if not is_judged or any(record.get(key) != value for key, value in asdict(rule).items()):
            stale[name], record["false_alarm_rate"] = rule, None
    if stale:
        output.remember(sets=sets)
        for name, rule in stale.items():
            count, calibration = sets[name]["scored"], detector.calibration[detector.verdict]
            judge = partial(_judge, output, name, count, rule, detector.verdict, calibration)
            sets[name] |= call_for(count, judge) | asdict(rule)
        output.remember(sets=sets)


def _judge(output: Output, name: str, count: int, rule: Rule, method: str, calibration: Array) -> Record:
    parts, spread = tables.parts(output.folder("scores", name)), spread_for(count)
    if name in UNJUDGED:
        return {"flagged": sum(spread(partial(flag_again, rule, None), parts))}
    tally, unadapted = functools.reduce(
        lambda a, b: (a[0].merge(b[0]), a[1].merge(b[1])), spread(partial(tally_scores, method, calibration), parts)
    )
    flagged = sum(spread(partial(flag_again, rule, tally), parts))
    return {
        "flagged": flagged,
        "verdict": asdict(Verdict.of(unadapted, len(calibration), flagged=flagged, cut=rule.cut(tally))),
        "drift": drift(calibration, read_column(output, name, f"score_{method}"), count),
    }
