"""Lists the classes that loading a saved detector is allowed to build."""

import dataclasses
from collections.abc import Iterable
from typing import Any, get_args, get_type_hints

from gric_ray.io.serialisation import stored_name


def stored_types(roots: Iterable[type]) -> dict[str, type]:
    """Collect, by stored name, the dataclasses among `roots` and all those that their fields' annotations lead to.

    The list comes from the code alone, so a saved file cannot make the loader import or build anything else.
    """
    found: dict[str, type] = {}
    pending: list[Any] = list(roots)
    while pending:
        annotation = pending.pop()
        pending += get_args(annotation)
        if not (isinstance(annotation, type) and dataclasses.is_dataclass(annotation)):
            continue
        name = stored_name(annotation)
        if name not in found:
            found[name] = annotation
            hints = get_type_hints(annotation)
            pending += [hints[field.name] for field in dataclasses.fields(annotation)]
        elif found[name] is not annotation:
            raise TypeError(f"{found[name]} and {annotation} would both be saved as {name!r}; rename the new one")
    return found
