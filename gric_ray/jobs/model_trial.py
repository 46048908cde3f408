"""`audit --model auto`: tries a few models on a sample, and takes the one that predicts the labels best."""

import logging
from dataclasses import replace

from gric_ray.engine.stages.model_trial import draw_labelled, label_accuracy
from gric_ray.errors import InputError
from gric_ray.jobs.context import JobContext
from gric_ray.jobs.encoding import KeptLabels
from gric_ray.jobs.model_choice import choose_model, encoding_for
from gric_ray.results.folder import ResultFolder
from gric_ray.settings import DEFAULT_MODEL
from gric_ray.wording import counted

log = logging.getLogger(__name__)

# The first wins a tie, because it also understands class names and searches by words.
CANDIDATES = (DEFAULT_MODEL, "facebook/dinov2-base")


def model_before_trial(out: str) -> str | None:
    """Return the model that the folder's embeddings bind a job to. None leaves the choice to the sources."""
    stored = ResultFolder.open(out).bound_encoder()
    return stored.model if stored else None


def choose_by_trial(job: JobContext, kept_labels: KeptLabels) -> None:
    """Switch the job to the best of the `CANDIDATES`, and note why. Stored embeddings leave no choice."""
    if job.choice.in_folder or not job.has_pixels:
        job.note("--model auto tries no models, because embeddings are already stored and the job must match them.")
        return
    sets = [(found, job.writer.staged_listings(name), kept_labels[name]) for name, found in job.found.items()]
    drawn = [] if job.settings.ignore_labels else draw_labelled(sets, job.settings.seed)
    if not drawn:
        job.note(f"--model auto needs two labelled classes to compare models on, so it takes {CANDIDATES[0]}.")
        return
    trials = {}
    for model in CANDIDATES:
        log.info("Trying %s on %s", model, counted(len(drawn), "image"))
        settings = replace(job.settings, model=model)
        try:
            choice = choose_model(job.found, None, job.folder, settings)
        except InputError as error:
            job.note(f"--model auto leaves out {model}: {error}.")
            continue
        encoding = encoding_for(job.found, choice, settings)
        assert encoding
        trials[model] = label_accuracy(encoding, drawn), (settings, choice, encoding)
    best = max(trials, key=lambda model: trials[model][0])
    job.settings, job.choice, job.encoding = trials[best][1]
    figures = ", ".join(f"{model} {accuracy:.0%}" for model, (accuracy, _) in trials.items())
    job.note(
        f"--model auto takes {best}, which predicts the labels of {counted(len(drawn), 'image')} best: {figures}."
        + " It reads no text, so class names and search by words are not available." * (not job.encoding.spec.has_text)
    )
