"""The path to a GPU, with a stand-in for it; and what workers and a stalled job have to say."""

import json
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import gric_ray
from benchmarks.feeding import write_tars
from gric_ray.data.decoding.decoder import Decoder
from gric_ray.data.decoding.preprocessing import Preprocessing
from gric_ray.engine.cluster import tasks, worker_warnings
from gric_ray.engine.encode import batcher, plan
from gric_ray.engine.encode.actor import EncodingActor, as_pixel_columns, from_pixel_columns
from gric_ray.engine.encode.chunks import Chunk
from gric_ray.engine.encode.source import Chunking
from gric_ray.engine.timer import StageTimer
from gric_ray.errors import BadImageError
from tests.engine.test_faults import copy_with_faults
from tests.support import data, processes


def test_batches_are_full_whatever_the_shards_and_their_bad_images(clip, tmp_path):
    program = """
import json, sys
import ray, gric_ray
from benchmarks import feeding
from gric_ray.engine.cluster.session import start_local
from tests.support import data

start_local(num_cpus=2, num_gpus=1, log_to_driver=False)
settings, files = gric_ray.Settings(model=sys.argv[1], batch_size=64), list(data.colours(5).values())
with feeding.standing_in(500) as job:
    gric_ray.embed({"x": sys.argv[2]}, out=sys.argv[3], settings=settings)
with feeding.standing_in(500):
    rows = [{"n": n, "image": b"?" if n == 7 else files[n % len(files)]} for n in range(200)]
    rows = gric_ray.embed_dataset(ray.data.from_items(rows, override_num_blocks=3), settings=settings).take_all()
first = {row["n"]: list(map(float, row["embedding"][:3])) for row in rows}
print(json.dumps([job.images, job.full, sorted(rows[0]), [first[n] for n in range(200)]]))
"""
    files = list(data.colours(5).values())
    source = write_tars(tmp_path / "in", files, 3000, 150)
    code, out, err = processes.finished([sys.executable, "-c", program, clip, source, tmp_path / "out"], cwd=data.ROOT)
    assert code == 0, err
    images, full, columns, first = json.loads(out.splitlines()[-1])
    assert (images, columns) == (2980, ["embedding", "error", "image", "n"])
    assert full > 0.8  # each shard by itself would give 0.78; a machine that pauses costs a batch
    assert first[7] == [0, 0, 0]
    assert all(first[n] == first[n + len(files)] != first[n + 5] for n in range(8, 150))
    assert len(gric_ray.Result(tmp_path / "out").errors("x")) == 20


@pytest.mark.parametrize(
    ("shards", "each", "readers", "bundle"), [(999, 10, 1, 4), (999, 100, 1, 2), (999, 300, 1, 1), (20, 10, 4, 1)]
)
def test_only_small_and_plentiful_shards_share_a_task(shards, each, readers, bundle):
    assert plan._bundle(shards, shards * each, Chunking(256, 278, 1), readers) == bundle


@pytest.mark.parametrize("seed", range(3))
def test_every_caller_gets_its_own_results_from_full_batches(monkeypatch, seed):
    monkeypatch.setattr(batcher, "_LINGER_SECONDS", 600)
    sizes, calls = np.random.default_rng(seed).integers(0, 40, 6).tolist(), []
    requests = [[(caller, n) for n in range(size)] for caller, size in enumerate([*sizes, -sum(sizes) % 16])]
    fill = batcher.Batcher(lambda items: calls.append(len(items)) or [item[::-1] for item in items], 16, 40, 99)
    with ThreadPoolExecutor(len(requests)) as threads:
        results = [found for found, _ in threads.map(fill, requests)]
    assert results == [[item[::-1] for item in request] for request in requests]
    assert set(calls) <= {16, 32}


def test_pixels_reach_the_model_without_being_copied():
    decoder = Decoder(Preprocessing(crop=(4, 6), resample=3, mean=(0,) * 3, std=(1,) * 3), 100, 100)
    pixels = np.arange(144, dtype=np.uint8).reshape(2, 4, 6, 3)
    sent = [pixels[0], BadImageError("damaged"), np.arange(5, dtype=np.uint8), pixels[1, ::-1]]
    row = Chunk("x", "shard", 0, pa.table(as_pixel_columns(sent))).to_row()
    (chunk,) = Chunk.from_rows(row)
    rebatched = pa.concat_tables([chunk.items[:1], chunk.items[:0], chunk.items[1:]])
    received = list(from_pixel_columns(rebatched, decoder))
    assert str(received[1]) == "damaged"
    for number in (0, 2, 3):
        np.testing.assert_array_equal(received[number], sent[number])
        assert np.shares_memory(received[number], np.frombuffer(row["items"].chunk(0).buffers()[2], np.uint8))
    for outcomes in ([], [BadImageError("damaged")]):
        assert len(list(from_pixel_columns(as_pixel_columns(outcomes), decoder))) == len(outcomes)


def test_a_batch_that_fails_fails_its_callers_and_no_later_one():
    fill = batcher.Batcher(lambda items: [1 / item for item in items], 2, 2, 1)
    with pytest.raises(ZeroDivisionError):
        fill([1, 1, 0, 1, 1])
    assert fill([1, 2, 4])[0] == [1, 0.5, 0.25]


def test_jpegs_that_the_gpu_refuses_are_decoded_here_and_go_in_one_batch(reference, warned):
    sizes = []

    class Device:
        batch_size = 8

        def __call__(self, images):
            if any(image.ndim == 1 for image in images):
                raise BadImageError("nvJPEG failed")
            sizes.append(len(images))
            return np.ones((len(images), 3), np.float32)

    jpeg = np.frombuffer(data.encoded(data.picture((9, 99, 199), 0), "JPEG"), np.uint8)
    actor = EncodingActor(Device, Decoder(reference.detector.encoder.preprocessing, 10**6, 10**6), None, gpu_batch=8)
    outcomes = actor.embed([*[jpeg] * 7, jpeg[:50]], StageTimer())
    assert ([isinstance(outcome, BadImageError) for outcome in outcomes], sizes) == ([False] * 7 + [True], [7])
    assert "decoded on the CPU" in warned[0]


def test_an_encoders_warning_reaches_the_log_once_and_the_record(local_ray, images, settings, tmp_path, warned):
    result = gric_ray.embed({"x": images / "id"}, out=tmp_path, settings=replace(settings, precision="fp16"))
    logged = [message for message in warned if not message.startswith("Waiting for ")]  # as on a busy machine
    assert logged == result.run["notes"]
    assert logged == ["This processor has no fp16, so it is imitated, which is slower than fp32."]


def test_a_librarys_warning_comes_back_from_a_task(local_ray):
    heard = []
    with worker_warnings.reporting_to(heard.append):
        tasks.run_on_worker(lambda: warnings.warn("so far, so odd", RuntimeWarning, stacklevel=1))
    assert heard == ["On a worker, RuntimeWarning: so far, so odd"]


def test_a_pass_that_stalls_says_so_stops_and_can_go_on(images, settings, tmp_path):
    source = copy_with_faults(images, tmp_path / "in", {3: "gated"})
    (source / "gate.txt").touch()
    command = [*processes.GRIC_RAY, "embed", f"x={source}", "--model", settings.model, "--out", tmp_path / "out"]
    code, _, err = processes.finished([*command, "--stall-timeout", "30"])
    assert code == 1
    assert "Waiting for " in err
    assert "gave up after 30 s (--stall-timeout) of waiting for the encoders to finish" in err.splitlines()[-1]
    (source / "gate.txt").unlink()
    assert processes.finished(command)[0] == 0
