"""Saved detectors refer to classes and fields by name, so renaming or removing one breaks users' files."""

import dataclasses

from gric_ray.detection.detector import STORED_TYPES
from gric_ray.io.serialisation import stored_name

# Only add to this. To rename something in the code, keep its stored name: see `stored_name`.
STORED = {
    "Bats": "head low high",
    "CameraTolerant": "inner nuisance scale rises points weights",
    "CentredKnn": "mean bank k",
    "ClassCosine": "mean whitening directions",
    "ClassScores": "labels classes scores",
    "Detector": (
        "methods calibration false_alarm_rate mask unit_length fit_count labeller "
        "encoder prompts lexicon class_scores reference trusted_files"
    ),
    "Dice": "head",
    "DiceReact": "head ceiling",
    "EncoderSpec": (
        "model revision fingerprint has_text dimensions preprocessing precision levels recipe float_layers decoding "
        "for_boxes"
    ),
    "Energy": "head",
    "FileSample": "formats numbers",
    "Fused": "parts weights centres spreads on_sphere",
    "GradNorm": "head",
    "Gric": "mask matching",
    "Head": "weight bias",
    "Knn": "bank k",
    "Labeller": "labels head",
    "Lessons": "removed kept",
    "Levels": "windows bands given",
    "Lexicon": "words embeddings",
    "LocalCosine": "mean whitening directions",
    "LogitNorm": "head",
    "Mahalanobis": "mean whitening centres",
    "MahalanobisLog": "mean whitening centres",
    "MahalanobisUnit": "mean whitening centres",
    "Mask": "coordinates spectrum",
    "Masked": "mask renormalise inner",
    "MaxLogit": "head",
    "Mcm": "prompts temperature",
    "McmInformative": "prompts temperature",
    "Mos": "head labels groups",
    "Msp": "head",
    "NegLabel": "prompts negatives",
    "NegativeWords": "prompts negatives",
    "Nuisance": "mean directions low high",
    "Odin": "head temperature epsilon",
    "PatchKnn": "bank folds",
    "Pca": "mean axes",
    "PcaEnergy": "pca head",
    "PcaReact": "fusion ceiling",
    "Preprocessing": "size shortest_edge crop rounds_crop resample mean std patch",
    "Prompt": "label name superclass plain informative",
    "Pull": "mean whitening points weights centre spread strength",
    "React": "head ceiling",
    "Reference": "mean whitening embeddings scores folds units nuisance",
    "ScoreScale": "is_positive deviation centre",
    "Taught": "inner lessons kept_excess pull deviation is_positive",
    "Vim": "head origin residual_axes alpha",
    "WhitenedCosine": "mean whitening centres",
    "Whitening": "vectors damping scale",
    "WordKnn": "words bank",
    "Zoc": "prompts negatives",
}


def test_stored_class_and_field_names_do_not_change():
    found = {name: " ".join(map(stored_name, dataclasses.fields(cls))) for name, cls in STORED_TYPES.items()}
    assert found == STORED
