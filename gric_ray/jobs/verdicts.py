"""Gives each set its q-values, flags, verdict and groups. A set that has them for this rule costs nothing."""

import functools
from dataclasses import asdict
from functools import partial

from gric_ray.data.embeddings.stored import partitions_of
from gric_ray.data.rows import Array
from gric_ray.detection.detector import Detector, Lexicon
from gric_ray.detection.evaluation.metrics import drift
from gric_ray.detection.verdicts.false_discovery import Rule
from gric_ray.detection.verdicts.sets import Verdict
from gric_ray.engine.cluster.tasks import parallel_map_for, run_here_or_on_worker
from gric_ray.errors import GricRayError
from gric_ray.io import tables
from gric_ray.jobs.stray_groups import group_strays
from gric_ray.results.finished import embeddings_of
from gric_ray.results.folder import TRUSTED, UNJUDGED, Output, Record, scored
from gric_ray.results.metrics import read_column
from gric_ray.results.scores import flag_again, scores_url, tally_scores
from gric_ray.results.stray_kinds import remember_kinds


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
            sets[name] |= run_here_or_on_worker(count, judge) | asdict(rule)
            if name not in TRUSTED:
                mean = detector.reference.mean if detector.reference else None
                sets[name]["groups"] = run_here_or_on_worker(
                    count, partial(_group, output, name, sets[name], detector.lexicon, mean)
                )
        output.remember(sets=sets)


_FEWEST_OF_A_KIND = 3


def _group(output: Output, name: str, record: Record, lexicon: Lexicon | None, mean: Array | None) -> list[Record]:
    try:
        partitions = partitions_of(embeddings_of(output, name, record))
    except GricRayError:  # an earlier day's embeddings were given by the user, and are gone
        return []
    urls = tables.parts(output.folder("scores", name))
    pieces = [
        (url, partition)
        for number, partition in enumerate(partitions)
        if (url := scores_url(output, name, number)) in urls
    ]
    groups, centres = group_strays(pieces, "is_ood", record["flagged"], lexicon, parallel_map_for(record["scored"]))
    if record.get("date") and mean is not None:
        verdict = record["verdict"]
        for group, is_new in zip(groups, remember_kinds(output, name, record["date"], centres, mean), strict=True):
            by_chance = max(verdict["expected_false_flags"] / 2, _FEWEST_OF_A_KIND - 1)
            group["is_new"] = bool(is_new and verdict["abnormal"] and group["flagged"] > by_chance)
    return groups


def _judge(output: Output, name: str, count: int, rule: Rule, method: str, calibration: Array) -> Record:
    parts, parallel_map = tables.parts(output.folder("scores", name)), parallel_map_for(count)
    if name in UNJUDGED:
        return {"flagged": sum(parallel_map(partial(flag_again, rule, None), parts))}
    tally, unadapted = functools.reduce(
        lambda a, b: (a[0].merge(b[0]), a[1].merge(b[1])),
        parallel_map(partial(tally_scores, method, calibration), parts),
    )
    flagged = sum(parallel_map(partial(flag_again, rule, tally), parts))
    return {
        "flagged": flagged,
        "verdict": asdict(Verdict.of(unadapted, len(calibration), flagged=flagged, cut=rule.cut(tally))),
        "drift": drift(calibration, read_column(output, name, f"score_{method}"), count),
    }
