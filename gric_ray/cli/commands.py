"""One function a command."""

import dataclasses
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import gric_ray
from gric_ray.cli import summary
from gric_ray.cli.parser import IMAGENET_OOD_SETS
from gric_ray.errors import InputError
from gric_ray.settings import Settings


def _settings(arguments: Namespace, **defaults: Any) -> Settings:
    given = {f.name: getattr(arguments, f.name) for f in dataclasses.fields(Settings) if f.name in arguments}
    return Settings(**defaults | given)


def _sets(pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    if len(dict(pairs)) < len(pairs):
        raise InputError(f"two sets have one name: {', '.join(name for name, _ in pairs)}")
    return dict(pairs)


def run(arguments: Namespace) -> None:
    settings, sets = _settings(arguments), _sets(arguments.score)
    trusted = {"id_test": arguments.id_test, "calibration": arguments.calibration}
    print(summary.of_job(gric_ray.run(arguments.id, out=arguments.out, score=sets, settings=settings, **trusted)))


def fit(arguments: Namespace) -> None:
    run(Namespace(**vars(arguments), score=[], id_test=None))


def score(arguments: Namespace) -> None:
    settings, sets = _settings(arguments), _sets(arguments.sets)
    print(summary.of_job(gric_ray.score(arguments.detector, sets, out=arguments.out, settings=settings)))


def embed(arguments: Namespace) -> None:
    settings, sets = _settings(arguments), _sets(arguments.sets)
    print(summary.of_job(gric_ray.embed(sets, out=arguments.out, settings=settings)))


def demo(arguments: Namespace) -> None:
    settings = _settings(arguments)
    from gric_ray.demo import run_demo

    print(summary.of_job(run_demo(arguments.out, settings)))


def report(arguments: Namespace) -> None:
    print(gric_ray.report(arguments.folder))


def export(arguments: Namespace) -> None:
    settings = _settings(arguments)
    from gric_ray.exporting import export_pieces, write_lines, write_list

    pieces = export_pieces(
        arguments.folder,
        sets=arguments.sets,
        kept=arguments.kept,
        false_alarm_rate=settings.false_alarm_rate,
        false_discovery_rate=settings.false_discovery_rate,
    )
    if arguments.to:
        print(f"{write_list(pieces, arguments.to):,} images listed in {arguments.to}")
        return
    # Through a file, so that a list which is refused halfway is not half acted on.
    with tempfile.TemporaryFile() as file:
        for table in pieces:
            write_lines(file, table)
        file.seek(0)
        shutil.copyfileobj(file, sys.stdout.buffer)
    sys.stdout.flush()


def clean(arguments: Namespace) -> None:
    print(summary.of_cleaning(gric_ray.clean(arguments.folder, dry_run=arguments.dry_run), dry_run=arguments.dry_run))


def experiment(arguments: Namespace) -> None:
    from gric_ray.evaluation.experiments import run_experiment

    print(summary.of_rows(run_experiment(arguments.folder, arguments.name, arguments.values, to=arguments.to)))


def imagenet(arguments: Namespace) -> None:
    settings = _settings(arguments, classes="imagenet-1k")
    from gric_ray.evaluation.published import beside_published

    sets = {name: getattr(arguments, name) for name in IMAGENET_OOD_SETS}
    result = gric_ray.run(arguments.train, id_test=arguments.val, score=sets, out=arguments.out, settings=settings)
    print(summary.of_job(result), summary.of_rows(beside_published(result.run["metrics"])), sep="\n\n")
