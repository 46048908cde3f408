"""Reads Pascal VOC annotations: an XML file for each image. Tags are matched in any letter case."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from gric_ray.data.boxes import Corners, LabelledBox
from gric_ray.data.sources.annotations.records import Entry, number_in, stated_size

EDGES = ("xmin", "ymin", "xmax", "ymax")


def read(url: str, data: bytes) -> Entry:
    """Read one file. Raises ValueError if it is not a VOC annotation."""
    root = parse(data)
    size = stated_size(*(text_of(root, "size", side) for side in ("width", "height")))
    return Entry(url, [LabelledBox(text_of(one, "name"), _corners(one)) for one in children(root, "object")], size=size)


def parse(data: bytes) -> Element:
    """Parse a file with its comments. Expat loads no external entity, and limits the growth of internal ones."""
    try:
        parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
        root = ElementTree.fromstring(data.lstrip(), parser)
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"it is not XML: {error}") from error
    if root.tag.lower() != "annotation":
        raise ValueError(f"its root is <{root.tag}>, not <annotation>")
    return root


def children(element: Element, *path: str) -> list[Element]:
    """Return the elements at a path of tags. An object's parts, such as its hands, are not objects."""
    found = [element]
    for tag in path:
        found = [child for parent in found for child in parent if str(child.tag).lower() == tag]
    return found


def text_of(element: Element, *path: str) -> str | None:
    return next(((found.text or "").strip() or None for found in children(element, *path)), None)


def _corners(one: Element) -> Corners | None:
    values = [value for edge in EDGES if (value := text_of(one, "bndbox", edge))]
    if len(values) < len(EDGES):
        return None
    left, top, right, bottom = map(number_in, values)
    first_pixel = 1 if max(right, bottom) > 1 else 0  # VOC counts pixels from 1; smaller numbers are shares
    return max(left - first_pixel, min(left, 0)), max(top - first_pixel, min(top, 0)), right, bottom
