"""Compares the audit with cleanlab and CleanVision, on collections with planted faults. Rates are in percent.

`embeddings` takes the shared folder, which holds data/embeddings and tools/. `images` takes folders written by its
tools/make_dirty_images.py, each with a classes.csv added.
"""

import argparse
import csv
import runpy
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import KFold, cross_val_predict
from tabulate import tabulate

import gric_ray
from benchmarks.suites import read, suites
from gric_ray.auditing.ensemble import FoldEnsemble
from gric_ray.data.rows import Batch, l2_normalise
from gric_ray.detection.fitting.priors import Priors


def cleanlab(rows):
    """Run cleanlab with out-of-fold probabilities, as its guide asks. Returns its Datalab and suggested labels."""
    from cleanlab import Datalab

    features, classes = l2_normalise(rows.features), np.unique(rows.labels)
    lab, probabilities = Datalab({"label": list(rows.labels)}, label_name="label", verbosity=0), None
    kinds = {"outlier": {}, "near_duplicate": {}}
    if len(classes) > 1:
        model, folds = LogisticRegression(C=100, max_iter=1000), KFold(5, shuffle=True, random_state=0)
        probabilities = cross_val_predict(model, features, rows.labels.astype(str), cv=folds, method="predict_proba")
        kinds["label"] = {}
    lab.find_issues(features=features, pred_probs=probabilities, issue_types=kinds)
    return lab, None if probabilities is None else classes[probabilities.argmax(axis=1)]


def embeddings(shared):
    dirty, table = runpy.run_path(str(shared / "tools/make_dirty_embeddings.py"))["dirty"], {}
    for suite in suites(shared / "data/embeddings"):
        for seed in range(3):
            given, truth = dirty(shared / "data/embeddings" / suite.name, seed)
            stray, wrong, true_label = (np.array(truth[c].to_pylist()) for c in ("stray", "wrong_label", "true_label"))
            rows = Batch.of(np.stack(given["embedding"].to_pylist()), given["label"].to_pylist())
            found = {}
            for inputs in ("names", "labels only", "neither"):
                some = Batch(np.arange(len(rows)), np.where(inputs == "neither", "", rows.labels), rows.features)
                priors = suite.priors if inputs == "names" else Priors()
                said = FoldEnsemble.fit(some, priors, gric_ray.Settings()).judge(some)
                found[f"gric-ray, {inputs}"] = said.stray_scores, said.label_scores, said.suggested
            lab, suggested = cleanlab(rows)
            issues = lab.get_issues()
            found["cleanlab"] = -issues["outlier_score"], -np.array(issues.get("label_score", np.nan)), suggested
            for name, (strays, labels, suggested) in found.items():
                figures = [average_precision_score(stray, strays), np.nan, np.nan]
                if wrong.any() and np.isfinite(labels).all():
                    figures[1] = average_precision_score(wrong[~stray], labels[~stray])
                    figures[2] = np.mean(suggested[wrong] == true_label[wrong])
                table.setdefault(name, []).append(figures)
    means = [[name, *100 * np.ma.masked_invalid(rows).mean(axis=0).filled(np.nan)] for name, rows in table.items()]
    return tabulate(means, ["", "strays, AP", "wrong labels, AP", "right suggestions"], "github", floatfmt=".1f")


def ours(folder):
    settings = gric_ray.Settings(classes=folder / "classes.csv")
    return gric_ray.audit(folder / "images", out=folder / "audit", settings=settings).findings().to_pylist()


def theirs(folder):
    """Run cleanlab and CleanVision, and return their results in the form of our findings.

    cleanlab reads the embeddings that `ours` stored. A duplicate counts if either tool finds it.
    """
    from cleanvision import Imagelab

    rows = read(folder / "audit/embeddings/set=data")
    lab, vision = cleanlab(rows)[0], Imagelab(str(folder / "images"), verbose=False)
    vision.find_issues(n_jobs=1, verbose=False)
    issues, seen = lab.get_issues(), vision.issues.rename(lambda path: str(Path(path).relative_to(folder / "images")))
    sets = [
        [rows.ids[n], *rows.ids[some]] for n, some in enumerate(lab.get_issues("near_duplicate")["near_duplicate_sets"])
    ]
    for kind in ("exact_duplicates", "near_duplicates"):
        sets += [[str(Path(p).relative_to(folder / "images")) for p in some] for some in vision.info[kind]["sets"]]
    groups = {}
    for some in (some for some in sets if len(some) > 1):
        joined = {groups.get(id_, id_) for id_ in some}
        groups = {id_: some[0] if group in joined else group for id_, group in groups.items()} | dict.fromkeys(
            some, some[0]
        )
    names = {"blank": "low_information", "dark": "dark", "overexposed": "light", "blurred": "blurry"}
    names |= {"tiny": "odd_size", "odd_shape": "odd_aspect_ratio"}
    return [
        {
            "id": id_,
            "is_stray": issues["is_outlier_issue"][n],
            "is_wrong_label": issues["is_label_issue"][n],
            "duplicate_group": groups.get(id_),
            "quality": [flag for flag, own in names.items() if seen[f"is_{own}_issue"][id_]],
        }
        for n, id_ in enumerate(rows.ids)
    ]


def images(*folders):
    table = []
    for folder in folders:
        with open(folder / "truth.csv") as file:
            truth = list(csv.DictReader(file))
        untouched = {row["id"] for row in truth if not row["fault"]} - {row["original"] for row in truth}
        for name, tool in {"gric-ray": ours, "cleanlab and CleanVision": theirs}.items():
            found, hits = {row["id"]: row for row in tool(folder.resolve())}, {}
            for row in sorted((row for row in truth if row["fault"]), key=lambda row: row["fault"]):
                own, group = found[row["id"]], found.get(row["original"], {}).get("duplicate_group")
                hit = {"copy": group and group == own["duplicate_group"], "quality": row["detail"] in own["quality"]}
                hits.setdefault(row["fault"], []).append(bool(hit.get(row["fault"], own.get(f"is_{row['fault']}"))))
            cells = {fault: f"{sum(some)} of {len(some)}" for fault, some in hits.items()}
            for column, keys in {
                "copy or quality": ("duplicate_group", "quality"),
                "stray or label": ("is_stray", "is_wrong_label"),
            }.items():
                cells[f"false: {column}"] = 100 * np.mean([any(found[id_][key] for key in keys) for id_ in untouched])
            table.append({"": folder.name, "tool": name} | cells)
    return tabulate(table, "keys", "github", floatfmt=".1f")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("embeddings", "images"))
    parser.add_argument("folders", type=Path, nargs="+")
    arguments = parser.parse_args()
    print({"embeddings": embeddings, "images": images}[arguments.kind](*arguments.folders))
