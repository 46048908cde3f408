"""The routes, the watch on the detector and the log. A real replica runs in the gateway's own loop."""

import asyncio
import contextlib
import itertools
import json
import threading
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import ActorDiedError
from requests import Request as Prepared
from starlette.requests import Request

import gric_ray
from gric_ray import Settings, StorageError
from gric_ray.engine.serve import encoders, replica
from gric_ray.engine.serve.encoders import Encoders
from gric_ray.engine.serve.replica import EncoderReplica, ReplicaConfig
from gric_ray.errors import GricRayError
from gric_ray.results.same_fit import fit_digest
from gric_ray.results.traffic.journal import Journal
from gric_ray.serving import detector_watch, recorder
from gric_ray.serving.gateway import Gateway
from gric_ray.serving.options import ServiceOptions
from tests.support import data, models, services

NORMAL, STRAYS = list(data.colours(10, 100).values()), list(data.strays(12).values())


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    async def here(action):
        await asyncio.to_thread(action)

    async def alone(score_batch, image):
        return (await score_batch([image]))[0]

    monkeypatch.setattr(recorder, "run_aside", here)
    monkeypatch.setattr(replica.serve, "batch", lambda **_: lambda score_batch: partial(alone, score_batch))
    monkeypatch.setattr(recorder, "WRITE_SECONDS", 0.02)
    monkeypatch.setattr(detector_watch, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(encoders, "_PAUSE_SECONDS", 0)
    monkeypatch.delenv("GRIC_RAY_TOKEN", raising=False)


class Rig:
    """A gateway with one replica, which makes no batches. `before` is awaited with each image that is sent to it."""

    def __init__(self, options):
        spec, self.before = gric_ray.Detector.load(options.detector).encoder, None
        self.replica = EncoderReplica(ReplicaConfig(spec, replace(options.settings, gpus_per_actor=0), 2, 4, True))
        methods = {"prepare": self.replica.prepare, "score": self._score}
        handle = SimpleNamespace(options=lambda method_name: SimpleNamespace(remote=methods[method_name]))
        self.gateway = Gateway(options, Encoders(handle))

    async def _score(self, detector, contents):
        if self.before:
            await self.before(contents)
        return await self.replica.score(detector, contents)

    async def call(self, method="POST", route="/score", **options):
        """Returns the status and the body."""
        sent = Prepared(method, f"http://127.0.0.1{route}", **options).prepare()
        path, _, query = sent.path_url.partition("?")
        headers = {"host": "127.0.0.1:8000"} | {name.lower(): value for name, value in sent.headers.items()}
        scope = {"type": "http", "method": method, "path": path, "query_string": query.encode()}
        scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]

        async def receive():
            return {"type": "http.request", "body": sent.body or b""}

        response = await self.gateway.answer(Request(scope, receive))
        return response.status_code, response.body.decode() if path == "/metrics" else json.loads(response.body)

    async def status(self):
        return (await self.call("GET", "/status"))[1]

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition(await self.status()):
                await asyncio.sleep(0.02)


@contextlib.asynccontextmanager
async def running(folder, settings=None, **options):
    rig = Rig(ServiceOptions.of(folder, settings or Settings(), **options))
    await rig.gateway.start()
    yield rig
    await rig.gateway.close()


pytestmark = pytest.mark.anyio


def form(files):
    return [(f"field{number % 2}", (name, contents)) for number, (name, contents) in enumerate(files)]


async def test_a_body_or_a_form_gets_the_scorers_rows_in_order(reference, images, tmp_path):
    files = [(data.MARKUP.replace('"', ""), NORMAL[0]), ("../bad.png", b"?"), ("été.png", STRAYS[0]), ("none.png", b"")]
    expected = gric_ray.Scorer.load(reference.folder).score([contents for _, contents in files]).to_pylist()
    async with running(reference.folder, out=tmp_path) as rig:
        _, rows = await rig.call(files=form(files), data={"caption": "ignored"})
        _, (alone,) = await rig.call(route="/score?name=one.png", data=NORMAL[0])
        _, (path,) = await rig.call(data=str(images / "new/000.png").encode())
    for row, right in zip([*rows, alone], [*expected, expected[0]], strict=True):
        assert {name: row[name] for name in right} == pytest.approx(right)
        assert row["detector"] == reference.run["detector"]["fit"]
    assert [row["name"] for row in [*rows, alone]] == [*(name for name, _ in files), "one.png"]
    assert rows[1]["id"].endswith("-.._bad.png")
    assert path["error"].startswith("not an image")
    assert services.logged(tmp_path) == services.as_logged([*rows, alone, path])


