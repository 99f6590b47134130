"""The routes of the review server. A request names items by index, and never by file path."""

import json
import threading
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from uw_d2.errors import UserError
from uw_d2.media.visualizer import get_class_color
from uw_d2.review import audit_api, frame_api, images, track_api
from uw_d2.review.request_fields import ConflictError, Json, RequestFields
from uw_d2.review.results_writer import ResultsWriter
from uw_d2.review.security import SameOriginMiddleware
from uw_d2.review.session import ReviewSession
from uw_d2.survey.manifest import Survey, open_survey
from uw_d2.survey.report import REPORT_FILE

type _Handler[T] = Callable[[ReviewSession, RequestFields], T]

_STATIC_DIRECTORY = Path(__file__).with_name("static")
# Not from the mimetypes module, whose answers depend on the Windows registry.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_REPORT_POLICY = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_MAX_BODY_BYTES = 32 * 2**20
_MAX_REMEMBERED_RESPONSES = 1000
_COLOR_COUNT = 64
_FIRST_WRITE_DELAY_SECONDS = 15
"""Long enough for the page to open first."""


def _describe_survey(session: ReviewSession, fields: RequestFields) -> Json:
    survey = session.survey
    labels = (label for verification in session.verifications for label in verification.classes)
    return {
        "id": session.id,
        "revision": session.revision,
        "name": survey.directory.name,
        "deployments": [
            {"name": deployment.name, "isVideo": bool(deployment.sample_rate)}
            for deployment in survey.deployments
        ],
        "sites": list(dict.fromkeys(item.site for item in survey.deployments if item.site)),
        "classes": list(dict.fromkeys(labels)),
        "coverClasses": survey.semantic_classes,
        "colors": [f"#{bytes(get_class_color(index)).hex()}" for index in range(_COLOR_COUNT)],
    }


def _undo_action(session: ReviewSession, fields: RequestFields) -> Json:
    session.undo_action(fields.get_value("actionId", str))
    return {}


_QUERIES: dict[str, _Handler[Json | images.Decoder]] = {
    "survey": _describe_survey,
    "tracks": track_api.list_tracks,
    "maxn": frame_api.list_max_n,
    "frame": frame_api.describe_frame,
    "audit": audit_api.describe_audit,
    "thumbnail": images.prepare_thumbnail,
    "frame-image": images.prepare_frame_image,
    "track-frame": images.prepare_track_frame,
    "track-clip": images.prepare_track_clip,
}
_COMMANDS: dict[str, _Handler[Json]] = {
    "tracks": track_api.decide_tracks,
    "frame": frame_api.edit_frame,
    "audit-size": audit_api.enlarge_audit,
    "audit-counts": audit_api.save_counts,
    "audit-point": audit_api.save_point,
    "undo": _undo_action,
}


class _Endpoints:
    """Serializes all access to the session, and replaces it after a repeated survey."""

    def __init__(self, survey: Survey, writer: ResultsWriter) -> None:
        self._session, self._writer, self._lock = ReviewSession(survey), writer, threading.Lock()
        self._responses = OrderedDict[str, Json]()
        if self._session.log.path.exists() or self._session.audit.frames:
            # An earlier process may have been killed before its write.
            writer.schedule_write(_FIRST_WRITE_DELAY_SECONDS)

    def get_status(self, request: Request) -> Response:
        with self._lock:
            session = self._get_session(request)
            if session.reload_audit():
                self._writer.schedule_write()
            return _build_response(
                {"revision": session.revision, "resultsError": self._writer.error}
            )

    def run_query(self, request: Request) -> Response:
        handler = _find_handler(_QUERIES, request)
        with self._lock:
            result = handler(self._get_session(request), RequestFields(request.query_params))
        return _build_response(result() if callable(result) else result)

    async def run_command(self, request: Request) -> Response:
        handler, body = _find_handler(_COMMANDS, request), bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > _MAX_BODY_BYTES:
                raise HTTPException(413, f"The request is over {_MAX_BODY_BYTES:,} bytes.")
        try:
            fields = RequestFields({**json.loads(body)})
        except (ValueError, TypeError, RecursionError):
            raise UserError("The request's body is not a JSON object.") from None
        return _build_response(await run_in_threadpool(self._execute, handler, request, fields))

    def get_report(self, request: Request) -> Response:
        self._writer.flush()
        directory = self._session.survey.directory.resolve()
        if (path := (directory / REPORT_FILE).resolve()).parent != directory or not path.is_file():
            raise HTTPException(404)
        headers = {"Content-Security-Policy": _REPORT_POLICY}
        return Response(path.read_bytes(), headers=headers, media_type="text/html")

    def _execute(self, handler: _Handler[Json], request: Request, fields: RequestFields) -> Json:
        """The page repeats a request that had no response, which must not decide twice."""
        request_id = fields.get_value("requestId", str)[:64]
        with self._lock:
            if request_id not in self._responses:
                session = self._get_session(request)
                previous_revision = "reloaded" if session.reload_audit() else session.revision
                try:
                    result = handler(session, fields)
                finally:
                    session.update_revision()
                    self._writer.schedule_write()
                revisions = {"previousRevision": previous_revision, "revision": session.revision}
                self._responses[request_id] = result | revisions
                if len(self._responses) > _MAX_REMEMBERED_RESPONSES:
                    self._responses.popitem(last=False)
            return self._responses[request_id]

    def _get_session(self, request: Request) -> ReviewSession:
        if self._session.is_outdated:
            self._session = ReviewSession(open_survey(self._session.survey.directory))
        is_first_request = request.path_params.get("name") == "survey"
        if not is_first_request and request.query_params.get("survey") != self._session.id:
            raise HTTPException(410, "the survey has been run again. Reload the page.")
        return self._session


def build_app(survey: Survey, writer: ResultsWriter) -> Starlette:
    """Return the ASGI application that reviews ``survey``, and notifies ``writer`` of decisions."""
    endpoints = _Endpoints(survey, writer)
    routes = [
        Route("/api/status", endpoints.get_status),
        Route("/api/{name}", endpoints.run_query),
        Route("/api/{name}", endpoints.run_command, methods=["POST"]),
        Route(f"/{REPORT_FILE}", endpoints.get_report),
        *(
            _build_file_route(path)
            for path in _STATIC_DIRECTORY.iterdir()
            if path.suffix in _MEDIA_TYPES
        ),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(SameOriginMiddleware)],
        exception_handlers=dict.fromkeys((UserError, OSError), _report_error),
    )


def _build_file_route(path: Path) -> Route:
    content = path.read_bytes()

    async def send_file(request: Request) -> Response:
        return Response(content, media_type=_MEDIA_TYPES[path.suffix])

    return Route("/" + path.name.removeprefix("index.html"), send_file)


def _find_handler[T](handlers: dict[str, T], request: Request) -> T:
    if (name := request.path_params["name"]) not in handlers:
        raise HTTPException(404)
    return handlers[name]


def _build_response(content: bytes | Json) -> Response:
    if isinstance(content, bytes):
        # The URL contains the session's ID, so its image never changes.
        headers = {"Cache-Control": "private, max-age=3600"}
        return Response(content, headers=headers, media_type="image/jpeg")
    # ASCII, since a file name that is not valid UTF-8 has surrogates.
    return Response(json.dumps(content, allow_nan=False), media_type="application/json")


async def _report_error(request: Request, error: Exception) -> Response:
    status = (
        409 if isinstance(error, ConflictError) else 400 if isinstance(error, UserError) else 500
    )
    return PlainTextResponse(str(error).encode(errors="replace"), status)
