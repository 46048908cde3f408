"""Who may use the service: the holder of its token; or without one, any program on this machine but a web page."""

import re
import secrets

from starlette.exceptions import HTTPException
from starlette.requests import Request

from gric_ray.io.web import is_loopback
from gric_ray.serving.options import hash_of


def require_access(request: Request, token_hash: bytes | None) -> None:
    """Raise the HTTP error for a request that may not be answered."""
    if token_hash:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(hash_of(token.strip()), token_hash):
            raise HTTPException(401, "send the header Authorization: Bearer TOKEN", {"WWW-Authenticate": "Bearer"})
    # Any site that is open in a browser can post to 127.0.0.1, or point its own name there.
    elif "origin" in request.headers or not is_loopback(_host_of(request)):
        raise HTTPException(403, "requests from a web page, or to a name other than localhost, need a --token")


def _host_of(request: Request) -> str:
    """Return the host that the client asked for. `request.url` puts our own in the place of an unusual one."""
    return re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]")
