from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from sklearn.covariance import OAS
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score

from gric_ray import Detector, InputError, Settings
from gric_ray.data.rows import Batch, l2_normalise
from gric_ray.detection.fitting.coreset import coreset
from gric_ray.detection.fitting.features import Features
from gric_ray.detection.fitting.priors import Head, Priors
from gric_ray.detection.methods import METHODS
from gric_ray.detection.training import fit_detector
from tests.support.data import blob_priors, blobs

ROWS, NEW, TEXT = blobs(400), blobs(40, 1, world=1), blob_priors()
HEAD = Head(np.random.default_rng(3).normal(size=(4, 16)) / 3, np.random.default_rng(4).normal(size=4))
CLASSIFIER = Priors(unit_length=False, head=HEAD, labels=TEXT.labels)
FROM_EMBEDDINGS = [name for name in METHODS if name not in ("odin", "patch_knn")]


def fitted(names, priors, rows=ROWS, **settings):
    return fit_detector(rows, priors, Settings(detectors=names, **settings), calibration=blobs(50, 2)).detector


def scores(name, priors, rows=ROWS, new=NEW, **settings):
    return fitted([name], priors, rows, **settings).score(new.features)["ood_score"].to_numpy()


def classifier_formulas():
    x, h = ROWS.features.astype(np.float64), NEW.features.astype(np.float64)
    mean, ceiling = x.mean(axis=0), np.percentile(x, 90)

    def energy(h, weight=HEAD.weight):
        return -logsumexp(h @ weight.T + HEAD.bias, axis=1)

    def error(h):
        pca = PCA(0.95).fit(x)
        return np.linalg.norm(h - pca.inverse_transform(pca.transform(h)), axis=1) / np.linalg.norm(h, axis=1)

    def class_geometry(x):
        means = {label: x[ROWS.labels == label].mean(axis=0) for label in set(ROWS.labels)}
        precision = OAS(assume_centered=True).fit(x - [means[label] for label in ROWS.labels]).precision_
        return np.array(list(means.values())), precision

    def mahalanobis(x, h):
        means, precision = class_geometry(x)
        return cdist(h, means, "mahalanobis", VI=precision).min(axis=1) ** 2

    means, precision = class_geometry(x)
    root = np.linalg.cholesky(precision)
    sparse = np.where(HEAD.weight * mean > np.percentile(HEAD.weight * mean, 90), HEAD.weight, 0)
    origin = -np.linalg.pinv(HEAD.weight) @ HEAD.bias
    minor = np.linalg.svd(x - origin)[2][8:].T
    alpha = HEAD.logits(x).max(axis=1).mean() / np.linalg.norm((x - origin) @ minor, axis=1).mean()
    return {
        "msp": -softmax(HEAD.logits(h), axis=1).max(axis=1),
        "maxlogit": -HEAD.logits(h).max(axis=1),
        "energy": energy(h),
        "react": energy(h.clip(max=ceiling)),
        "bats": energy(h.clip(mean - 1.05 * x.std(axis=0), mean + 1.05 * x.std(axis=0))),
        "dice": energy(h, sparse),
        "dice_react": energy(h.clip(max=ceiling), sparse),
        "vim": alpha * np.linalg.norm((h - origin) @ minor, axis=1) + energy(h),
        "pca": error(h),
        "pca_energy": (1 - error(h)) * energy(h),
        "pca_react": (1 - error(h.clip(max=ceiling))) * energy(h.clip(max=ceiling)),
        "mahalanobis": mahalanobis(x, h),
        "mahalanobis_unit": mahalanobis(l2_normalise(x), l2_normalise(h)),
        "whitened_cosine": cdist((h - mean) @ root, (means - mean) @ root, "cosine").min(axis=1) - 1,
        "knn": np.sort(cdist(h, x, "cosine"), axis=1)[:, 1],
        "centred_knn": np.sort(cdist(h - mean, x - mean, "cosine"), axis=1)[:, :5].mean(axis=1),
    }


@pytest.mark.parametrize(
    ("name", "expected"), classifier_formulas().items(), ids=lambda v: v if isinstance(v, str) else ""
)
def test_a_detector_equals_its_formula(name, expected):
    np.testing.assert_allclose(scores(name, CLASSIFIER), expected, rtol=1e-6, atol=1e-6)


