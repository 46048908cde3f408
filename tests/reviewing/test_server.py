import http.client
import json
import shutil
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest

import gric_ray
from gric_ray import Settings
from gric_ray.reviewing import paging
from tests.support import data, folders, processes

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def server(folder):
    with gric_ray.review(folder) as running:
        yield running


def ask(url, route, body=None, headers=None, **query):
    """The status, and the JSON or bytes."""
    address = urlsplit(url)
    connection = http.client.HTTPConnection(address.netloc)
    target = f"{route}?{address.query}&{urlencode({'part': 'audit'} | query)}"
    headers = {"Content-Type": "application/json"} | (headers or {})
    connection.request("GET" if body is None else "POST", target, body and json.dumps(body), headers)
    answer = connection.getresponse()
    return answer.status, json.load(answer) if answer.getheader("Content-Type") == "application/json" else answer.read()


def test_decisions_outlive_a_killed_server_and_a_rerun_and_then_teach(audited, folder, settings, tmp_path):
    said = [{"set": "train", "id": f"red/{data.MARKUP}0.png", "decision": "keep"}]
    said += [{"set": "train", "id": name, "decision": "remove"} for name in ("blue/020.png", "red/twin.png")]
    with processes.started([*processes.GRIC_RAY, "review", folder]) as process:
        url = process.stdout.readline().split()[-1]
        assert ask(url, "/api/decisions", said)[0] == 200
        process.kill()
    with gric_ray.review(folder) as server:
        sets = {name: record["source"] for name, record in audited.run["audits"].items()}
        taught = gric_ray.audit(sets, out=folder, settings=replace(settings, decisions=folder))
        assert [row["id"] for row in ask(server.url, "/api/images", decision="keep")[1]["images"]] == [said[0]["id"]]
    assert "3 decisions give 1 removed and 1 kept examples." in taught.run["notes"]
    before, after = (data.by_id(result.findings("train"), "stray_score") for result in (audited, taught))
    assert after[f"red/{data.MARKUP}1.png"] < before[f"red/{data.MARKUP}1.png"] - 0.5
    trusted = gric_ray.run(folder / "audit/set=train", out=tmp_path / "fit", settings=settings).scores("id")["id"]
    assert [row["id"] in trusted.to_pylist() for row in said] == [True, False, False]


def test_only_the_holder_of_the_token_is_served_and_only_what_the_result_lists(server, audited):
    url, image = server.url, {"set": "train", "id": "red/000.png"}
    assert urlsplit(url).hostname == "127.0.0.1"
    status, jpeg = ask(url, "/picture", **image)
    assert (status, jpeg[:2]) == (200, b"\xff\xd8")
    for route in ("/", "/page/main.js", "/api/images", "/picture"):
        assert [ask(bad, route, **image)[0] for bad in (url.partition("?")[0], f"{url}x")] == [403, 403]
    assert ask(url, "/api/images", headers={"Host": "example.org"})[0] == 400
    assert ask(url, "/api/decisions", [image | {"decision": "keep"}], {"Origin": "http://127.0.0.1:1"})[0] == 403
    unlisted = Path(audited.run["audits"]["test"]["source"], "red/100.png")
    for name in ("../test/red/100.png", str(unlisted), "blue/broken.png"):
        assert ask(url, "/picture", set="train", id=name)[0] == 404
    bad = [
        [image | {"decision": "burn"}],
        [image | {"decision": "relabel"}],
        [image | {"id": "x", "decision": "keep"}],
        {"a": 1},
    ]
    assert [ask(url, "/api/decisions", body)[0] for body in bad] == [400] * 4
    assert [ask(url, "/api/images", **{key: '"; --'})[0] for key in ("kind", "set", "column.x", "label")] == [
        400
    ] * 3 + [200]


def test_scores_are_reviewed_beside_their_trusted_images_in_any_folder(reference, images, s3, tmp_path):
    shard = data.write_tar(tmp_path / "new.tar.gz", data.strays(24))
    listed = tmp_path / "list.csv"
    listed.write_text("path,camera\n" + "".join(f"{images}/new/{n:03}.png,c{n % 3}\n" for n in range(24)))
    sets = {"tar": shard, "listed": listed, "stored": f"{reference.folder}/embeddings/set=new"}
    result = gric_ray.score(reference.folder, sets, out="s3://bucket/review", settings=Settings(keep_columns="camera"))
    with gric_ray.review(result.folder) as server:

        def get(route, **query):
            status, answer = ask(server.url, route, part="scores", **query)
            assert status == 200, answer
            return answer

        for name in sets:
            worst = get("/api/images", set=name)["images"][0]
            assert worst["id"] == result.scores(name)["id"][0].as_py()
            assert get("/picture", set=name, id=worst["id"])[:2] == b"\xff\xd8"
        beside = get("/api/beside", set="stored", id=worst["id"])
        assert (beside["title"], len(beside["images"])) == ("Nearest trusted images", 8)
        assert ask(server.url, "/picture", part="trusted", set="id", id=beside["images"][0]["id"])[0] == 200
        assert get("/api/choices")["columns"] == [["camera", ["c0", "c1", "c2"]]]
        assert get("/api/progress", **{"column.camera": "c1"})["images"] == 8
        assert len(get("/api/images", text="a lemon")["images"]) == 72


def test_a_search_by_content_filters_before_it_cuts(folder, monkeypatch):
    monkeypatch.setattr(paging, "MAX_FOUND", 5)
    query = {"part": "audit", "like_set": "train", "like": "red/010.png", "label": "blue"}
    assert [row["label"] for row in folders.Reviewer(folder).get("images", **query)["images"]] == ["blue"] * 5


def test_the_suggested_rate_flags_as_many_images_as_the_threshold_counts(scored):
    reviewer, query = folders.Reviewer(scored), {"part": "scores", "set": "day"}
    p_values = gric_ray.Result(scored).scores("day")["p_value"].to_numpy()
    for least in reviewer.get("threshold", **query)["stops"][::12]:
        found = reviewer.get("threshold", **query, least=repr(least))
        assert found["count"] == found["flagged_at_rate"] == (p_values <= found["rate"]).sum()


def test_the_trusted_neighbours_are_those_of_the_fit_or_else_the_page_says_so(reference, images, tmp_path):
    def beside():
        return folders.Reviewer(tmp_path / "out").get("beside", part="scores", set="new", id="000.png")

    fit = shutil.copytree(reference.folder, tmp_path / "fit")
    gric_ray.score(fit, {"new": images / "new"}, out=tmp_path / "out")
    trusted = [row["id"] for row in beside()["images"]]
    folders.Reviewer(fit).decide("scores", "id", dict.fromkeys(trusted, "remove"))
    assert [row["id"] for row in beside()["images"]] == trusted
    shutil.rmtree(fit)
    assert beside()["title"] == "Nearest images that are not flagged"
    assert beside()["note"].startswith("These are scored images, not trusted ones: ")
