"""Each job here is disturbed, and must end as the undisturbed one did. tests/support/hooks causes the faults."""

import contextlib
import functools
import itertools
import math
import os
import re
import shutil
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import ray
from PIL import Image

import gric_ray
from gric_ray import GricRayError, InputError, Settings, StorageError
from gric_ray.data.decoding.decoder import Decoder
from gric_ray.engine.cluster import faults
from gric_ray.engine.cluster.session import session
from gric_ray.engine.encode.actor import EncodingActor
from gric_ray.engine.timer import StageTimer
from gric_ray.io import files
from gric_ray.models.embedding import MachineFaultError
from tests.support import data, processes
from tests.support.data import assert_same_scores


def copy_with_faults(images, folder, renames):
    """The set `new`, with some files renamed to what the hooks look for."""
    shutil.copytree(images / "new", folder)
    for number, fault in renames.items():
        (folder / f"{number:03}.png").rename(folder / f"{number:03}-{fault}.png")
    return folder


def as_undisturbed(table):
    return table.set_column(0, "id", [[f"{id_[:3]}.png" for id_ in table["id"].to_pylist()]])


def test_a_killed_actor_changes_nothing_and_a_killer_image_becomes_an_error_row(reference, images, tmp_path):
    new = copy_with_faults(images, tmp_path / "new", {5: "crash-once", 20: "crash-always"})
    result = gric_ray.score(reference.detector, {"new": new}, out=tmp_path / "out")
    assert (new / "005-crash-once.png.crashed.txt").exists()
    assert result.errors("new").to_pylist() == [
        {"id": "020-crash-always.png", "reason": "the image crashes the process that handles it"}
    ]
    assert_same_scores(
        as_undisturbed(result.scores("new")), reference.scores("new").filter(pc.field("id") != "020.png")
    )
    assert gric_ray.score(reference.detector, {"new": new}, out=tmp_path / "out").run["sets"]["new"]["encoded"] == 0


def test_a_decoder_that_hangs_gives_an_error_row_and_a_want_of_memory_none(reference, images, tmp_path):
    new = copy_with_faults(images, tmp_path / "new", {5: "short-of-memory", 20: "hangs"})
    result = gric_ray.score(reference.detector, {"new": new}, out=tmp_path / "out", settings=Settings(decode_timeout=2))
    assert (new / "005-short-of-memory.png.short.txt").exists()
    assert result.errors("new").to_pylist() == [
        {"id": "020-hangs.png", "reason": "the image hangs its decoder: more than --decode-timeout 2 s"}
    ]
    assert_same_scores(
        as_undisturbed(result.scores("new")), reference.scores("new").filter(pc.field("id") != "020.png")
    )


def test_a_device_fault_is_tried_again_and_blames_no_image(reference):
    faults = [RuntimeError("CUDA error: unspecified launch failure"), MemoryError()]

    class Device:
        batch_size = 4

        def __call__(self, images):
            if faults:
                raise faults.pop()
            return np.ones((len(images), 3), np.float32)

    decoder = Decoder(reference.detector.encoder.preprocessing, 10**6, 10**6)
    actor, images = EncodingActor(Device, decoder, None), [np.zeros((32, 32, 3), np.uint8)] * 2
    assert np.array_equal(actor.embed(images, StageTimer()), np.ones((2, 3)))
    faults += [RuntimeError("CUDA error: device lost")] * 3
    with pytest.raises(MachineFaultError, match="device lost"):
        actor.embed(images, StageTimer())


def test_a_tar_and_a_row_group_are_read_once(reference, s3, tmp_path):
    random = np.random.default_rng(0)
    noise = (Image.fromarray(random.integers(256, size=(40, 40, 3), dtype=np.uint8)) for _ in range(600))
    members = {f"{number}.png": data.encoded(image) for number, image in enumerate(noise)}
    paths = [data.write_tar(tmp_path / name, members) for name in ("a.tar", "b.tar.gz")]
    paths.append(data.write_parquet(tmp_path / "c.parquet", {"image": list(members.values())}))
    root, requests = s3.upload(tmp_path, "once"), []
    with s3.relay.spoiling(requests.append):
        gric_ray.embed(
            {path.name: f"{root}/{path.name}" for path in paths},
            out=tmp_path / "out",
            settings=Settings(model=reference.detector.encoder.model, precision="fp32"),
        )
    for path in paths:
        asked = b"".join(
            request for request in requests if request.startswith(f"GET /bucket/once/{path.name}".encode())
        )
        read = sum(int(last) + 1 - int(first) for first, last in re.findall(rb"bytes=(\d+)-(\d+)", asked))
        assert 0.99 < read / path.stat().st_size < 1.1, path.name  # a Parquet footer is read more often


