"""Defines the commands and their flags. It imports nothing heavy, so that --help is instant."""

import argparse
import dataclasses
import os
import re
from typing import Any, NoReturn

from gric_ray.settings import (
    BOXES,
    CLASSES,
    DEFAULT_MAX_BODY_BYTES,
    DEFAULT_MAX_QUEUE,
    DEFAULT_PORT,
    DEFAULT_UPLOAD_PIXELS,
    ENCODE,
    FIT,
    MODEL,
    SCORE,
    VERDICT,
    Settings,
)
from gric_ray.version import __version__

_SOURCES = (
    "A SRC is a folder or glob of images, tars or zips, Parquet or NumPy with images or embeddings, or a file list. "
    "SRC and DIR are local paths or URLs such as s3://bucket/folder."
)
_FORMAT_HELP = (
    "of --copy-to: class folders (the default), the same layout as the source, "
    "WebDataset tars, Parquet, or a detection format"
)
EXPERIMENTS = ("k", "temperature", "class-masks", "masking", "prompts")
KINDS = (
    "stray wrong_label duplicate same_scene leak label_conflict quality blank dark overexposed blurred tiny odd_shape"
).split()
BOX_FAULTS = "missing wrong_label misplaced spurious stray doubled empty outside wrong_unit".split()
FORMATS = ("folders", "same", "webdataset", "parquet", "yolo", "coco", "voc")
# The settings that `serve` takes, with its own help where a job's would mislead.
_SERVICE_SETTINGS = dict.fromkeys("false_alarm_rate decode_timeout address gpus_per_actor batch_size".split()) | {
    "model": "hub name, folder or URL, if the detector names no model or it has moved (default: the detector's)",
    "precision": "any other than the detector's makes the false-alarm rate approximate (default: the detector's)",
    "decoding": "as for --precision (default: the detector's)",
    "value_range": "the values that are black and white in deep images of a kind that the fit never met",
    "bands": "one or three bands of such images, from 1",
    "stall_timeout": f"give up if the service takes longer to start (default: {Settings.stall_timeout:g})",
}
IMAGENET_OOD_SETS = ("inaturalist", "sun", "places", "textures")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation would stop working the day a similar flag is added.
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # --value-range -1000:400

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _named_source(text: str) -> tuple[str, str]:
    name, _, source = text.partition("=")
    if not name or not source or "/" in name:
        raise argparse.ArgumentTypeError(f"write NAME=SRC, such as new={text.strip('=')}")
    return name, source


def _source(text: str) -> tuple[str, str]:
    """Parse [NAME=]SRC. A folder may have = in its name, as day=3 has."""
    name, equals, _ = text.partition("=")
    return ("", text) if not equals or "/" in name or os.path.exists(text) else _named_source(text)


def _numbers(text: str) -> list[float]:
    return [float(value) for value in text.split(",")]


def _ratios(text: str) -> dict[str, float]:
    pairs = [part.partition("=")[::2] for part in text.split(",")]
    try:
        ratios = {name.strip(): float(share) for name, share in pairs}
    except ValueError:
        raise argparse.ArgumentTypeError("write NAME=SHARE,..., such as train=0.8,val=0.1,test=0.1") from None
    if len(ratios) < len(pairs):
        raise argparse.ArgumentTypeError(f"two splits have one name in {text}")
    return ratios


def _add_settings(parser: argparse.ArgumentParser, *stages: str) -> None:
    for stage in stages:
        group = parser.add_argument_group(stage)
        for field in dataclasses.fields(Settings):
            if field.metadata["stage"] == stage:
                _add_setting(group, field)


def _add_setting(group: argparse._ArgumentGroup, field: dataclasses.Field[Any], text: str | None = None) -> None:
    options = {name: value for name, value in field.metadata.items() if name != "stage"}
    if text:
        options["help"] = text
    elif field.default is False:
        options["action"] = "store_true"
    elif field.default:
        options["help"] += f" (default: {field.default})"
    group.add_argument("--" + field.name.replace("_", "-"), default=argparse.SUPPRESS, **options)


