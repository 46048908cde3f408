"""The command line, which parses arguments, calls the Python API and prints a summary."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Sequence

from gric_ray.cli.parser import build_parser
from gric_ray.errors import AbnormalError, GricRayError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # in the C locale too, a name must not end the summary
    log = logging.getLogger("gric_ray")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    try:
        from gric_ray.cli import commands  # only now, so that --help and usage errors are instant

        getattr(commands, arguments.command)(arguments)
    except BrokenPipeError:  # `| head`; the last flush at exit must not fail again
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (GricRayError, OSError) as error:
        print(f"gric-ray: {error}", file=sys.stderr)
        return 3 if isinstance(error, AbnormalError) else 1
    except KeyboardInterrupt:
        print("gric-ray: interrupted; the same command goes on from here", file=sys.stderr)
        return 130
    return 0
