"""Times a large audit, its review page, and many days of daily scoring, on generated embeddings."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from playwright.sync_api import sync_playwright

import gric_ray
from benchmarks import inputs
from benchmarks.scale import ROWS_A_FILE, made, watch
from gric_ray.data.embeddings.columns import embedding_array
from gric_ray.data.rows import l2_normalise
from gric_ray.engine.cluster.session import environment, session

CLASSES, DIMENSIONS, COPY_EVERY = 1000, 768, 100
CHECKOUT = Path(__file__).parents[1]


def embeddings(count, seed):
    """Generate labels and embeddings with a realistic, decaying spectrum. Nearest neighbours have cosine near 0.85."""
    world, random = np.random.default_rng(0), np.random.default_rng([1, seed])
    scales = (np.arange(1, DIMENSIONS + 1) ** -0.5).astype(np.float32)
    centres, labels = (
        (world.normal(size=(CLASSES, DIMENSIONS)) * scales).astype(np.float32),
        random.integers(CLASSES, size=count),
    )
    return labels, 0.15 + centres[labels] + 0.8 * scales * random.standard_normal((count, DIMENSIONS), np.float32)


def write(path, ids, labels, vectors):
    pq.write_table(
        pa.table({"id": ids, "label": labels, "embedding": embedding_array(vectors)}), path, use_dictionary=False
    )


def write_collection(folder, rows):
    """Write embeddings as Parquet. One row in a hundred gets a near-duplicate at cosine 0.99, in a separate file."""
    random = np.random.default_rng(2)
    for first in range(0, rows, ROWS_A_FILE):
        labels, vectors = embeddings(min(ROWS_A_FILE, rows - first), first)
        ids = [f"{first + row:09}" for row in range(len(labels))]
        write(folder / f"{first:09}.parquet", ids, labels, vectors)
        copies = l2_normalise(vectors[::COPY_EVERY]) + 0.142 * l2_normalise(
            random.normal(size=vectors[::COPY_EVERY].shape)
        )
        write(
            folder / f"copies-{first:09}.parquet",
            [f"copy-{i}" for i in ids[::COPY_EVERY]],
            labels[::COPY_EVERY],
            copies,
        )


def audit(data, rows):
    source, out = made(data / f"collection-{rows}", lambda to: write_collection(to, rows)), data / f"audit-{rows}"
    _, seconds, peaks = watch(["audit", source, "--out", out], CHECKOUT)
    table = pq.read_table(out / "audit/set=data", columns=["id", "duplicate_group"]).drop_null()
    groups = dict(zip(*table.to_pydict().values(), strict=True))
    found = sum(groups.get(id_.removeprefix("copy-")) == group for id_, group in groups.items() if "copy" in id_)
    timings = {stage: round(spent) for stage, spent in gric_ray.Result(out).run["timings"].items()}
    print(f"{rows:,} rows: {seconds:.0f} s {timings}; MB { ({role: round(mb) for role, mb in peaks.items()}) }")
    print(f"  {100 * COPY_EVERY * found / rows:.1f}% of the copies found; {len(groups) - 2 * found} other rows grouped")


# The page keeps the time itself, since driving a browser adds tens of milliseconds to each step.
STOPWATCH = """() => {
  let pressed;
  addEventListener("keydown", (event) => { [pressed, window.spent] = [event.timeStamp, 0]; }, { capture: true });
  new MutationObserver(() => { window.spent ||= performance.now() - pressed; })
    .observe(document.getElementById("grid"), { childList: true });
}"""


def time_decisions(page, count=200):
    """Time from a key press until the new order's cards are in the page, once the server has read the embeddings."""
    page.evaluate(STOPWATCH)
    spent, started = [], time.time()
    while len(spent) <= count:  # the first has waited for the embeddings
        image = page.locator("#grid .current").evaluate("card => card.image")
        keeps = not image["is_duplicate"] if image["duplicate_group"] else len(spent) % 2  # so that nothing is asked
        with page.expect_response("**/api/images?*") as answer:
            page.keyboard.press("rk"[keeps])
        time.sleep(0.5)  # a quick reviewer
        if answer.value.json()["order"] == "learned":
            if not spent:
                print(f"the learned order starts {time.time() - started:.0f} s after the first decision")
            spent.append(page.wait_for_function("() => window.spent").json_value())
    return "median {:.0f} ms, 95% within {:.0f}, at most {:.0f}".format(*np.percentile(spent[1:], [50, 95, 100]))


def review(data, rows):
    """Time the review server and its page, on the result that `audit` wrote for the same number of rows."""
    started, command = time.time(), [sys.executable, "-m", "gric_ray", "review", data / f"audit-{rows}"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            url = server.stdout.readline().split()[-1]
            print(f"the server starts in {time.time() - started:.1f} s")
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            started = time.time()
            page.goto(url)
            page.wait_for_selector("#grid .card")
            print(f"first screen in {time.time() - started:.2f} s")
            page.wait_for_load_state("networkidle")

            def timed(route, **query):
                since = time.time()
                with urllib.request.urlopen(url.replace("?", f"api/{route}?{urlencode(query)}&part=audit&")) as answer:
                    return json.load(answer), time.time() - since

            for query in ({}, {"kind": "duplicate"}, {"decision": "none"}, {"label": "7"}, {"name": "123"}):
                following, seconds = {}, []
                while following is not None and len(seconds) < 20:
                    answer, spent = timed("images", **query, **following)
                    following, seconds = answer["next"], [*seconds, spent]
                print(
                    f"a page of {query}: median {1000 * np.median(seconds):.0f} ms, at most {1000 * max(seconds):.0f}"
                )
            print(f"a decision to the new order: {time_decisions(page)}")
            print(f"more like this in {timed('images', like='000000007', like_set='data')[1]:.1f} s")
            print("peak", Path(f"/proc/{server.pid}/status").read_text().split("VmHWM:")[1].split()[0], "kB")
        finally:
            server.kill()


def days(data, count):
    """Time `count` days of scoring into one folder. Each day has 500 rows, of which a tenth are strays."""
    with tempfile.TemporaryDirectory(dir=data) as folder, environment(None), session(None):
        seconds = []
        for day in range(count + 1):
            labels, vectors = embeddings(500 if day else 3000, day)
            vectors[: 50 * bool(day), :] = vectors[: 50 * bool(day), ::-1]
            write(path := f"{folder}/{day}.parquet", range(len(labels)), labels, vectors)
            since, settings = time.time(), gric_ray.Settings(date=np.datetime64("2026-01-01") + day - 1)
            if day:
                gric_ray.score(f"{folder}/fit", {f"day{day}": path}, out=f"{folder}/daily", settings=settings)
            else:
                gric_ray.fit(path, out=f"{folder}/fit")
            seconds.append(time.time() - since)
    print(
        f"days 2 to 6: {np.median(seconds[2:7]):.2f} s each; the last five of {count}: {np.median(seconds[-5:]):.2f} s"
    )


if __name__ == "__main__":
    steps = {step.__name__: step for step in (audit, review, days)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("counts", type=int, nargs="+", help="of rows, or of days")
    parser.add_argument("--data", type=Path, required=True, help="a folder for the generated inputs")
    arguments = parser.parse_args()
    arguments.data.mkdir(exist_ok=True)
    print(inputs.hardware())
    for count in arguments.counts:
        steps[arguments.step](arguments.data.resolve(), count)
