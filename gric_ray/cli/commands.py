"""Carries out each command. A function here has the name of its command."""

import contextlib
import dataclasses
import shlex
import signal
import sys
import webbrowser
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

import gric_ray
from gric_ray.cli import summary
from gric_ray.cli.parser import IMAGENET_OOD_SETS
from gric_ray.errors import AbnormalError, InputError
from gric_ray.settings import Settings


def _settings(arguments: Namespace, **defaults: Any) -> Settings:
    given = {f.name: getattr(arguments, f.name) for f in dataclasses.fields(Settings) if f.name in arguments}
    return Settings(**defaults | given)


def _sets(pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    if len(dict(pairs)) < len(pairs):
        raise InputError(f"two sets have one name: {', '.join(name for name, _ in pairs)}")
    return dict(pairs)


@contextlib.contextmanager
def _summarised(out: str) -> Iterator[None]:
    try:
        yield
    except AbnormalError:
        print(summary.of_job(gric_ray.Result(out)), flush=True)
        raise
    print(summary.of_job(gric_ray.Result(out)))


def audit(arguments: Namespace) -> None:
    settings, pairs = _settings(arguments), arguments.sets
    if len(pairs) > 1 and (bare := [source for name, source in pairs if not name]):
        raise InputError(f"with several sources, name each, as train={bare[0]}; put a glob in quotes")
    sets = _sets(pairs) if pairs[0][0] else pairs[0][1]
    print(summary.of_job(gric_ray.audit(sets, out=arguments.out, settings=settings)))


def run(arguments: Namespace) -> None:
    settings, sets = _settings(arguments), _sets(arguments.score)
    trusted = {"id_test": arguments.id_test, "calibration": arguments.calibration}
    with _summarised(arguments.out):
        gric_ray.run(arguments.id, out=arguments.out, score=sets, settings=settings, **trusted)


def fit(arguments: Namespace) -> None:
    run(Namespace(**vars(arguments), score=[], id_test=None))


def score(arguments: Namespace) -> None:
    settings, sets = _settings(arguments), _sets(arguments.sets)
    with _summarised(arguments.out):
        gric_ray.score(arguments.detector, sets, out=arguments.out, settings=settings)


def embed(arguments: Namespace) -> None:
    settings, sets = _settings(arguments), _sets(arguments.sets)
    print(summary.of_job(gric_ray.embed(sets, out=arguments.out, settings=settings)))


def demo(arguments: Namespace) -> None:
    settings = _settings(arguments)
    from gric_ray.cli.demo import run_demo

    with _summarised(arguments.out):
        run_demo(arguments.out, settings)


def report(arguments: Namespace) -> None:
    print(gric_ray.report(arguments.folder))


def export(arguments: Namespace) -> None:
    settings = _settings(arguments)
    from gric_ray.cli.export import run_export

    run_export(arguments, settings)


def split(arguments: Namespace) -> None:
    from gric_ray.cli.curation import run_split

    run_split(arguments)


def select(arguments: Namespace) -> None:
    from gric_ray.cli.curation import run_select

    run_select(arguments)


def search(arguments: Namespace) -> None:
    from gric_ray.cli.curation import run_search

    run_search(arguments)


def review(arguments: Namespace) -> None:
    with gric_ray.review(arguments.folder, port=arguments.port) as server:
        print(f"Review at {server.url}\nEach decision is saved at once. Ctrl-C ends it.", flush=True)
        if sys.stdout.isatty() and not arguments.no_browser:
            webbrowser.open(server.url)
        with contextlib.suppress(KeyboardInterrupt):
            server.wait()


def serve(arguments: Namespace) -> None:
    own = "host port out token max_body_bytes max_queue max_pixels".split()
    options = {name: getattr(arguments, name) for name in own}
    with gric_ray.serve(arguments.detector, settings=_settings(arguments), **options) as service:
        # Only now, since Ray sets a handler of its own. A script's `&` would have SIGINT ignored.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            print(f"Serving at {service.url}; Ctrl-C stops it. To score an image:")
            header = ' -H "Authorization: Bearer $GRIC_RAY_TOKEN"' * service.needs_token
            print(f"  curl{header} --data-binary @photo.jpg {service.url}/score", flush=True)
            service.wait()
        print("Stopping, once the images that have arrived are answered.", file=sys.stderr)
    if arguments.out:
        print(f"Review: gric-ray review {shlex.quote(arguments.out)}")


def history(arguments: Namespace) -> None:
    print(summary.of_history(gric_ray.history(arguments.folder, to=arguments.to).to_pylist()))


def clean(arguments: Namespace) -> None:
    print(summary.of_cleaning(gric_ray.clean(arguments.folder, dry_run=arguments.dry_run), dry_run=arguments.dry_run))


def experiment(arguments: Namespace) -> None:
    from gric_ray.jobs.experiments import run_experiment

    print(summary.of_rows(run_experiment(arguments.folder, arguments.name, arguments.values, to=arguments.to)))


def imagenet(arguments: Namespace) -> None:
    settings = _settings(arguments, classes="imagenet-1k")
    from gric_ray.detection.evaluation.published import beside_published

    sets = {name: getattr(arguments, name) for name in IMAGENET_OOD_SETS}
    result = gric_ray.run(arguments.train, id_test=arguments.val, score=sets, out=arguments.out, settings=settings)
    print(summary.of_job(result), summary.of_rows(beside_published(result.run["metrics"])), sep="\n\n")
