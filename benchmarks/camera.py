"""Measures, from images, how re-saving and exposure move the scores, and whether a verdict's `changes` names them.

Each benchmark is a folder with classes.csv and folders of images: fit, id_test, perhaps id_resaved, and OOD sets. The
days and the jobs' results go to a scratch folder, where a second run finds them. Figures are in percent.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

import gric_ray
from benchmarks.left_out import left_out, mean, show
from benchmarks.suites import read, suite_of
from gric_ray.data.decoding.file_measures import measure_file
from gric_ray.data.decoding.levels import Levels
from gric_ray.detection.evaluation.metrics import separation
from gric_ray.detection.verdicts.changes import FileSample
from gric_ray.engine.stages.altered_copies import CopyEmbedder
from gric_ray.results.altered_copies import read_altered_copies
from gric_ray.results.layout import FolderLayout

# Each day is id_test with one alteration: what is done to an image, its JPEG quality, and the causes to be named.
DAYS = {
    "id_resaved": (
        lambda image: image.resize((image.width * 3 // 4, image.height * 3 // 4)),
        60,
        {"size", "compression"},
    ),
    "id_darkened": (lambda image: ImageEnhance.Brightness(image).enhance(0.75), "keep", {"brightness"}),
    "id_blurred": (lambda image: image.filter(ImageFilter.GaussianBlur(1.5)), "keep", {"sharpness"}),
}
GRID = {"fitting.nuisance.COPIES_PER_DIRECTION": (50, 25, 12, 8), "methods.camera_tolerant.PENALTY": (0.1, 0.3, 1.0)}


def day_folder(folder, name, scratch):
    """Return the folder of an altered day, which is made unless the benchmark has it."""
    alter, quality, _ = DAYS[name]
    if (folder / name).exists():
        return folder / name
    for path in (folder / "id_test").rglob("*.jpg"):
        if not (target := scratch / name / path.relative_to(folder / "id_test")).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            image = Image.open(path)
            alter(image).save(target, **{"qtables": image.quantization} if quality == "keep" else {"quality": quality})
    return scratch / name


class Job:
    """A default job on one benchmark and its altered days, with the embeddings that it stored."""

    def __init__(self, folder, scratch):
        self.folders = {path.name: path for path in sorted(folder.glob("*/"))}
        self.folders |= {name: day_folder(folder, name, scratch) for name in DAYS}
        others, out = dict(self.folders), scratch / "out"
        trusted, normal = others.pop("fit"), others.pop("id_test")
        settings = gric_ray.Settings(classes=folder / "classes.csv")
        self.result = gric_ray.run(trusted, id_test=normal, score=others, out=out, settings=settings)
        sets = {name: read(out / f"embeddings/set={'id' if name == 'fit' else name}") for name in self.folders}
        self.suite = suite_of(folder, sets)
        self.copies = CopyEmbedder(read_altered_copies(FolderLayout(str(out.resolve()))), lambda _: {})


def tolerance(jobs, *, tolerates=True, adapts=False):
    """Yield the AUROC against id_test of each altered day, for which 50 is ideal, and of the strays."""
    for job in jobs:
        for inputs in ("names", "labels only"):
            detector = job.suite.fit(inputs=inputs, make_copies=job.copies if tolerates else None)
            tables = {
                name: detector.score(rows.features) for name, rows in (job.suite.normal | job.suite.strays).items()
            }
            normal = tables["id_test"]["ood_score"].to_numpy()
            auroc = {name: 100 * separation(normal, t["ood_score"].to_numpy())["auroc"] for name, t in tables.items()}
            row = {"suite": job.suite.name, "inputs": inputs} | {name[3:]: auroc[name] for name in DAYS}
            if adapts:
                days = (detector.judge(job.suite.normal[name].features, adapt=True)[0] for name in list(DAYS)[:2])
                row |= {
                    "resaved or darkened, flagged with --adapt": 100 * np.mean([np.mean(day["is_ood"]) for day in days])
                }
            row |= {"strays": np.mean([auroc[name] for name in job.suite.strays])}
            yield row | {f"{name} flagged": 100 * np.mean(tables[name]["is_ood"]) for name in ("id_test", "id_resaved")}


def changes(job, draws=100):
    """Yield the share of untouched days with no `changes`, and of altered ones with their causes, or only those."""
    files = {
        name: [measure_file(path.read_bytes(), 10**8, Levels()) for path in sorted(job.folders[name].rglob("*.jpg"))]
        for name in ("id_test", *DAYS)
    }
    trusted, random = job.result.detector.trusted_files, np.random.default_rng(0)
    for size in (30, 100):
        row = {"suite": job.suite.name, "images": size}
        for name, measures in files.items():
            days = (
                FileSample.of([measures[at] for at in random.permutation(len(measures))[:size]]) for _ in range(draws)
            )
            found = [{change.measure for change in day.changes_since(trusted)} for day in days]
            if name in DAYS:
                row[name[3:]] = 100 * np.mean([named >= DAYS[name][2] for named in found])
                row[f"{name[3:]}, only"] = 100 * np.mean([named == DAYS[name][2] for named in found])
            else:
                row["untouched"] = 100 * np.mean([not named for named in found])
        yield row


def loss(rows):
    """A point of AUROC on strays counts as much as four on the days that should be tolerated."""
    return (mean(rows, "resaved") + mean(rows, "darkened")) / 2 - 4 * mean(rows, "strays")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--scratch", type=Path, required=True)
    parser.add_argument(
        "--left-out", action="store_true", help="also choose the constants with each benchmark left out"
    )
    arguments = parser.parse_args()
    jobs = [Job(folder, arguments.scratch / folder.name) for folder in arguments.folders]
    show("With --flag-camera-changes", list(tolerance(jobs, tolerates=False)))
    show("By default", list(tolerance(jobs, adapts=True)))
    show("Changes", [row for job in jobs for row in changes(job)])
    if arguments.left_out:
        show("Constants chosen on the other benchmarks", left_out(GRID, lambda: tolerance(jobs), loss))


if __name__ == "__main__":
    main()
