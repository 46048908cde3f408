"""Runs the papers' experiments on the stored embeddings of a finished job. They stream, and start no Ray."""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from gric_ray.data.embeddings.stored import EmbeddingFiles
from gric_ray.data.rows import UNLABELLED, Array, Batch, l2_normalise
from gric_ray.detection.detector import Detector
from gric_ray.detection.evaluation.metrics import separation
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.mask import Mask
from gric_ray.detection.fitting.priors import Need, Priors
from gric_ray.detection.methods import MASKED, Gric, Mcm, McmInformative, Method, choose, fit_method
from gric_ray.errors import InputError
from gric_ray.io import files, tables
from gric_ray.models.fit_setup import build_fit_setup
from gric_ray.models.model import describe
from gric_ray.models.text import encode_texts
from gric_ray.results.embeddings import embeddings_of
from gric_ray.results.folder import ResultFolder
from gric_ray.results.layout import CALIBRATION, ID, ID_TEST, SCORES, TRUSTED
from gric_ray.results.overwrite_guard import require_harmless
from gric_ray.settings import Settings

Table = list[dict[str, Any]]


@dataclass(frozen=True)
class Benchmark:
    """The inputs of a job's fit, gathered again, and the sets to evaluate detectors on."""

    fit_inputs: FitInputs
    sets: Mapping[str, EmbeddingFiles]

    def require_names(self) -> None:
        if Need.TWO_NAMES not in self.fit_inputs.met_needs:
            raise InputError(f"this experiment needs {Need.TWO_NAMES.value}")

    def evaluate(self, variants: Sequence[tuple[dict[str, Any], Method]]) -> Table:
        """Return a row for each variant: its own columns, AUROC by set, and the means over the sets."""

        def scores(batch: Batch) -> list[Array]:
            h = self.fit_inputs.transform(batch.features)
            return [np.array([method.score(h) for _, method in variants])]

        judged = [name for name in self.sets if name not in (ID, CALIBRATION)]
        scored = {name: np.hstack(self.sets[name].reduce(scores, operator.add)) for name in judged}
        if len(scored) < 2:
            raise InputError("this experiment needs a job with at least one --score set")
        table = []
        for row, (columns, _) in enumerate(variants):
            results = {n: separation(scored[ID_TEST][row], s[row]) for n, s in scored.items() if n not in TRUSTED}
            means = {f"mean {m}": float(np.mean([r[m] for r in results.values()])) for m in ("auroc", "fpr95")}
            table.append(columns | {f"{name} auroc": result["auroc"] for name, result in results.items()} | means)
        return table


def sweep_k(benchmark: Benchmark, values: Sequence[float] | None) -> Table:
    benchmark.require_names()
    fit_inputs = benchmark.fit_inputs
    if values and any(value != int(value) for value in values):
        raise InputError("k is a whole number")
    usual = {k for k in (0, 5, 10, 20, 30, 40, 45, 60, 100, fit_inputs.mask.k) if k < len(fit_inputs.mask.spectrum)}
    masks = [Mask.fit(fit_inputs.statistics, k=int(k)) for k in values or sorted(usual)]
    return benchmark.evaluate([({"k": mask.k}, Gric(mask, McmInformative.fit(fit_inputs))) for mask in masks])


def sweep_temperature(benchmark: Benchmark, values: Sequence[float] | None) -> Table:
    benchmark.require_names()
    variants: list[tuple[dict[str, Any], Method]] = []
    for method, name in ((Gric, "gric"), (Mcm, "mcm")):
        for value in values or (0.01, 0.1, 0.5, 1.0, 10.0, 100.0):
            fit_inputs = replace(
                benchmark.fit_inputs, settings=replace(benchmark.fit_inputs.settings, temperature=value)
            )
            variants.append(({"detector": name, "temperature": value}, method.fit(fit_inputs)))
    return benchmark.evaluate(variants)


