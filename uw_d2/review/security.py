"""Refusal of requests that other web sites could make the user's browser send to the server."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Any port, since SSH may forward another one. Any other name may be a DNS rebinding.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?")
_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class SameOriginMiddleware:
    """Passes on to ``app`` only the page's own requests, and adds ``_RESPONSE_HEADERS``."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _RESPONSE_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        reason = _find_refusal_reason(scope)
        app = PlainTextResponse(reason, 403) if reason else self._app
        await app(scope, receive, send_with_headers)


def _find_refusal_reason(scope: Scope) -> str | None:
    headers = Headers(scope=scope)
    if not _LOOPBACK_HOST.fullmatch(host := headers.get("host", "")):
        return "The Host header must name 127.0.0.1 or localhost."
    is_page_load = (scope["path"], headers.get("sec-fetch-dest")) == ("/", "document")
    is_cross_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    is_cross_origin = headers.get("origin", f"http://{host}") != f"http://{host}"
    if is_cross_origin or (is_cross_site and not is_page_load):
        return "Requests from other origins are refused."
    media_type = headers.get("content-type", "").partition(";")[0]
    if scope["method"] not in ("GET", "HEAD") and media_type != "application/json":
        return "The Content-Type header must be application/json."
    return None