def _add_service_options(serve: argparse.ArgumentParser) -> None:
    serve.add_argument("detector", metavar="DIR", help="the output folder of a fit; it switches to any new fit there")
    serve.add_argument("--host", default="127.0.0.1", help="any other than 127.0.0.1, the default, needs a token")
    serve.add_argument("--port", type=int, default=DEFAULT_PORT, metavar="N", help="0 for any (default: %(default)s)")
    serve.add_argument("--out", metavar="DIR2", help="log the answers there, as a set for each day")
    serve.add_argument("--token", help="what clients send as Authorization: Bearer TOKEN (default: $GRIC_RAY_TOKEN)")
    serve.add_argument(
        "--replicas",
        "--actors",
        dest="actors",
        default=argparse.SUPPRESS,
        metavar="N",
        help="copies of the model: a number, or MIN:MAX to autoscale (default: fill this machine; one on a cluster)",
    )
    for flag, default, what in (
        ("--max-body-bytes", DEFAULT_MAX_BODY_BYTES, "answer 413 to a larger request"),
        ("--max-queue", DEFAULT_MAX_QUEUE, "answer 503 while so many images wait"),
        ("--max-pixels", DEFAULT_UPLOAD_PIXELS, "give a larger image an error row"),
    ):
        serve.add_argument(flag, type=int, default=default, metavar="N", help=f"{what} (default: {default})")
    group = serve.add_argument_group("encoding and scoring")
    for field in dataclasses.fields(Settings):
        if field.name in _SERVICE_SETTINGS:
            _add_setting(group, field, _SERVICE_SETTINGS[field.name])


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gric-ray", description="Finds the images that do not belong in a collection.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def job(name: str, text: str, *stages: str, out: str | None = None) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text, epilog=_SOURCES)
        command.add_argument("--out", required=out is None, default=out, metavar="DIR", help="the output folder")
        _add_settings(command, *[CLASSES] * (FIT in stages), *stages, MODEL, ENCODE)
        return command

    def reader(name: str, text: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text)
        command.add_argument("folder", metavar="DIR", help="the output folder of a finished job")
        return command

    audit = job(
        "audit", "find strays, wrong labels, duplicates, leaks and bad pictures in a collection", CLASSES, BOXES
    )
    audit.add_argument("sets", nargs="+", type=_source, metavar="[NAME=]SRC", help="a lone SRC is the set data")
    run = job("run", "fit on trusted images, and score other sets", FIT, VERDICT, SCORE)
    fit = job("fit", "fit a detector, to score with later", FIT, VERDICT)
    for command in (run, fit):
        command.add_argument(
            "--id", required=True, metavar="SRC", help="the images you trust, or the folder of an audit"
        )
        command.add_argument("--calibration", metavar="SRC", help="trusted images that set the threshold")
    run.add_argument("--id-test", metavar="SRC", help="more trusted images, for metrics")
    run.add_argument(
        "--score", action="append", default=[], type=_named_source, metavar="NAME=SRC", help="a set to check; repeats"
    )

    score = job("score", "score new sets with a saved detector", VERDICT, SCORE)
    score.add_argument("detector", metavar="DETECTOR", help="DIR/detector of an earlier job")
    for command in (score, job("embed", "only encode images")):
        command.add_argument("sets", nargs="+", type=_named_source, metavar="NAME=SRC")

    text = "score uploaded images over HTTP, with Ray Serve"
    routes = "Its routes are POST /score, GET /status and GET /metrics."
    _add_service_options(commands.add_parser("serve", help=text, description=text, epilog=routes))

    job(
        "demo",
        "audit, fit and score handwritten digits that need no download",
        FIT,
        VERDICT,
        SCORE,
        out="gric-ray-demo",
    )
    reader("report", "write DIR/report.html again")

    export = reader("export", "list the flagged or the kept images")
    export.add_argument("--set", action="append", dest="sets", metavar="NAME", help="default: all but the trusted sets")
    export.add_argument("--kept", action="store_true", help="list the images that are not flagged")
    export.add_argument(
        "--kind",
        action="append",
        dest="kinds",
        choices=list(dict.fromkeys(KINDS + BOX_FAULTS)),
        metavar="KIND",
        help=f"of an audit: {', '.join(KINDS)}; with --boxes: {', '.join(BOX_FAULTS)}",
    )
    export.add_argument("--boxes", action="store_true", dest="lists_boxes", help="list the undecided suspect boxes")
    export.add_argument("--to", metavar="FILE", help="a .txt, .csv or .parquet file (default: print the paths)")
    export.add_argument("--copy-to", metavar="DIR2", help="copy the kept images into a new folder, local or at a URL")
    export.add_argument("--format", choices=FORMATS, help=_FORMAT_HELP)
    export.add_argument("--decisions", metavar="FILE", help="a table with id and decision, on top of the folder's own")
    _add_settings(export, VERDICT)
    review = reader("review", "go through the findings in a browser, and keep, remove or relabel images")
    review.add_argument("--port", type=int, default=0, metavar="N", help="on 127.0.0.1 (default: any free one)")
    review.add_argument("--no-browser", action="store_true", help="only print the address")

    split = reader("split", "divide the kept images into train, val and test, or into folds, without parting a scene")
    split.add_argument(
        "--ratios", type=_ratios, metavar="NAME=SHARE,...", help="default: train=0.8,val=0.1,test=0.1, unless --folds"
    )
    split.add_argument("--folds", type=int, metavar="K", help="make K folds; with --ratios, of the largest split")
    split.add_argument("--group-by", metavar="COLUMN", help="a column, or folder: images that share it stay together")
    split.add_argument("--seed", type=int, default=0, metavar="N", help="another seed gives another split (default: 0)")
    split.add_argument("--to", metavar="FILE", help="list each image's split in a .csv or .parquet file")
    split.add_argument("--copy-to", metavar="DIR2", help="copy each split into a subfolder of a new folder or URL")
    split.add_argument("--format", choices=FORMATS, help=_FORMAT_HELP)
    select = reader("select", "list the images that are most worth labelling next")
    select.add_argument("--count", type=int, required=True, metavar="N", help="how many images")
    select.add_argument("--seed", type=int, default=0, metavar="N", help="of a large collection's sample (default: 0)")
    select.add_argument("--to", metavar="FILE", help="a .txt, .csv or .parquet file (default: print the paths)")
    for command in (split, select):
        command.add_argument("--set", action="append", dest="sets", metavar="NAME", help="default: the audited sets")
    search = reader("search", "list the images that are most like some words, or like one image")
    query = search.add_mutually_exclusive_group(required=True)
    query.add_argument("--text", metavar="WORDS", help="what the images show; needs a CLIP or SigLIP model")
    query.add_argument("--like", metavar="ID", help="an image of the folder: its id, SET=ID, or its path")
    search.add_argument("--count", type=int, default=20, metavar="N", help="how many images (default: 20)")
    search.add_argument("--set", action="append", dest="sets", metavar="NAME", help="default: all")
    search.add_argument("--to", metavar="FILE", help="a .txt, .csv or .parquet file (default: print a table)")

    history = reader("history", "list the verdict on each checked set, day by day")
    history.add_argument("--to", metavar="FILE", help="also write it as .csv or .parquet")

    clean = reader("clean", "delete the history, and the embeddings of images that are gone")
    clean.add_argument("--dry-run", action="store_true", help="only say what would be deleted")

    experiment = reader("experiment", "run one of the papers' experiments on stored embeddings")
    experiment.add_argument("name", choices=EXPERIMENTS)
    experiment.add_argument("--values", type=_numbers, metavar="A,B,...", help="the k or temperatures to try")
    experiment.add_argument("--to", metavar="FILE", help="also write the table as Parquet")

    imagenet = job("imagenet", "run the papers' ImageNet protocol, and print the published figures beside ours", FIT)
    for name in ("train", "val", *IMAGENET_OOD_SETS):
        imagenet.add_argument(f"--{name}", required=True, metavar="SRC")
    return parser