def test_ctrl_c_and_then_kill_9_leave_a_folder_that_resumes(reference, images, tmp_path):
    new, out = copy_with_faults(images, tmp_path / "new", {23: "gated"}), tmp_path / "out"
    (new / "gate.txt").touch()
    command = [
        *processes.GRIC_RAY,
        "score",
        reference.folder,
        f"first={images / 'id_test'}",
        f"new={new}",
        "--out",
        out,
    ]

    def saved():
        return sum(pq.read_metadata(path).num_rows for path in out.glob("embeddings/*/*.parquet"))

    # A shell starts background commands with SIGINT ignored, and their children inherit that.
    interruptible = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with processes.started(command, start_new_session=True, preexec_fn=interruptible) as job:
        processes.wait_until(lambda: list(new.glob("waiting-*")) and saved() >= 30, job)
        everyone = processes.family(job)
        os.killpg(job.pid, signal.SIGINT)
        _, err = job.communicate(timeout=120)
    assert (job.returncode, err.splitlines()[-1]) == (130, "gric-ray: interrupted; the same command goes on from here")
    assert "Traceback" not in err
    processes.wait_until(lambda: not any(map(_is_alive, everyone)))

    for path in new.glob("waiting-*"):
        path.unlink()
    with processes.started(command) as job:
        processes.wait_until(lambda: list(new.glob("waiting-*")), job)
    assert job.returncode == -signal.SIGKILL
    with pytest.raises(InputError, match="no finished job"):
        gric_ray.Result(out)

    (new / "gate.txt").unlink()
    leftover = out / "embeddings/set=first" / f".gric-ray-{'0' * 32}.tmp"
    leftover.write_bytes(b"half")
    before, result = saved(), gric_ray.score(reference.folder, {"first": images / "id_test", "new": new}, out=out)
    assert result.run["encoding"]["images"] == 54 - before
    assert_same_scores(as_undisturbed(result.scores("new")), reference.scores("new"))
    assert_same_scores(*(t.drop_columns("stray_group") for t in (result.scores("first"), reference.scores("id_test"))))
    assert (saved(), leftover.exists()) == (54, False)


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_rows_that_a_retry_wrote_twice_count_once(reference, images, settings, tmp_path):
    out = shutil.copytree(reference.folder, tmp_path / "out")
    folder = out / "embeddings/set=new"
    pq.write_table(pq.read_table(min(folder.glob("*.parquet")))[:5], folder / f"part-{'0' * 20}.parquet")
    result = gric_ray.score(out, {"new": images / "new"}, out=out)
    assert (result.run["sets"]["new"]["encoded"], len(pq.read_table(folder))) == (0, 24)
    assert_same_scores(result.scores("new"), reference.scores("new"))


def test_s3_errors_and_dropped_connections_change_nothing(reference, images, settings, s3, tmp_path):
    data.write_tar(tmp_path / "shards/0.tar", data.strays(24))
    trusted, shards = s3.upload(images / "id", "faults/id"), s3.upload(tmp_path / "shards", "faults/shards")
    faults, turn = (
        ("500", None, None, "drop", None, None, None, "SlowDown", None, None, "cut", None, None),
        itertools.count(),
    )
    with s3.relay.spoiling(lambda _: faults[next(turn) % len(faults)]):
        result = gric_ray.run(
            trusted, score={"new": f"{shards}/*.tar"}, out="s3://bucket/faults/out", settings=settings
        )
    assert next(turn) > 4 * len(faults)
    assert_same_scores(result.scores("id"), reference.scores("id"))
    assert result.scores("new")["ood_score"].to_pylist() == pytest.approx(
        reference.scores("new")["ood_score"].to_pylist()
    )
    assert b'alt="0.tar/0' in s3.fs.cat("bucket/faults/out/report.html")


def test_a_store_that_stays_down_is_one_error(s3, monkeypatch):
    monkeypatch.setattr(files, "RETRY_SECONDS", 0.3)
    with s3.relay.spoiling(lambda _: "500"), pytest.raises(StorageError, match="cannot reach s3://bucket/x"):
        files.read("s3://bucket/x")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""},
            "no credentials for s3://bucket/id: set AWS_ACCESS_KEY_ID",
        ),
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "access to s3://bucket/id is denied"),
    ],
)
def test_bad_credentials_are_one_line(s3, tmp_path, changes, message):
    command = [*processes.GRIC_RAY, "fit", "--id", "s3://bucket/id", "--out", tmp_path]
    code, _, err = processes.finished(command, env=os.environ | changes | {"HOME": str(tmp_path)})
    assert (code, len(err.splitlines())) == (1, 1)
    assert message in err


