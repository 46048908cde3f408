"""scripts/with-venv in a checkout of its own, with a Python whose `venv` and `pip` only keep a log."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import processes
from tests.support.data import ROOT

PYTHON = f"""#!/bin/sh
case "$1 $2" in
"-m venv")
    for venv; do :; done
    if [ "$3" = --clear ]; then rm -rf "$venv"; echo clear; else echo venv; fi >>"$LOG"
    mkdir -p "$venv/bin" && cp "$0" "$venv/bin/python" ;;
"-m pip")
    echo "$*" | sed 's/.*\\[/[/' >>"$LOG"
    while [ -e "$LOG.hold" ]; do sleep 0.05; done
    [ ! -e "$LOG.fail" ] ;;
*) exec "{sys.executable}" -I -S "$@" ;;
esac
"""
PLAIN, DEV = "[codecs,heic,serve]", "[dev]"


class Checkout:
    def __init__(self, folder):
        self.root, self.log, python = folder / "a checkout", folder / "log", folder / "python"
        (self.root / "scripts").mkdir(parents=True)
        for name in ("scripts/with-venv", "pyproject.toml"):
            shutil.copy(ROOT / name, self.root / name)
        python.write_text(PYTHON)
        python.chmod(0o755)
        self.log.touch()
        self.environment = os.environ | {"PYTHON": str(python), "LOG": str(self.log)}

    def start(self, *words):
        return processes.started([self.root / "scripts/with-venv", *words], env=self.environment)

    def steps(self, *flags, code=0):
        """What one call does before it runs its command."""
        self.log.write_text("")
        with self.start(*flags, "echo", "ran") as call:
            out, err = call.communicate(timeout=30)
        assert (call.returncode, out) == (code, "" if code else "ran\n"), err
        return self.log.read_text().split()

    def edit(self, old, new, name="pyproject.toml"):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_the_command_gets_the_venv_its_arguments_and_the_last_word(checkout):
    with checkout.start("sh", "-c", 'command -v python; echo "$0"; exit 7', "two words") as call:
        out, _ = call.communicate(timeout=30)
    assert (call.returncode, out.splitlines()) == (7, [f"{checkout.root.resolve()}/.venv/bin/python", "two words"])


def test_a_dev_install_serves_a_plain_call_but_not_the_reverse(checkout):
    calls = [(), (), ("--dev",), (), ("--dev",)]
    assert [checkout.steps(*flags) for flags in calls] == [["venv", PLAIN], [], [DEV], [], []]


@pytest.mark.parametrize(
    ("edit", "steps"),
    [
        (("line-length = ", "line-length = 1"), []),
        (("\ndependencies = [", "\n# a comment\ndependencies = [  # and another"), []),
        (('description = "', 'description = "It '), []),
        (("\ndependencies = [", '\ndependencies = ["six",'), [DEV]),
        (("\ndev = [", '\ndev = ["six",'), [DEV]),
        (("gric_ray.cli:main", "gric_ray.cli:other"), [DEV]),
        (("torch==", "torch==1", "scripts/with-venv"), [DEV]),
    ],
)
def test_only_an_edit_that_changes_the_install_repeats_it(checkout, edit, steps):
    checkout.steps("--dev")
    checkout.edit(*edit)
    assert checkout.steps("--dev") == steps


def test_a_broken_pyproject_does_not_cost_the_venv(checkout):
    checkout.steps()
    checkout.edit("[project]", "[project")
    assert checkout.steps(code=1) == []


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_checkout_in_a_new_place_gets_a_new_venv(checkout, tmp_path, carry):
    checkout.steps()
    carry(checkout.root, tmp_path / "elsewhere")
    checkout.root = tmp_path / "elsewhere"
    assert [checkout.steps(), checkout.steps()] == [["clear", PLAIN], []]


def test_a_link_to_the_checkout_is_the_same_checkout(checkout, tmp_path):
    checkout.steps()
    (tmp_path / "link").symlink_to(checkout.root)
    checkout.root = tmp_path / "link"
    assert checkout.steps() == []


def test_a_venv_that_lost_its_python_is_made_anew(checkout):
    checkout.steps()
    (checkout.root / ".venv/bin/python").unlink()
    assert checkout.steps() == ["clear", PLAIN]


def test_a_failed_install_voids_the_one_before(checkout, tmp_path):
    checkout.steps()
    (tmp_path / "log.fail").touch()
    assert checkout.steps("--dev", code=1) == [DEV]
    (tmp_path / "log.fail").unlink()
    assert checkout.steps() == [PLAIN]


def test_a_killed_install_is_done_again_and_leaves_no_lock(checkout, tmp_path):
    (tmp_path / "log.hold").touch()
    with checkout.start("true") as call:
        processes.wait_until(lambda: PLAIN in checkout.log.read_text(), call, seconds=30)
    (tmp_path / "log.hold").unlink()
    assert checkout.steps() == [PLAIN]


def test_calls_at_once_install_once(checkout, tmp_path):
    (tmp_path / "log.hold").touch()
    with checkout.start("true") as first:
        processes.wait_until(lambda: PLAIN in checkout.log.read_text(), first, seconds=30)
        with checkout.start("true") as second:
            with pytest.raises(subprocess.TimeoutExpired):
                second.wait(1)
            (tmp_path / "log.hold").unlink()
            assert (first.wait(30), second.wait(30)) == (0, 0)
    assert checkout.log.read_text().split() == ["venv", PLAIN]


def test_a_running_command_does_not_hold_up_an_install(checkout):
    with checkout.start("sh", "-c", "echo begun; sleep 60") as call:
        assert call.stdout.readline() == "begun\n"
        assert checkout.steps("--dev") == [DEV]
