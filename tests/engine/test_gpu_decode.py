"""The check for torchvision, with fakes for it and for a cluster that can add GPU nodes."""

import sys
import types
from dataclasses import replace

import pytest
import torch

import gric_ray
from gric_ray.engine.cluster import resources
from gric_ray.engine.cluster.resources import Cluster
from gric_ray.engine.encode import gpu_decode, selection
from gric_ray.models.model import describe

HEAD, GPU_NODE = {"CPU": 0.0}, {"CPU": 48.0, "GPU": 4.0}


class NodesRequestedError(Exception):
    pass


def request_nodes(*_):
    raise NodesRequestedError


def without_its_library(_):
    raise RuntimeError("Couldn't load the image extension.")


@pytest.fixture
def choose(settings, monkeypatch):
    """Chooses the encoding of a job with --gpu-decode, up to the point where it would ask for nodes."""

    def choose(cluster, decode_jpeg=None, **changes):
        monkeypatch.setattr(Cluster, "now", lambda: cluster)
        monkeypatch.setattr(selection, "_hardware", request_nodes)
        monkeypatch.setitem(
            sys.modules, "torchvision.io", decode_jpeg and types.SimpleNamespace(decode_jpeg=decode_jpeg)
        )
        asked = replace(settings, **{"gpu_decode": True} | changes)
        with pytest.raises(NodesRequestedError):
            selection.choose_encoding(describe(settings.model), asked, None, binding=False)

    return choose


@pytest.mark.parametrize("decode_jpeg", [None, without_its_library])
def test_a_missing_or_broken_torchvision_stops_the_job_before_gpu_nodes_start(choose, decode_jpeg):
    for cluster, changes in ((Cluster((HEAD,), possible=(GPU_NODE,)), {}), (Cluster((HEAD,)), {"gpus_per_actor": 1})):
        with pytest.raises(gric_ray.InputError, match=r"--gpu-decode needs a torchvision .* job's driver"):
            choose(cluster, decode_jpeg, **changes)


def test_a_job_that_has_torchvision_or_will_not_use_it_goes_on(choose):
    growing, seen = Cluster((HEAD,), possible=(GPU_NODE,)), []
    choose(growing, seen.append)
    assert [jpeg[:2].tolist() for jpeg in seen] == [[0xFF, 0xD8]]
    for changes in ({"gpu_decode": False}, {"gpus_per_actor": 0}, {"precision": "int8"}):
        choose(growing, **changes)
    choose(Cluster(({"CPU": 2.0},), local=True))


def test_a_gpu_node_that_is_running_is_checked_in_place_of_the_driver(choose, monkeypatch):
    monkeypatch.setattr(gpu_decode, "run_on_worker", lambda action, gpus: action())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    choose(Cluster((HEAD, GPU_NODE)))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(gric_ray.InputError, match="on the GPU's node"):
        choose(Cluster((HEAD, GPU_NODE)))


def test_the_check_comes_before_the_first_task_of_a_job(local_ray, images, settings, tmp_path, monkeypatch):
    """Checking paths and listing files also start nodes, and a cluster's only workers may be its GPU nodes."""
    monkeypatch.setattr(Cluster, "now", lambda: Cluster((HEAD,), possible=(GPU_NODE,)))
    monkeypatch.setattr(resources, "require_shared", request_nodes)
    monkeypatch.setitem(sys.modules, "torchvision.io", None)
    with pytest.raises(gric_ray.InputError, match="needs a torchvision"):
        gric_ray.embed({"x": images / "id"}, out=tmp_path / "out", settings=replace(settings, gpu_decode=True))
    assert not (tmp_path / "out").exists()
