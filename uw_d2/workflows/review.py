"""The review workflow: a page in which people verify a survey's tracks, MaxN and audit."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from threading import Thread

import uvicorn

from uw_d2.errors import UserError
from uw_d2.review.app import build_app
from uw_d2.review.results_writer import ResultsWriter
from uw_d2.survey.manifest import MANIFEST_FILE, open_survey
from uw_d2.survey.verification.decision_log import VERIFIED_DIRECTORY
from uw_d2.utils.locking import lock_directory

_HOST = "127.0.0.1"
_SHUTDOWN_TIMEOUT_SECONDS = 5


@contextmanager
def serve_review(directory: Path | str, port: int = 0) -> Iterator[str]:
    """Serve the review page of a survey during the block, and then update its tables and report.

    Each decision is on the disk before the page shows it as saved.

    Args:
        directory: The output directory of ``survey``.
        port: The TCP port on the loopback interface. With 0, the system chooses a free one.

    Yields:
        The page's URL.

    Raises:
        UserError: ``directory`` has no survey or is already in review, ``port`` is unavailable, or
            the tables cannot be written at the end.
    """
    survey = open_survey(directory)
    if not survey.has_manifest:
        raise UserError(
            f"{directory} has no {MANIFEST_FILE}, which locates the footage. Repeat the survey "
            "command once; it reuses the stored detections."
        )
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_directory(survey.directory / VERIFIED_DIRECTORY))
        except UserError:
            raise UserError(
                f"{directory} is already open in another `uw-d2 review`. Use that one's address, "
                "which several browser tabs can share, or stop it."
            ) from None
        listener = stack.enter_context(_open_listener(port))
        writer = stack.enter_context(closing(ResultsWriter(survey.directory)))
        config = uvicorn.Config(
            build_app(survey, writer),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        server = uvicorn.Server(config)
        (thread := Thread(target=server.run, args=([listener],))).start()
        try:
            yield f"http://{_HOST}:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            thread.join()
    if writer.error:
        raise UserError(f"The decisions are saved, but the results are not updated: {writer.error}")


def _open_listener(port: int) -> socket.socket:
    if not 0 <= port < 2**16:
        raise UserError(f"--port must be from 0 to 65535, got {port}.")
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        raise UserError(
            f"--port {port} is not available ({os.strerror(error.errno or 0)}). Choose another, or "
            "omit the option."
        ) from None
    # Accepted sockets inherit this. Without it, each response waits 40 ms for an acknowledgment.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