def test_the_text_detectors_equal_their_formulas():
    h, x, detector = l2_normalise(NEW.features), l2_normalise(ROWS.features), fitted(["gric"], TEXT, k=3)
    masked = h.copy()
    masked[:, detector.mask.coordinates] = 0
    unlike = TEXT.lexicon[np.argsort(np.quantile(TEXT.lexicon @ TEXT.plain.T, 0.95, axis=1))[:30]]
    prompts = np.vstack([TEXT.plain, TEXT.informative])
    losers = np.array([w for w in TEXT.lexicon if np.mean(x @ w > (x @ prompts.T).max(axis=1)) <= 0.01])
    expected = {
        "mcm": -softmax(h @ TEXT.plain.T / 2, axis=1).max(axis=1),
        "mcm_informative": -softmax(h @ TEXT.informative.T / 2, axis=1).max(axis=1),
        "gric": -softmax(l2_normalise(masked) @ TEXT.informative.T / 2, axis=1).max(axis=1),
        "neglabel": softmax(h @ np.vstack([unlike, TEXT.plain]).T / 0.01, axis=1)[:, :30].sum(axis=1),
        "negative_words": logsumexp(h @ losers.T / 0.01, axis=1) - logsumexp(h @ prompts.T / 0.01, axis=1),
    }
    candidates = np.sort(h @ TEXT.lexicon.T, axis=1)[:, -35:]
    expected["zoc"] = softmax(np.hstack([candidates, h @ TEXT.plain.T]) / 0.01, axis=1)[:, :35].sum(axis=1)
    for name, values in expected.items():
        np.testing.assert_allclose(scores(name, TEXT, k=3, temperature=2.0), values, rtol=1e-9, err_msg=name)
    new, trusted = (np.sqrt(softmax(rows @ TEXT.lexicon.T / 0.01, axis=1)) for rows in (h, x))
    overlaps = np.sort(new @ trusted.T, axis=1)[:, -3:]
    np.testing.assert_allclose(scores("word_knn", TEXT), -np.log(overlaps.mean(axis=1)), atol=1e-4)
    predicted = [TEXT.labels[row] for row in (h @ TEXT.informative.T).argmax(axis=1)]
    assert detector.score(NEW.features)["predicted_label"].to_pylist() == predicted


@pytest.mark.parametrize("name", ["mos", "logitnorm"])
def test_a_trained_head_learns_the_classes(name):
    method, test = fitted([name], Priors()).methods[name], blobs(200, 5)
    assert (
        np.mean(np.unique(ROWS.labels)[method.head.logits(l2_normalise(test.features)).argmax(axis=1)] == test.labels)
        > 0.97
    )
    both = Batch.concatenate([test, NEW])
    assert roc_auc_score(np.arange(240) >= 200, scores(name, Priors(), new=both)) > 0.85


def test_mos_groups_classes_by_superclass():
    priors = replace(TEXT, superclasses=("fruit", "tool", "tool", "fruit"))
    assert fitted(["mos"], priors).methods["mos"].groups.tolist() == [0, 1, 1, 0]


def test_the_coreset_keeps_rare_rows():
    random = np.random.default_rng(0)
    rows = np.vstack([random.normal(size=8) + random.normal(size=(5000, 8)) / 100, random.normal(size=(20, 8))])
    chosen = coreset(rows, 300)
    assert (len(set(chosen)), set(range(5000, 5020)) - set(chosen)) == (300, set())


def test_the_closed_form_of_gradnorm_equals_autograd():
    expected = []
    for h in torch.tensor(NEW.features, dtype=torch.float64):
        weight = torch.tensor(HEAD.weight, requires_grad=True)
        (-(weight @ h + torch.tensor(HEAD.bias)).log_softmax(dim=0).sum()).backward()
        expected.append(-weight.grad.abs().sum().item())
    np.testing.assert_allclose(scores("gradnorm", CLASSIFIER), expected, rtol=1e-9)


@pytest.mark.parametrize("priors", [TEXT, CLASSIFIER], ids=["text", "classifier"])
@pytest.mark.parametrize("name", ["mahalanobis", "react", "pca_energy", "knn", "fused"])
def test_masking_in_front_equals_fitting_on_masked_features(name, priors):
    visible = np.ones(16, np.float32)
    visible[fitted([name], priors, k=4).mask.coordinates] = 0
    by_hand = scores(name, priors, *(rows.with_features(rows.features * visible) for rows in (ROWS, NEW)))
    slack = 3e-2 if name == "fused" else 1e-6  # it standardises over folds, which are drawn from the vectors
    np.testing.assert_allclose(scores(f"{name}+gm", priors, k=4), by_hand, rtol=slack, atol=1e-6)


