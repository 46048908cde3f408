"""The order "most likely next" and the estimate of unseen strays, through the server's routes."""

import numpy as np
import pytest

import gric_ray
from gric_ray.data.rows import Batch
from gric_ray.results.decisions import read_log
from gric_ray.results.folder import ResultFolder
from gric_ray.results.images import ImageSet
from gric_ray.reviewing import image_scores, learned_order
from tests.support import data, folders


@pytest.fixture
def audit_with_strays(local_ray, tmp_path):
    """An audit of 600 stored embeddings in two files, of which 20 are strays that all differ."""
    normal, ids = data.blobs(600, d=64), [f"{'stray' if n < 20 else 'normal'}-{n}" for n in range(600)]
    features = np.vstack([np.random.default_rng(5).normal(1, 2, (20, 64)), normal.features[20:]]).astype(np.float32)
    rows = Batch.of(features, normal.labels, ids)
    for name, some in {"a": rows[:10], "b": rows[10:]}.items():
        data.write_embeddings(tmp_path / "source" / f"{name}.parquet", some)
    with folders.without_charts():
        return gric_ray.audit(tmp_path / "source", out=tmp_path / "audited").folder


def test_the_learned_order_finds_missed_strays_and_lists_each_image_once(scored):
    def first(**query):
        return reviewer.get("images", part="scores", set="day", **query)

    reviewer, seen = folders.Reviewer(scored), []
    fixed = gric_ray.Result(scored).scores("day")["id"].to_pylist()[:75]
    assert [row["id"] for row in first(order="learned")["images"]] == fixed[:60]
    assert reviewer.get("unseen", part="scores", set="day") == {"unseen": None}
    while len(seen) < 75:
        seen.append(first(order="learned", decision="none")["images"][0]["id"])
        reviewer.decide("scores", "day", {seen[-1]: "remove" if "stray" in seen[-1] else "keep"})
    assert str(seen).count("stray") >= 57 > str(fixed).count("stray") + 5
    assert reviewer.get("unseen", part="scores", set="day")["unseen"]["strays"] < 6

    listed, following = [], {}
    while following is not None:
        page = first(order="learned", **following)
        listed, following = listed + [row["id"] for row in page["images"]], page["next"]
    assert (len(listed), len(set(listed)), set(listed[-75:])) == (357, 357, set(seen))


def test_look_alikes_of_a_removed_stray_come_up_from_beyond_the_highest_scores(scored, monkeypatch):
    monkeypatch.setattr(learned_order, "POOL_BY_SCORE", 10)
    reviewer, fixed = folders.Reviewer(scored), gric_ray.Result(scored).scores("day")["id"].to_pylist()
    reviewer.decide("scores", "day", {id_: "remove" if "stray" in id_ else "keep" for id_ in fixed[:30]})
    found = [row["id"] for row in reviewer.get("images", part="scores", set="day", order="learned")["images"][:20]]
    assert len({id_ for id_ in found if "stray" in id_} - set(fixed[:50])) >= 5


def test_an_audit_learns_from_removed_strays_but_not_from_removed_copies(folder):
    def order():
        page = reviewer.get("images", part="audit", order="learned", decision="none")
        assert page["order"] == "learned"
        return [row["id"] for row in page["images"] if row["id"] != "red/twin.png"][:50]

    reviewer = folders.Reviewer(folder)
    reviewer.decide("audit", "train", {"blue/020.png": "keep"})
    before = order()
    reviewer.decide("audit", "train", {"red/twin.png": "remove"})
    assert order() == before
    reviewer.decide("audit", "train", {"green/020.png": "remove"})
    assert str(order()[:25]).count("green") > str(before[:25]).count("green") + 5


def test_a_run_of_removals_does_not_inflate_an_audits_estimate(audit_with_strays):
    reviewer = folders.Reviewer(audit_with_strays)
    reviewer.decide("audit", "data", {f"stray-{n}": "remove" for n in range(12)})
    reviewer.get("images", part="audit", order="learned")  # waits until the embeddings are read
    assert 4 <= reviewer.get("unseen", part="audit")["unseen"]["strays"] <= 24  # 8 are left


@pytest.mark.parametrize("most", [1000, 5])
def test_both_orders_describe_an_image_alike_also_past_the_limit_on_images(folder, monkeypatch, most):
    def rows(order):
        page = reviewer.get("images", part="audit", label="blue", order=order)
        assert page["order"] == order
        return {
            (row["set"], row["id"]): {key: row[key] for key in row.keys() - {"rank", "tie"}} for row in page["images"]
        }

    monkeypatch.setattr(image_scores, "MAX_IMAGES", most)
    reviewer = folders.Reviewer(folder)
    reviewer.decide("audit", "train", {"blue/020.png": "keep"})
    learned, fixed = rows("learned"), rows("score")
    assert len(learned) == min(most, len(fixed))
    assert learned == {key: fixed[key] for key in learned}


@pytest.mark.parametrize(("part", "name"), [("audit", "data"), ("scores", "id")])
def test_decisions_on_embeddings_get_their_fingerprints_without_a_search(audit_with_strays, tmp_path, part, name):
    root, ids = str(audit_with_strays), ["normal-30", "normal-599"]
    if part == "scores":
        gric_ray.fit(audit_with_strays, out=(root := str(tmp_path / "fit")))
    reviewer, result = folders.Reviewer(root), ResultFolder.open(root)
    reviewer.decide(part, name, {"normal-31": "keep"})
    assert reviewer.get("images", part=part, set=name, order="learned")["order"] == "learned"
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(ImageSet, "_vector_fingerprints")
        reviewer.decide(part, name, dict.fromkeys(ids, "remove"))
    stored = {row["id"]: row["fingerprints"] for row in read_log(result).rows.to_pylist()}
    assert stored == result.results[part][name].images.fingerprints([*ids, "normal-31"])
