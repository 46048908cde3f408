"""Takes the images out of a request. A name that a client sends is only ever a label, and is never opened."""

import asyncio
import io
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.formparser import MultiPartParser
from werkzeug.http import parse_options_header

from gric_ray.errors import first_line

MAX_PARTS = 256  # of one form
UPLOAD_SECONDS = 60

_MAX_NAME_LENGTH = 255
_HOW = "send an image's bytes as the body, or files in a multipart form; paths and URLs are never fetched"


class Upload(NamedTuple):
    name: str | None
    data: bytes


async def read_uploads(request: Request, max_bytes: int) -> list[Upload]:
    """Return the body as one image, or each file of a multipart form, in order."""
    kind, parameters = parse_options_header(request.headers.get("content-type", ""))
    if kind.lower() == "application/json":
        raise HTTPException(415, _HOW)
    body = await _read_body(request, max_bytes)
    if kind.lower() == "multipart/form-data":
        uploads = await asyncio.to_thread(_files_in, body, parameters.get("boundary", ""))
    else:
        uploads = [Upload(request.query_params.get("name"), body)] if body else []
    if not uploads:
        raise HTTPException(400, f"the request has no image: {_HOW}")
    return [Upload(name[:_MAX_NAME_LENGTH] if name else None, data) for name, data in uploads]


async def _read_body(request: Request, max_bytes: int) -> bytes:
    too_large = f"the body is larger than the limit of {max_bytes} bytes (--max-body-bytes)"
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise HTTPException(413, too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise HTTPException(413, too_large)
    except TimeoutError:
        raise HTTPException(408, f"the body did not arrive within {UPLOAD_SECONDS} s") from None
    return bytes(body)


def _files_in(body: bytes, boundary: str) -> list[Upload]:
    """Parse a form. Its text fields are ignored."""
    # A list keeps the files in the order in which they were sent, whatever their fields are called.
    parser = MultiPartParser(lambda **_: io.BytesIO(), cls=list, max_form_parts=MAX_PARTS)  # type: ignore[arg-type]
    try:
        found: Any = parser.parse(io.BytesIO(body), boundary.encode(), len(body))[1]
    except RequestEntityTooLarge:
        raise HTTPException(413, f"a form may have at most {MAX_PARTS} parts") from None
    except ValueError as error:
        raise HTTPException(400, f"the multipart form is damaged: {first_line(error)}") from None
    return [Upload(file.filename, file.read()) for _, file in found]