def mask_each_class(benchmark: Benchmark, _: object) -> Table:
    """Appendix B.5: the mask from one class's images alone. It reads the trusted set once a class."""
    benchmark.require_names()
    fit_inputs = benchmark.fit_inputs
    masks = {"(all classes)": fit_inputs.mask}
    for label in fit_inputs.statistics.labels[fit_inputs.statistics.labels != UNLABELLED].tolist():
        rows = replace(benchmark.sets[ID], keep=frozenset([label]))
        masks[label] = FitInputs.gather(rows, fit_inputs.priors, fit_inputs.settings, calibrates=False).mask
    matching = McmInformative.fit(fit_inputs)
    return benchmark.evaluate(
        [({"mask from": label, "k": mask.k}, Gric(mask, matching)) for label, mask in masks.items()]
    )


def with_and_without_mask(benchmark: Benchmark, _: object) -> Table:
    """Appendix B.4. `gric` is `mcm_informative+gm`, so it has no rows of its own."""
    plain = [name for name in choose(["all"], benchmark.fit_inputs.met_needs)[0] if name != "gric"]
    names = [name + suffix for name in plain for suffix in ("", MASKED)]
    return benchmark.evaluate([({"detector": name}, fit_method(name, benchmark.fit_inputs)) for name in names])


def compare_prompts(benchmark: Benchmark, _: object) -> Table:
    """Appendix B.3: zero-shot accuracy on the ID test set."""
    benchmark.require_names()
    fit_inputs, labels = benchmark.fit_inputs, np.array(benchmark.fit_inputs.priors.labels, dtype=object)
    prompts = {"plain": fit_inputs.plain, "informative": fit_inputs.informative}

    def count(batch: Batch) -> Array:
        h = fit_inputs.transform(batch.features)
        correct = [np.sum(labels[(h @ text.T).argmax(axis=1)] == batch.labels) for text in prompts.values()]
        return np.array([np.isin(batch.labels, labels).sum(), *correct])

    labelled, *correct = benchmark.sets[ID_TEST].reduce(count, operator.add)
    if not labelled:
        raise InputError("accuracy needs an ID test set with the labels of the trusted set")
    return [{"prompts": name, "accuracy": float(n / labelled)} for name, n in zip(prompts, correct, strict=True)]


EXPERIMENTS: dict[str, Callable[[Benchmark, Sequence[float] | None], Table]] = {
    "k": sweep_k,
    "temperature": sweep_temperature,
    "class-masks": mask_each_class,
    "masking": with_and_without_mask,
    "prompts": compare_prompts,
}


def run_experiment(
    folder: str | os.PathLike[str], name: str, values: Sequence[float] | None = None, *, to: str | None = None
) -> Table:
    """Run one of `EXPERIMENTS`, and return its rows. `to` also writes them as Parquet."""
    if values and name not in ("k", "temperature"):
        raise InputError("--values goes with the experiments k and temperature")
    opened = ResultFolder.finished(folder)
    if to:
        require_harmless(to, opened)
    table = EXPERIMENTS[name](_open_benchmark(opened), values)
    if to:
        tables.write_table(files.normalise_path(to), pa.Table.from_pylist(table))
    return table


def _open_benchmark(folder: ResultFolder) -> Benchmark:
    results, fitted_with = folder.results.get(SCORES, {}), folder.manifest.fitted_with
    if not fitted_with or not {ID, ID_TEST} <= results.keys():
        raise InputError(
            f"experiments need the folder of a `gric-ray run` with --id-test, and {folder.root} is not one"
        )
    settings, detector = replace(Settings(**fitted_with), detectors=()), Detector.load(folder.layout.detector)
    sets = {name: embeddings_of(folder, result) for name, result in results.items()}
    priors = Priors(lexicon=l2_normalise(detector.lexicon.embeddings) if detector.lexicon else None)
    if (spec := detector.encoder) and (detector.prompts or not spec.has_text):
        priors = build_fit_setup(
            describe(spec.model, spec.revision),
            detector.prompts,
            detector.lexicon.words[len(detector.prompts) :] if detector.lexicon else (),
            sets[ID].reduce(lambda batch: set(batch.labels), operator.or_, features=False) - {UNLABELLED},
            settings,
            lambda texts, **options: encode_texts(spec, texts, os.cpu_count() or 1, **options),
        ).priors
    return Benchmark(FitInputs.gather(sets[ID], priors, settings, calibrates=CALIBRATION not in sets), sets)