async def test_a_request_that_is_refused_says_why(reference):
    cut = Prepared("POST", "http://x", files=form([("a.png", NORMAL[0])] * 2)).prepare()
    async with running(reference.folder, max_body_bytes=50_000) as rig:
        for options, status, message in [
            ({}, 400, "has no image"),
            ({"files": {"url": (None, "http://127.0.0.1/a.png")}}, 400, "never fetched"),
            ({"json": {"path": "a.png"}}, 415, "never fetched"),
            ({"data": cut.body[:-100], "headers": {"Content-Type": cut.headers["Content-Type"]}}, 400, "damaged"),
            ({"data": b"?", "headers": {"Content-Type": "multipart/form-data"}}, 400, "damaged"),
            ({"data": bytes(50_001)}, 413, "limit of 50000 bytes"),
            ({"files": form([("a", b"?")] * 257)}, 413, "at most 256 parts"),
            ({"method": "GET"}, 405, "takes POST"),
            ({"route": "/"}, 404, "POST /score"),
            ({"data": NORMAL[0], "headers": {"Origin": "https://example.com"}}, 403, "a web page"),
            ({"data": NORMAL[0], "headers": {"Host": "an_odd.example.com:8000"}}, 403, "other than localhost"),
        ]:
            code, body = await rig.call(**options)
            assert (code, message in body["error"]) == (status, True), body
        assert [(await rig.status())[count] for count in ("scored", "failed", "queued")] == [0, 0, 0]


async def test_an_upload_has_a_lower_pixel_limit_than_a_jobs_image(reference):
    bomb = data.encoded(Image.new("1", (10_001, 10_000)))
    async with running(reference.folder) as rig:
        assert (await rig.call(data=bomb))[1][0]["error"] == "too many pixels: more than --max-pixels 100000000"
    assert ServiceOptions.of(reference.folder, Settings(max_pixels=10**9)).settings.max_pixels == 10**9


async def test_every_route_needs_the_token_if_there_is_one(reference):
    async with running(reference.folder, token="secret") as rig:
        for method, route in [("POST", "/score"), ("GET", "/status"), ("GET", "/metrics")]:
            for sent, status in [("", 401), ("Bearer wrong", 401), ("Basic secret", 401), ("bearer secret", 200)]:
                headers = {"Authorization": sent, "Host": "example.com"}
                assert (await rig.call(method, route, data=NORMAL[0], headers=headers))[0] == status


async def test_overload_and_a_stop_refuse_new_images_and_answer_those_that_wait(reference, tmp_path):
    async with running(reference.folder, out=tmp_path, max_queue=3) as rig:
        gate = asyncio.Event()
        rig.before = lambda _: gate.wait()
        waiting = [rig.call(data=NORMAL[0]), rig.call(files=form([("a.png", NORMAL[1])] * 3))]
        *waiting, abandoned = map(asyncio.create_task, [*waiting, rig.call(data=NORMAL[2])])
        await rig.until(lambda status: status["queued"] == 5)
        abandoned.cancel()  # as Ray Serve does when a client hangs up
        await rig.until(lambda status: status["queued"] == 4)
        assert await rig.call(data=NORMAL[0]) == (503, {"error": "overloaded: 4 images are waiting (--max-queue 3)"})
        closing = asyncio.create_task(rig.gateway.close())
        await asyncio.sleep(0)
        assert await rig.call(data=NORMAL[0]) == (503, {"error": "the service is stopping"})
        gate.set()
        await closing
    answers = [row for task in waiting for row in task.result()[1]]
    assert len(answers) == 4
    assert services.logged(tmp_path) == services.as_logged(answers)


async def test_the_status_and_the_metrics_follow_the_latest_images(reference):
    async def gauges():
        families = text_string_to_metric_families((await rig.call("GET", "/metrics"))[1])
        return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}

    async with running(reference.folder) as rig:
        await rig.call(files=form(("a.png", contents) for contents in [*NORMAL, b"?"]))
        before = await rig.status()
        assert (before["verdict"], before["scored"], before["failed"]) == ("normal", 30, 1)
        assert [await rig.status() for _ in range(3)] == [before] * 3
        await rig.call(files=form(("a.png", contents) for contents in STRAYS * 2))
        await rig.call()
        status, metrics = await rig.status(), await gauges()
        assert "the latest images are ABNORMAL" in rig.gateway.take_notes()[-1]
    assert (status["verdict"], status["flagged"]) == ("abnormal", before["flagged"] + 24)
    assert metrics["gric_ray_abnormal",] == metrics["gric_ray_detector_info", status["detector"]] == 1
    assert metrics["gric_ray_images_total", "flagged"] == status["flagged"]
    assert (metrics["gric_ray_requests_total", "200"], metrics["gric_ray_requests_total", "400"]) == (2, 1)


