"""The end of a job: metrics, the report, and run.json last of all."""

import platform
import time
from dataclasses import asdict
from functools import partial
from importlib import metadata

from gric_ray.data.embeddings.spec import EncoderSpec
from gric_ray.detection.detector import Detector
from gric_ray.engine.cluster.reduce import DistributedRows
from gric_ray.engine.cluster.tasks import run_here_or_on_worker
from gric_ray.jobs.run_log import Journal
from gric_ray.jobs.verdicts import judge_sets
from gric_ray.reporting import write_report
from gric_ray.results.folder import ID_TEST, TRUSTED, Output, Record, scored
from gric_ray.results.history import describe_detector
from gric_ray.results.lease import Lease
from gric_ray.results.metrics import compare_sets
from gric_ray.settings import Settings
from gric_ray.version import __version__

_LIBRARIES = ("ray", "torch", "transformers", "onnxruntime", "pillow", "pyarrow", "numpy")


def conclude(
    output: Output,
    lease: Lease,
    records: dict[str, Record],
    encoder: EncoderSpec | None,
    settings: Settings,
    journal: Journal,
    *,
    has_scored: bool,
) -> None:
    """Sets that earlier jobs scored here with the same fit stay part of the result."""
    lease.require()
    output.remember(sets=output.state().get("sets", {}) | records)
    run: Record = {
        "versions": {"gric-ray": __version__, "python": platform.python_version()}
        | {name: metadata.version(name) for name in _LIBRARIES},
        "settings": asdict(settings),
        "encoder": encoder and encoder.to_json(),
        "sets": output.state()["sets"],
        "latest": list(records),
        "notes": journal.notes,
        "started_at": journal.started_at,
        **journal.facts,
    }
    detector, last = None, output.state().get("run", {})
    # What earlier days left costs nothing: only this job's rows decide where its last steps run.
    rows = sum(record["listed"] for name, record in run["sets"].items() if name in records or name in TRUSTED)
    if audits := output.state().get("audits"):
        run["audits"], rows = audits, rows + sum(record["audited"] for record in audits.values())
    if scored(run["sets"]):
        detector = Detector.load(output.detector)
        if has_scored:
            rate = settings.false_discovery_rate
        else:  # nothing was scored, so the rule stays
            rate = next(filter(None, (record.get("false_discovery_rate") for record in run["sets"].values())), None)
        with journal.timer("metrics"):
            judge_sets(output, detector, rate)
            sets = run["sets"] = output.state()["sets"]
            counts = {name: record["scored"] for name, record in scored(sets).items()}
            new = {name for name in counts if "compared" not in sets[name] or "compared" not in sets.get(ID_TEST, {})}
            earlier = [row for row in last.get("metrics", []) if row["set"] in counts.keys() - new]
            run["metrics"] = (
                run_here_or_on_worker(rows, partial(compare_sets, output, counts, earlier)) if ID_TEST in counts else []
            )
            for name in counts:
                sets[name]["compared"] = True
        run["detector"], run["encoder"] = describe_detector(detector), detector.encoder and detector.encoder.to_json()
    if detector or audits:
        with journal.timer("report"):
            run_here_or_on_worker(rows, partial(write_report, output, run, detector, DistributedRows))
    run["timings"] = dict(journal.timer.seconds) | {"total": time.time() - journal.started_at}
    lease.require()
    output.remember(sets=run["sets"], run=run | {"sets": {}})
    output.finish(run)