def test_each_image_is_scored_on_its_own_whatever_its_length():
    detector = fitted(["all"], TEXT)
    together = detector.score(NEW.features)
    assert list(detector.methods) == FROM_EMBEDDINGS
    for row in range(5):
        assert detector.score(4 * NEW.features[row : row + 1]).to_pylist()[0] == pytest.approx(
            together.to_pylist()[row]
        )


@pytest.mark.parametrize("priors", [TEXT, CLASSIFIER], ids=["text", "classifier"])
def test_sharing_products_changes_no_score(priors):
    detector, h = fitted(["all", "mahalanobis+gm", "fused+gm"], priors), priors.prepare(NEW.features)
    for name, together in detector.method_scores(NEW.features).items():
        np.testing.assert_array_equal(together, detector.methods[name].score(h), err_msg=name)


@pytest.mark.parametrize(
    "rows",
    [*(ROWS[:count] for count in (3, 8, 20, 120)), Batch.of(ROWS.features, ["stray"] + ["usual"] * 399)],
    ids=len,
)
def test_no_score_depends_on_the_order_of_the_trusted_images(rows):
    forward, backward = (fitted(["all"], TEXT, some).method_scores(NEW.features) for some in (rows, rows[::-1]))
    for name, expected in forward.items():
        np.testing.assert_allclose(backward[name], expected, rtol=1e-6, atol=1e-8, err_msg=name)


def test_detectors_whiten_a_batch_once_also_when_loaded(tmp_path):
    detector = fitted(["mahalanobis", "whitened_cosine"], TEXT)
    detector.save(tmp_path)
    for methods in (detector.methods, Detector.load(tmp_path).methods):
        features = Features(l2_normalise(NEW.features))
        first, second = (method.whiten(features)[0] for method in methods.values())
        assert first is second


@pytest.mark.parametrize("priors", [TEXT, CLASSIFIER, Priors()], ids=["text", "classifier", "nothing"])
@pytest.mark.parametrize(
    "rows",
    [
        ROWS[:2],
        ROWS[:7],
        Batch.of(np.tile(ROWS.features[0], (30, 1)), ROWS.labels[:30]),
        Batch.of(np.tile(ROWS.features[:3], (20, 1))),
        ROWS.with_features(ROWS.features * (np.arange(16) < 4)),
        Batch.of(ROWS.features[:30], range(30)),
    ],
    ids=["two images", "fewer than dimensions", "one image repeated", "duplicates", "constant", "one image a class"],
)
def test_degenerate_trusted_sets_give_finite_scores(rows, priors):
    table = fit_detector(rows, priors, Settings(detectors="all")).detector.score(NEW.features)
    assert all(np.isfinite(table[name]).all() for name in table.column_names[1:])


@pytest.mark.parametrize("priors", [TEXT, CLASSIFIER, Priors()], ids=["text", "classifier", "nothing"])
@pytest.mark.parametrize("rows", [ROWS, Batch.of(ROWS.features)], ids=["labelled", "unlabelled"])
def test_fused_uses_whatever_it_is_given(rows, priors):
    both = Batch.concatenate([blobs(40, 5), NEW])
    assert roc_auc_score(np.arange(80) >= 40, scores("fused", priors, rows, both)) > 0.97


def test_without_names_the_predicted_label_is_the_nearest_class():
    test = blobs(100, 5)
    for priors in (Priors(), replace(CLASSIFIER, labels=tuple("wxyz"))):
        assert fitted(["pca"], priors).score(test.features)["predicted_label"].to_pylist() == list(test.labels)


def test_defaults_are_left_out_with_a_note_and_requests_are_refused():
    fit = fit_detector(ROWS, Priors(), Settings())
    assert list(fit.detector.methods) == ["fused", "mahalanobis"]
    assert fit.notes[0].endswith("gric, mcm.")
    assert "odin" in fit_detector(ROWS, TEXT, Settings(detectors="all")).notes[0]
    for name, message in {"gric": "gric needs two or more class names", "nope": "unknown detector 'nope'"}.items():
        with pytest.raises(InputError, match=message):
            fitted([name], Priors())


def test_embeddings_of_another_shape_or_with_nan_are_refused():
    detector = fitted(["pca"], Priors())
    for bad in (np.ones((2, 15)), np.ones(16), np.full((1, 16), np.nan)):
        with pytest.raises(InputError):
            detector.score(bad)
    assert len(detector.score(np.ones((0, 16)))) == 0