def test_a_worker_that_cannot_write_is_one_error_and_the_folder_resumes(reference, images, settings, tmp_path):
    obstacle = (
        data.write_folder(tmp_path, {"embeddings/set=new": b"a file where a folder belongs"}) / "embeddings/set=new"
    )
    with pytest.raises(StorageError, match=r"^cannot write [^\n]*$"):
        gric_ray.embed({"new": images / "new"}, out=tmp_path, settings=settings)
    obstacle.unlink()
    assert gric_ray.embed({"new": images / "new"}, out=tmp_path, settings=settings).run["sets"]["new"]["encoded"] == 24


@pytest.mark.parametrize(
    ("work", "kind", "message"),
    [
        (lambda: os._exit(1), GricRayError, r"^Ray lost part of the job \(The worker died.*goes on from here$"),
        (lambda: bytes(1 << 60), GricRayError, r"^Ray lost part of the job \(MemoryError\)"),
        (lambda: os.stat("/no/such"), StorageError, r"^on a worker: .*/no/such'$"),
        (lambda: 1 / 0, ZeroDivisionError, "division by zero"),
    ],
    ids=["death", "memory", "disk", "a bug"],
)
def test_what_ends_a_task_inside_a_task_is_one_line(local_ray, work, kind, message):
    with pytest.raises(kind, match=message), session(None):
        ray.get(ray.remote(lambda: ray.get(ray.remote(max_retries=0)(work).remote())).remote())


@pytest.mark.parametrize("handler", [signal.default_int_handler, signal.SIG_IGN], ids=["foreground", "background"])
def test_a_full_disk_ends_a_wait_also_where_interrupts_are_ignored(handler, monkeypatch, request):
    request.addfinalizer(functools.partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handler)))
    monkeypatch.setattr(faults, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(faults, "_MIN_FREE_BYTES", math.inf)
    with pytest.raises(StorageError, match="no space left"), faults.disk_monitor():
        [time.sleep(0.01) for _ in range(1000)]
    assert signal.getsignal(signal.SIGINT) == handler


def test_a_really_full_disk_is_one_line_and_the_folder_resumes(reference, images, tmp_path, request):
    """One small disk holds the output and Ray's files. It is full at the start, and fills again in mid-job."""
    if not processes.can_mount():
        pytest.skip("this machine cannot mount a small disk")
    disk = Path(tempfile.mkdtemp())  # short, since Ray's sockets go there
    request.addfinalizer(disk.rmdir)
    new = copy_with_faults(images, tmp_path / "new", {23: "gated"})
    script = 'mount -t tmpfs -o size=20m none "$0" && echo && exec sleep 600'
    with processes.started([*processes.OWN_MOUNTS, "sh", "-c", script, disk]) as owner:
        assert owner.stdout.readline()
        inside = Path(f"/proc/{owner.pid}/root{disk}")
        command = ["nsenter", f"--target={owner.pid}", "--user", "--mount", "--preserve-credentials"]
        command += [*processes.GRIC_RAY, "score", reference.folder, f"new={new}", "--out", disk / "out"]
        environment = os.environ | {"RAY_TMPDIR": str(disk)}

        def fill(leaving=0):
            (inside / "filler").unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                (inside / "filler").write_bytes(bytes(shutil.disk_usage(inside).free - leaving))

        fill(leaving=50_000)
        code, _, err = processes.finished(command, env=environment)
        assert (code, len(err.splitlines())) == (1, 1)
        assert f"no space left in {disk}, where Ray keeps its files" in err

        (inside / "filler").unlink()
        (new / "gate.txt").touch()
        with processes.started(command, env=environment) as job:
            processes.wait_until(lambda: list(new.glob("waiting-*")), job)
            fill()
            (new / "gate.txt").unlink()
            _, err = job.communicate(timeout=120)
        assert (job.returncode, "Traceback" in err) == (1, False), err
        assert "no space left" in err.splitlines()[-1].lower()
        out = shutil.copytree(inside / "out", tmp_path / "out")
    result = gric_ray.score(reference.folder, {"new": new}, out=out)
    assert_same_scores(as_undisturbed(result.scores("new")), reference.scores("new"))
