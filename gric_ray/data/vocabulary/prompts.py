"""Builds the text prompts that represent each class."""

from dataclasses import dataclass

from gric_ray.settings import Settings


@dataclass(frozen=True)
class Prompt:
    """A class and its two prompts: a `plain` one, and an `informative` one that also names its superclass."""

    label: str
    name: str
    superclass: str | None
    plain: str
    informative: str

    @classmethod
    def of(cls, label: str, name: str, superclass: str | None, settings: Settings) -> "Prompt":
        plain = settings.template.format(name=name)
        informative = settings.informative_template.format(name=name, superclass=superclass) if superclass else plain
        return cls(label, name, superclass, plain, informative)
