"""The end of a job: metrics, the report, and run.json last of all."""

import platform
import time
from dataclasses import asdict, replace
from importlib import metadata
from typing import TYPE_CHECKING, Any

import ray

import gric_ray
from gric_ray.detector import Detector
from gric_ray.evaluation.comparison import compare_sets
from gric_ray.pipeline.reduce import Distributed, as_task
from gric_ray.reporting import write_report
from gric_ray.storage.detector_files import digest

if TYPE_CHECKING:
    from gric_ray.pipeline.job import Job

_LIBRARIES = ("ray", "torch", "transformers", "onnxruntime", "pillow", "pyarrow", "numpy")


def conclude(job: "Job", records: dict[str, dict[str, Any]]) -> None:
    """Sets that earlier jobs scored here with the same detector stay part of the result."""
    output = job.output
    sets = output.state().get("sets", {}) | records
    output.remember(sets=sets)
    run = {
        "versions": {"gric-ray": gric_ray.__version__, "python": platform.python_version()}
        | {name: metadata.version(name) for name in _LIBRARIES},
        "settings": asdict(job.settings),
        "encoder": job.encoding and job.encoding.spec.to_json(),
        "sets": sets,
        "notes": job.notes,
        "started_at": job.started_at,
        **job.facts,
    }
    if scored := [name for name, record in sets.items() if "scored" in record]:
        detector = job.detector or Detector.load(output.detector)
        run["detector"] = {
            "fit": digest(replace(detector, false_alarm_rate=0)),  # the same wherever this fit is used, at any rate
            "detectors": list(detector.methods),
            "false_alarm_rate": detector.false_alarm_rate,
            "k": detector.mask.k,
            "fit_images": detector.fit_count,
            "calibration_images": len(detector.calibration[detector.verdict]),
        }
        run["encoder"] = detector.encoder and detector.encoder.to_json()
        with job.clock("metrics"):
            task = as_task(compare_sets)
            drift, run["metrics"] = ray.get(task(output, scored, detector.calibration[detector.verdict]))
            for name, result in drift.items():
                sets[name]["drift"] = result
        with job.clock("report"):
            write_report(output, run, detector, Distributed)
    run["timings"] = dict(job.clock.seconds) | {"total": time.time() - job.started_at}
    output.finish(run)
