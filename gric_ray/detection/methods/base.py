"""The base classes of all detectors."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.features import Features
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Need
from gric_ray.errors import InputError


class Method(ABC):
    """A way to compute an outlier score for each image.

    To add one, put a frozen dataclass with a `name`, `fit` and `score` in a new file of this folder. It is found
    automatically, and `--detectors` accepts its name.

    Its fields are what gets saved. A field holds an array, a number, a string, a dataclass (a Head, another Method, a
    helper of its own) or a tuple of these. Class and field names are part of the stored format: to rename one, see
    `serialisation.stored_name`.
    """

    name: ClassVar[str]  # leave it out of a method that is only a building block of others
    needs: ClassVar[frozenset[Need]] = frozenset()  # inputs without which it cannot be fitted
    optional_needs: ClassVar[frozenset[Need]] = frozenset()  # inputs it uses if they are in `FitInputs.met_needs`
    can_be_masked: ClassVar[bool] = True  # whether "NAME+gm" is allowed

    @classmethod
    @abstractmethod
    def fit(cls, fit_inputs: FitInputs) -> Self:
        """Fit the method on the trusted (in-distribution) images."""

    @abstractmethod
    def score(self, h: Array) -> Array:
        """Score (n, d) float64 features, each row independently. Returns (n,) scores; larger is more outlying."""

    def score_shared(self, features: Features) -> Array:
        """Score a batch, reusing any matrix products that other methods have computed from it."""
        return self.score(features.h)

    def refit(self, fit_inputs: FitInputs) -> Self:
        """Fit again with one fold left out, for calibration. The scores must stay on this method's scale."""
        return self.fit(fit_inputs)


class SharingMethod(Method):
    """A method that shares its matrix products with others. It implements `score_shared` instead of `score`."""

    def score(self, h: Array) -> Array:
        return self.score_shared(Features(h))

    @abstractmethod
    def score_shared(self, features: Features) -> Array: ...


class PixelMethod(Method):
    """A method that scores the images themselves, in a second pass of the model over the pixels."""

    needs = frozenset({Need.PIXELS})
    # "module:function", called on a worker with (encoder, method) to start the runtime that does that pass.
    # It is named rather than imported because this package must work without torch or a model.
    runtime: ClassVar[str]
    width: ClassVar[int] = 1  # how many numbers the runtime outputs for an image; the first is its score
    worst: ClassVar[float]  # the score given to an image that fails in that pass

    def score(self, h: Array) -> Array:
        raise InputError(f"{type(self).__name__} needs {Need.PIXELS.value}")

    @staticmethod
    def out_of_fold(outputs: Array, folds: Array) -> Array:
        """Pick from each trusted image's outputs the score that it gets when its own fold is left out of the fit.

        Only the first 1 + FOLDS outputs are passed.
        """
        return outputs[:, 0]


class PatchMethod(PixelMethod):
    """A pixel method that works on the model's patch features.

    `fit` has no access to the model, so it returns a placeholder. The job then calls `of` with the patches of up to
    `max_images` trusted images, and `measure` on every image to be scored.
    """

    needs = frozenset({Need.PIXELS, Need.PATCHES})
    can_be_masked = False
    runtime = "gric_ray.models.patch_runtime:PatchRuntime"
    max_images: ClassVar[int] = 400

    @classmethod
    @abstractmethod
    def of(cls, patches: Array, folds: Array) -> Self:
        """Fit on (images, patches, d) features of unit length, given each image's fold."""

    @abstractmethod
    def measure(self, patches: Array) -> Array:
        """Compute the `width` outputs of one image from its (rows, columns, d) features. All zeros mean a failure."""

    @staticmethod
    @abstractmethod
    def out_of_fold(outputs: Array, folds: Array) -> Array: ...
