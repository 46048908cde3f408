"""Edits a Pascal VOC file for a copy. Whatever an edit does not concern stays, comments and attributes too."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from gric_ray.data.sources.annotations.voc import children, parse
from gric_ray.results.boxes.edits import BoxEdits
from gric_ray.results.export.box_writing import voc_edges, voc_object


def edited(data: bytes, edits: BoxEdits, new_name: str | None) -> bytes:
    """Apply edits in pixels, and give the image's `new_name` if it has one."""
    if not (edits or new_name):
        return data
    root = parse(data)
    for at, one in enumerate(children(root, "object")):
        if at not in edits.changed:
            continue
        if (new := edits.changed[at]) is None:
            root.remove(one)
            continue
        if new.label is not None:
            _child(one, "name").text = new.label
        for edge, text in voc_edges(new.corners).items() if new.corners else ():
            _child(_child(one, "bndbox"), edge).text = text
    root.extend(map(voc_object, edits.added))
    for name in children(root, "filename") if new_name else ():
        name.text = new_name
    if edits:
        ElementTree.indent(root, "\t" if "\t" in (root.text or "") else "  ")
    return bytes(ElementTree.tostring(root, "utf-8")) + b"\n"


def _child(parent: Element, tag: str) -> Element:
    found = children(parent, tag)
    return found[0] if found else SubElement(parent, tag)
