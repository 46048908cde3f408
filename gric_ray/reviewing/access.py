"""Who may use the server: the holder of its token, from its own page. Another site open in the browser may not."""

import secrets

from flask import Flask, Response, abort, request

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def guard(app: Flask, token: str) -> None:
    """The token comes in the first address, and then in a cookie. Any port passes, so that an SSH tunnel works."""
    app.config["TRUSTED_HOSTS"] = ["127.0.0.1", "localhost"]
    cookie = f"gric-ray-{secrets.token_hex(4)}"  # cookies are shared among ports, and so among reviews

    def is_right(given: str) -> bool:
        return secrets.compare_digest(given.encode(), token.encode())

    @app.before_request
    def check() -> None:
        own = f"http://{request.host}"
        if request.headers.get("Origin", own) != own:
            abort(403, "This request came from another site.")
        if is_right(request.args.get("token", "")):
            return
        if not is_right(request.cookies.get(cookie, "")):
            abort(403, "Open the whole address that gric-ray review printed, with its token.")
        if request.headers.get("Sec-Fetch-Site", "none") not in (
            "same-origin",
            "none",
        ):  # another port is the same site
            abort(403, "This request came from another site.")

    @app.after_request
    def mark(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        if is_right(request.args.get("token", "")):
            response.set_cookie(cookie, token, httponly=True, samesite="Strict")
        return response
