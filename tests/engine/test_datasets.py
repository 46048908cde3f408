import numpy as np
import pyarrow as pa
import ray

import gric_ray
from tests.support import data
from tests.support.data import assert_same_scores


def collected(dataset):
    return pa.concat_tables(ray.get(dataset.to_arrow_refs())).sort_by("id")


def test_a_users_pipeline_fits_and_scores_as_a_job_does(reference, settings):
    trusted = [{"id": name, "label": name.split("/")[0], "image": png} for name, png in data.colours(30).items()]
    detector = gric_ray.fit_dataset(ray.data.from_items(trusted, override_num_blocks=5), settings=settings)
    new = [{"id": name, "image": png} for name, png in (data.strays(24) | {"bad.png": b"?"}).items()]
    dataset = ray.data.from_items(new, override_num_blocks=3).map(lambda row: row | {"mine": 1})
    scored = collected(gric_ray.score_dataset(detector, dataset))
    expected = reference.scores("new").drop_columns(["label", "q_value", "stray_group"])
    assert_same_scores(scored[:24].select(expected.column_names), expected)
    assert scored["mine"].to_pylist() == [1] * 25
    assert (scored["is_ood"][24].as_py(), scored["error"][24].as_py()[:12]) == (None, "not an image")
    assert ray.is_initialized()


def test_the_arrays_of_read_images_embed_as_the_files_do(reference, images, settings):
    dataset = ray.data.read_images(str(images / "new"), include_paths=True).rename_columns({"path": "id"})
    scored = collected(
        gric_ray.score_dataset(reference.detector, gric_ray.embed_dataset(dataset, settings=settings).materialize())
    )
    np.testing.assert_allclose(scored["ood_score"], reference.scores("new").sort_by("id")["ood_score"], rtol=1e-7)


def test_arrays_with_no_ids_are_altered_too(images, local_ray, settings):
    detector = gric_ray.fit_dataset(ray.data.read_images(str(images / "id/red")), settings=settings)
    assert len(detector.methods["fused"].rises) == len(detector.calibration["fused"]) > 25


def test_tensor_embeddings_with_no_ids_fit_alike_however_they_are_split(local_ray):
    features = data.blobs(200).features
    datasets = [ray.data.from_numpy(np.array_split(features, n)).rename_columns({"data": "embedding"}) for n in (1, 7)]
    whole, split = (gric_ray.fit_dataset(dataset) for dataset in datasets)
    np.testing.assert_allclose(whole.calibration["fused"], split.calibration["fused"])
    assert whole.fit_count == 200
