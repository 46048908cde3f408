"""Chooses the images that the page shows beside one image: its copies, and similar images to judge it by."""

from dataclasses import replace

from gric_ray.errors import GricRayError, first_line
from gric_ray.results.layout import AUDIT, ID
from gric_ray.reviewing.filters import Filter
from gric_ray.reviewing.open_result import OpenResult
from gric_ray.reviewing.queries import NONE_DECIDED, Row
from gric_ray.reviewing.thumbnails import TRUSTED_PART

_NEIGHBOURS = 8


def sections_beside(result: OpenResult, part: str, image: Row) -> list[Row]:
    """Return titled lists of images. A list has a `note` if it is not what the user would expect."""
    others, sections = Filter(part, without=((image["set"], image["id"]),)), []
    if group := image.get("duplicate_group"):
        copies = result.queries.page(replace(others, kind="duplicate", group=group), NONE_DECIDED, None)
        sections.append(_section("Its copies", part, result.served(part, copies)))
        others = replace(others, without=(*others.without, *((row["set"], row["id"]) for row in copies)))
    try:
        return [*sections, _nearest(result, others, image)]
    except GricRayError as error:
        return [*sections, _section("No similar images", part, [], f"They cannot be found: {first_line(error)}")]


def _nearest(result: OpenResult, others: Filter, image: Row) -> Row:
    part, key, note = others.part, (image["set"], image["id"]), None
    vector = result.search.vector(part, *key)
    if part != AUDIT:
        try:
            ids = [id_ for id_ in result.search.nearest_trusted(vector, _NEIGHBOURS + 1) if (ID, id_) != key]
            # The picture of a trusted image is asked for from the result that holds the scored one.
            scored = result.described(part, [image])[0]
            address = {
                "part": TRUSTED_PART,
                "beside": image["set"],
                "date": scored["date"],
                "version": scored["version"],
            }
            trusted = [row | address for row in result.thumbnails.expect_trusted(ids[:_NEIGHBOURS])]
            return _section("Nearest trusted images", TRUSTED_PART, trusted)
        except GricRayError as error:
            note = f"These are scored images, not trusted ones: {first_line(error)}."
    clean = result.search.nearest(replace(others, kind="clean"), NONE_DECIDED, vector, _NEIGHBOURS)
    return _section("Nearest images that are not flagged", part, result.served(part, clean), note)


def _section(title: str, part: str, images: list[Row], note: str | None = None) -> Row:
    return {"title": title, "part": part, "images": images, "note": note}
