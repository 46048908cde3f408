"""The fitting stage: what can be settled before any image is encoded, and then the fit itself, on a worker."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

import ray

from gric_ray.detector import Lexicon
from gric_ray.detectors import choose
from gric_ray.encoders.knowledge import gather_knowledge
from gric_ray.errors import InputError
from gric_ray.fitting.fit import Fit, fit_detector
from gric_ray.fitting.knowledge import Knowledge
from gric_ray.pipeline.model import text_encoder
from gric_ray.pipeline.provenance import Provenance
from gric_ray.pipeline.reduce import Distributed, as_task
from gric_ray.pipeline.sets import ImageSet
from gric_ray.settings import Settings
from gric_ray.storage.output import CALIBRATION, ID, ID_TEST, TRUSTED
from gric_ray.vocabulary.classes import Vocabulary

log = logging.getLogger(__name__)


class Fitting:
    """Making one checks the labels, encodes the prompts, and refuses a detector that the inputs cannot serve."""

    def __init__(
        self,
        sets: Mapping[str, ImageSet],
        vocabulary: Vocabulary,
        provenance: Provenance,
        settings: Settings,
        note: Callable[[str | None], None],
    ) -> None:
        self._sets, self._settings, trusted = sets, settings, sets[ID]
        for image_set in (sets[name] for name in TRUSTED if name in sets):
            image_set.keep_only(vocabulary.kept(image_set.name, image_set.labels, image_set.class_names))
            vocabulary.check(image_set.name, image_set.labels, image_set.class_names)
        prompts = vocabulary.prompts(trusted.labels, trusted.class_names)
        spec = self._spec = provenance.of_trusted_set(has_names=bool(prompts))
        dimensions = spec.dimensions if spec else trusted.dimensions
        provenance.check_sets(spec, dimensions)
        if settings.k is not None and settings.k >= dimensions:
            raise InputError(f"--k must be below the {dimensions} dimensions of the embeddings")

        knowledge = Knowledge()
        self._lexicon: Lexicon | None = None
        if spec and (prompts or provenance.encoding or not spec.has_text):
            model, labels = provenance.description, trusted.labels
            encode = text_encoder(model.spec, settings)
            knowledge, self._lexicon = gather_knowledge(model, prompts, vocabulary.lexicon, labels, settings, encode)
        self._knowledge = replace(knowledge, has_pixels=all(s.listing is not None for s in sets.values()))
        self._prompts = () if knowledge.plain is None else prompts
        choose(settings.detectors, self._knowledge.met_needs(len(trusted.labels)))

        if ID_TEST in sets and trusted.labels and (new := sets[ID_TEST].labels - trusted.labels):
            note(f"The set id_test has {len(new)} labels that the set id lacks, such as {min(new)!r}.")
        for message in vocabulary.notes:
            note(message)

    def run(self) -> Fit:
        """A worker takes in the merged statistics and the bounded sample, so the driver sees no embedding."""
        rows = {name: Distributed(s.embeddings) for name, s in self._sets.items() if s.embeddings}
        log.info("Fitting on %s images", f"{self._sets[ID].usable:,}")
        task = as_task(fit_detector)
        fit: Fit = ray.get(task(rows[ID], self._knowledge, self._settings, rows.get(CALIBRATION)))
        detector = replace(fit.detector, encoder=self._spec, prompts=self._prompts, lexicon=self._lexicon)
        return replace(fit, detector=detector)
