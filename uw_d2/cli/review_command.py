"""The ``review`` command."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def run_review(
    directory: Annotated[Path, Argument(metavar="DIR", help="The output directory of a survey.")],
    port: Annotated[
        int, Option("--port", help="The port on 127.0.0.1. With 0, a free one is chosen.")
    ] = 0,
) -> None:
    """Verify a survey's tracks, MaxN and audit in a browser: prints the page's address."""
    import webbrowser
    from threading import Thread

    from uw_d2.utils.logger import log_info
    from uw_d2.workflows.review import serve_review

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with serve_review(directory, port) as url:
        with suppress(KeyboardInterrupt):
            print(url, flush=True)
            log_info("Open this address in a browser. Each decision is saved at once; Ctrl-C ends.")
            if sys.stdout.isatty() and _has_display():
                Thread(target=webbrowser.open, args=(url,), daemon=True).start()
            while True:
                time.sleep(60)
        log_info("Updating the tables and the report.")


def _has_display() -> bool:
    """Without one, ``webbrowser`` would start a text browser in the terminal."""
    return sys.platform != "linux" or bool({"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys())
