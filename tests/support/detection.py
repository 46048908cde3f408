"""Generated detection data sets: coloured squares on a grey ground, annotated in each format."""

import json
from dataclasses import replace

import numpy as np
from PIL import ImageDraw

import gric_ray
from gric_ray.data.sources.layouts import LabelOptions
from gric_ray.reviewing.routes import application
from gric_ray.reviewing.session import ReviewSession
from tests.support import data

SIZE = WIDTH, HEIGHT = 200, 160
NAMES = list(data.COLOURS)


def squares(seed):
    """Return a PNG, and its objects as (class number, (left, top, right, bottom)) in pixels."""
    random, image, objects = np.random.default_rng(seed), data.scene(seed, size=SIZE), []
    for cell in random.permutation(4)[:2].tolist():
        width, height = random.integers(36, 60, 2).tolist()
        left, top = (
            random.integers(4, (96 - width, 76 - height)) + np.array([cell % 2 * 100, cell // 2 * 80])
        ).tolist()
        objects.append((int(random.integers(3)), (left, top, left + width, top + height)))
        ImageDraw.Draw(image).rectangle((left, top, left + width - 1, top + height - 1), NAMES[objects[-1][0]])
    return data.encoded(image), objects


def shares(box):
    return [value / side for value, side in zip(box, SIZE * 2, strict=True)]


def yolo_text(objects):
    rows = ((number, *shares(box)) for number, box in objects)
    return "".join(f"{n} {(a + c) / 2:g} {(b + d) / 2:g} {c - a:g} {d - b:g}\n" for n, a, b, c, d in rows).encode()


def voc_text(name, objects):
    boxes = "".join(
        f"<object><name>{NAMES[n]}</name><pose>Left</pose><bndbox><xmin>{a + 1}</xmin><ymin>{b + 1}</ymin>"
        f"<xmax>{c}</xmax><ymax>{d}</ymax></bndbox></object>"
        for n, (a, b, c, d) in objects
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation><!-- drawn twice --><filename>{name}</filename>{size}{boxes}</annotation>".encode()


def coco_record(objects_by_name):
    images = [
        {"id": 3 * n + 1, "file_name": name, "width": WIDTH, "height": HEIGHT} for n, name in enumerate(objects_by_name)
    ]
    pairs = [(image, *one) for image in images for one in objects_by_name[image["file_name"]]]
    annotations = [
        {"id": 2 * at + 5, "image_id": image["id"], "category_id": 7 * n + 2, "iscrowd": 0}
        | {"bbox": [a, b, c - a, d - b], "area": (c - a) * (d - b), "segmentation": [[a, b, c, b, c, d, a, d]]}
        for at, (image, n, (a, b, c, d)) in enumerate(pairs)
    ]
    categories = [{"id": 7 * n + 2, "name": name} for n, name in enumerate(NAMES)]
    return {
        "licenses": [{"id": 1, "name": "MIT"}],
        "images": images,
        "annotations": annotations,
        "categories": categories,
    }


def metadata_rows(objects_by_name):
    return [
        {"file_name": name}
        | {
            "objects": {
                "bbox": [[a, b, c - a, d - b] for _, (a, b, c, d) in some],
                "category": [NAMES[n] for n, _ in some],
            }
        }
        for name, some in objects_by_name.items()
    ]


def files_of(format, scenes, split=""):
    """{relative path: bytes} of a data set. `scenes` has each image's PNG and objects, by its stem."""
    inner, objects = f"{split}/".lstrip("/"), {f"{stem}.png": some for stem, (_, some) in scenes.items()}
    folder = {"yolo": f"images/{inner}", "voc": f"JPEGImages/{inner}"}.get(format, inner or "images/")
    files = {f"{folder}{stem}.png": png for stem, (png, _) in scenes.items()}
    if format == "yolo":
        labels = {f"labels/{inner}{name[:-4]}.txt": yolo_text(some) for name, some in objects.items()}
        return files | labels | {"data.yaml": f"train: images\nnc: 3\nnames: {NAMES}\n".encode()}
    if format == "voc":
        return files | {f"Annotations/{inner}{name[:-4]}.xml": voc_text(name, some) for name, some in objects.items()}
    if format == "coco":
        return files | {f"annotations/instances_{split or 'all'}.json": json.dumps(coco_record(objects)).encode()}
    return files | {
        f"{folder}metadata.jsonl": "".join(f"{json.dumps(row)}\n" for row in metadata_rows(objects)).encode()
    }


def with_faults(count=48):
    """Scenes, of which the first seven have one fault each, in their first object."""
    scenes = {f"{n:03}": squares(n) for n in range(count)}
    missing, wrong, misplaced, spurious, doubled, outside, empty = (some for _, some in list(scenes.values())[:7])
    del missing[0]
    wrong[0] = ((wrong[0][0] + 1) % 3, wrong[0][1])
    left, top, right, bottom = misplaced[0][1]
    shift = (right - left) // 2 * (1 if left < 100 else -1)
    misplaced[0] = (misplaced[0][0], (left + shift, top, right + shift, bottom))
    free = next(c for c in range(4) if all((box[0] // 100, box[1] // 80) != (c % 2, c // 2) for _, box in spurious))
    spurious.insert(0, (0, (free % 2 * 100 + 30, free // 2 * 80 + 20, free % 2 * 100 + 70, free // 2 * 80 + 60)))
    doubled.append(doubled[0])
    outside.insert(0, (0, (210, 20, 250, 60)))
    empty.insert(0, (0, (50, 20, 50, 60)))
    return scenes


def audit(sources, out, settings, **changes):
    return gric_ray.audit(sources, out=out, settings=replace(settings, boxes=True, **changes))


def boxes_in(source):
    """{id: [(label, corners in pixels)]} as a box audit would list them."""
    found = data.discover(source, options=LabelOptions(boxes=True))
    return {
        row["id"]: [
            (
                box["label"],
                box["corners"] and tuple(round(v * side) for v, side in zip(box["corners"], SIZE * 2, strict=True)),
            )
            for box in row["boxes"] or ()
        ]
        for index in found.unsaved.values()
        for row in index.items.to_pylist()
    }


def named(objects):
    return [(NAMES[number], box) for number, box in objects]


class BoxReviewer:
    """Calls the box review's routes, as its page does."""

    def __init__(self, folder):
        self.client = application(ReviewSession(str(folder)), "token").test_client()

    def get(self, route, **query):
        answer = self.client.get(f"/api/boxes/{route}", query_string=query | {"token": "token"})
        assert answer.status_code == 200, answer.json
        return answer.json

    def post(self, box, decision, **more):
        body = {key: box[key] for key in ("set", "id", "key")} | {"decision": decision} | more
        return self.client.post("/api/boxes/decisions?token=token", json=body)

    def decide(self, box, decision, **more):
        answer = self.post(box, decision, **more)
        assert answer.status_code == 200, answer.json
        return answer.json
