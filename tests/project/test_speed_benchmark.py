"""The speed benchmark gives its table even if some of the other tools cannot run."""

import sys
from types import SimpleNamespace

import pytest

from benchmarks import speed


def test_a_peer_that_is_not_installed_is_left_out(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "openvino", None)
    arguments = SimpleNamespace(only=["OpenVINO int8", "plain loop"], without=[], near_free=False)
    assert list(speed.peers_to_run(arguments)) == ["plain loop"]
    assert "OpenVINO int8 is left out, because openvino is not installed" in capsys.readouterr().err


def test_a_peer_that_fails_is_left_out_but_gric_ray_is_not():
    contenders = {"Daft": sys.exit, "plain loop": lambda _: SimpleNamespace(rate=1)}
    assert list(speed.run_each(contenders, "images")) == list(contenders) == ["plain loop"]
    with pytest.raises(SystemExit):
        speed.run_each({"gric-ray": sys.exit}, "images")
