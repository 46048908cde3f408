"""Programs written against a release run on every later one.

released.txt only grows: at a release, add the new lines that `python -m tests.project.test_released` prints.
"""

import inspect
import shutil
import tempfile
from pathlib import Path

import requests

import gric_ray
from gric_ray.cli.parser import build_parser
from gric_ray.detection.methods import METHODS

RELEASED = set(Path(__file__).with_name("released.txt").read_text().splitlines())


# One request for each form of each route of the review, on the folder in tests/formats/2.
REQUESTS = """
    GET /
    GET /page/main.js
    GET /picture?part=scores&set=new&id=000.png&size=large
    GET /api/folder
    GET /api/choices?part=audit&set=new
    GET /api/images?part=audit&set=new&kind=clean
    GET /api/images?part=scores&name=png&decision=none
    GET /api/images?part=scores&like_set=new&like=000.png
    GET /api/images?part=scores&order=learned
    GET /api/days
    GET /api/label?part=scores&typed=Red
    GET /api/unseen?part=scores
    GET /api/progress?part=scores
    GET /api/beside?part=scores&set=new&id=000.png
    GET /api/keys?part=scores&least=-1000
    GET /api/threshold?part=scores
    GET /api/threshold?part=scores&least=-1000
    GET /api/decided
    POST /api/decisions?part=scores
""".split("\n")[1:-1]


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


def review_interface():
    """Yield the members of the server that `review` returns, each route, and each key of its answer."""
    with tempfile.TemporaryDirectory() as top:
        folder = shutil.copytree(Path(__file__).parents[1] / "formats/2", f"{top}/result")
        with gric_ray.review(folder) as server, requests.Session() as browser:
            yield from (f"review gives {name}" for name in dir(server) if not name.startswith("_"))
            browser.trust_env = False
            browser.get(server.url)  # the token becomes a cookie
            for method, route in map(str.split, REQUESTS):
                body = [{"set": "new", "id": "000.png", "decision": "relabel", "label": "red"}]
                address = server.url.partition("/?")[0] + route
                answer = browser.request(method, address, json=body if method == "POST" else None)
                if answer.ok or "no picture" in answer.text:  # that folder comes without its images
                    yield f"{method} {route}"
                if answer.ok and route.startswith("/api/"):
                    yield from (f"{method} {route} gives {key}" for key in keys_of(answer.json()))


def keys_of(value):
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield key
        yield from (
            f"{key}.{more}" for entry in (inner if isinstance(inner, list) else [inner]) for more in keys_of(entry)
        )


def interface():
    return {*python_interface(), *command_line(), *review_interface()}


def test_nothing_released_is_gone_and_nothing_more_is_required():
    now = interface()
    assert {line for line in RELEASED - now if " requires " not in line} == set()
    known = {line.partition(" requires ")[0] for line in RELEASED} | {" ".join(line.split()[:2]) for line in RELEASED}
    assert {line for line in now - RELEASED if " requires " in line and line.split(" requires ")[0] in known} == set()


if __name__ == "__main__":
    print("\n".join(sorted(interface() - RELEASED)))
