"""Programs written against a release run on every later one.

released.txt only grows: at a release, add the new lines that `python -m tests.project.test_released` prints.
"""

import inspect
from pathlib import Path

import gric_ray
from gric_ray.cli.parser import build_parser
from gric_ray.detection.methods import METHODS

RELEASED = set(Path(__file__).with_name("released.txt").read_text().splitlines())


def python_interface():
    for name in gric_ray.__all__:
        value = getattr(gric_ray, name)
        members = {f"{name}.{key}": getattr(value, key) for key in vars(value) if not key.startswith("_")}
        for path, member in ({name: value} | members).items():
            if path.startswith("Settings.") or path.endswith("_request"):  # arguments already; scikit-learn's own
                continue
            yield path
            if inspect.isfunction(member) or (inspect.isclass(member) and not issubclass(member, Exception)):
                for place, argument in enumerate(inspect.signature(member).parameters.values()):
                    yield f"{path} {argument.name}" + f" at {place}" * (argument.kind != argument.KEYWORD_ONLY)
                    if argument.default is argument.empty:
                        yield f"{path} requires {argument.name}"


def command_line():
    (commands,) = build_parser()._subparsers._group_actions
    for name, parser in commands.choices.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                yield from (f"gric-ray {name} {flag} {choice}".strip() for choice in action.choices or [""])
                if action.required:
                    yield f"gric-ray {name} requires {flag}"
    yield from (f"gric-ray --detectors {name}" for name in METHODS)


def test_nothing_released_is_gone_and_nothing_more_is_required():
    now = {*python_interface(), *command_line()}
    assert {line for line in RELEASED - now if " requires " not in line} == set()
    known = {line.partition(" requires ")[0] for line in RELEASED} | {" ".join(line.split()[:2]) for line in RELEASED}
    assert {line for line in now - RELEASED if " requires " in line and line.split(" requires ")[0] in known} == set()


if __name__ == "__main__":
    print("\n".join(sorted({*python_interface(), *command_line()} - RELEASED)))
