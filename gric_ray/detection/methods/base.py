"""What a detector is."""

from abc import ABC, abstractmethod
from typing import ClassVar, Self

from gric_ray.data.rows import Array
from gric_ray.detection.fitting.features import Features
from gric_ray.detection.fitting.inputs import FitInputs
from gric_ray.detection.fitting.priors import Need
from gric_ray.errors import InputError


class Method(ABC):
    """One way to score. Subclasses are frozen dataclasses, and their fields are what gets saved.

    A field holds an array, a number, a Head, another Method or a tuple of these. Class and field names
    are part of the stored format: renaming one needs a migration in `Detector.load`.
    """

    needs: ClassVar[frozenset[Need]] = frozenset()

    @classmethod
    @abstractmethod
    def fit(cls, fit_inputs: FitInputs) -> Self: ...

    @abstractmethod
    def score(self, h: Array) -> Array:
        """(n, d) float64 features to (n,) scores, larger for a more outlying image, each row on its own."""

    def score_shared(self, features: Features) -> Array:
        return self.score(features.h)

    def refit(self, fit_inputs: FitInputs) -> Self:
        """On the evidence of a fold, for scores on the same scale as this method's."""
        return self.fit(fit_inputs)


class SharingMethod(Method):
    """A method whose matrix products serve others too. It writes `score_shared` in place of `score`."""

    def score(self, h: Array) -> Array:
        return self.score_shared(Features(h))

    @abstractmethod
    def score_shared(self, features: Features) -> Array: ...


class PixelMethod(Method):
    """A method that goes back to the images. That pass gives `width` numbers an image, its score first."""

    width: ClassVar[int] = 1
    worst: ClassVar[float]  # the score of an image that fails on the way

    def score(self, h: Array) -> Array:
        raise InputError(f"{type(self).__name__} needs {Need.PIXELS.value}")

    @staticmethod
    def out_of_fold(numbers: Array, folds: Array) -> Array:
        """The scores that trusted images would have had without their folds in the fit."""
        return numbers[:, 0]