async def test_a_new_detector_is_taken_up_only_if_it_works_even_with_another_model(
    in_process, reference, images, tmp_path
):
    settings = Settings(model=models.dinov2(tmp_path / "model"), flag_camera_changes=True)
    other = gric_ray.fit(images / "id", out=tmp_path / "fit", settings=settings)
    reference.detector.save(folder := tmp_path / "detector")
    async with running(folder, out=tmp_path / "live") as rig:
        gone = replace(other, encoder=replace(other.encoder, model=str(tmp_path / "gone")))
        answers = []
        for spoil, message in [(lambda: gone.save(folder), "gone"), ((folder / "detector.json").unlink, "no detector")]:
            spoil()
            await rig.until(lambda status, message=message: message in "".join(status["problems"]))
            answers += (await rig.call(data=NORMAL[0]))[1]
        other.save(folder)
        await rig.until(lambda status: status["detector"] == fit_digest(other) and not status["problems"])
        answers += (await rig.call(data=NORMAL[0]))[1]
    assert [row["detector"] for row in answers] == [*[fit_digest(reference.detector)] * 2, fit_digest(other)]
    assert answers[2]["ood_score"] == pytest.approx(
        gric_ray.Scorer.load(other).score(NORMAL[0])["ood_score"][0].as_py()
    )
    assert services.logged(tmp_path / "live") == services.as_logged(answers)


async def test_an_image_that_kills_or_hangs_a_replica_fails_alone(reference, monkeypatch):
    deaths, release, decode = itertools.count(), threading.Event(), replica.decode_in_memory

    async def die(contents):
        if contents == STRAYS[0] or next(deaths) < 3:
            raise ActorDiedError

    monkeypatch.setattr(replica, "decode_in_memory", lambda *args: release.wait() if args[1] == b"!" else decode(*args))
    async with running(reference.folder, Settings(decode_timeout=2)) as rig:
        rig.before = die
        await rig.replica.check_health()
        _, rows = await rig.call(files=form(("a.png", one) for one in [*NORMAL[:3], STRAYS[0], b"!"]))
        release.set()
        with pytest.raises(GricRayError, match="hangs"):
            await rig.replica.check_health()
    causes = [row["error"] and row["error"].partition(":")[0] for row in rows]
    assert causes == [None, None, None, "crashed its encoder", "the image hangs its decoder"]


async def test_a_decoder_that_hangs_is_noticed_after_its_client_has_gone(reference, monkeypatch):
    started, release = threading.Event(), threading.Event()
    monkeypatch.setattr(replica, "decode_in_memory", lambda *_: started.set() or release.wait(60))
    async with running(reference.folder, Settings(decode_timeout=0.5)) as rig:
        request = asyncio.create_task(rig.call(data=b"!"))
        await rig.until(lambda _: started.is_set())
        request.cancel()
        await rig.until(lambda _: rig.replica._fault)
        release.set()
        with pytest.raises(GricRayError, match="hangs"):
            await rig.replica.check_health()


async def test_answers_wait_while_the_log_cannot_be_written_and_none_is_lost_silently(reference, tmp_path, monkeypatch):
    write, is_full = Journal.write, [True]

    def failing(*arguments):
        if is_full:
            raise StorageError("No space left on device")
        write(*arguments)

    monkeypatch.setattr(Journal, "write", failing)
    monkeypatch.setattr(recorder, "MAX_UNWRITTEN", 2)
    rig = Rig(ServiceOptions.of(reference.folder, Settings(), out=tmp_path))
    await rig.gateway.start()
    _, answers = await rig.call(files=form([("a.png", NORMAL[0])] * 2))
    await rig.until(lambda status: status["problems"] == ["The log cannot be written: No space left on device."])
    assert (await rig.call(data=NORMAL[0]))[0] == 503
    is_full.clear()
    await rig.until(lambda status: not status["problems"])
    is_full.append(True)
    await rig.call(data=NORMAL[0])
    with pytest.raises(StorageError, match=r"1 of the answers .* No space left"):
        await rig.gateway.close()
    gric_ray.history(tmp_path)
    assert services.logged(tmp_path) == services.as_logged(answers)
