"""A run's ``log.txt``."""

import logging
import shlex
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from logging.handlers import MemoryHandler
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.collect_env import collect_env_info

from uw_d2 import __version__
from uw_d2.engine.run_directory import LOG_FILE
from uw_d2.utils.logger import ConsoleHandler

logger = logging.getLogger("detectron2.uw_d2")
"""For records that ``train_net.py`` prints, but ``uw-d2`` writes only to ``log.txt``."""


class RunLog:
    """Buffers the main process's log records until the run directory is locked."""

    def __init__(self) -> None:
        self._buffer = MemoryHandler(sys.maxsize, flushLevel=sys.maxsize, flushOnClose=False)

    def collect(self) -> AbstractContextManager[None]:
        """Return a context whose records are buffered until ``open``."""
        return _attach_handler(self._buffer)

    @contextmanager
    def open(self, cfg: CfgNode) -> Iterator[None]:
        """Append to the log in ``cfg.OUTPUT_DIR``, starting with the environment and ``cfg``."""
        if not comm.is_main_process():
            yield
            return
        path = Path(cfg.OUTPUT_DIR, LOG_FILE)
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(logging.FileHandler(path, encoding="utf-8")) as handler:
            handler.setFormatter(
                logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s", "%m/%d %X")
            )
            if _is_logged_by_detectron2(path):
                handler.addFilter(logging.Filter("uw_d2"))
            self._buffer.setTarget(handler)
            self._buffer.flush()
            with _attach_handler(handler):
                logger.info(f"uw_d2 {__version__}. World size: {comm.get_world_size()}")
                logger.info(f"Command line: {shlex.join(sys.argv)}")
                logger.info(f"Environment info:\n{collect_env_info()}")
                logger.info(f"Running with full config:\n{cfg.dump()}")
                yield


def log_to_console() -> None:
    """Write Detectron2's log to standard error, in the main process."""
    detectron2_logger = logging.getLogger("detectron2")
    if comm.is_main_process() and not detectron2_logger.handlers:
        detectron2_logger.setLevel(logging.INFO)
        detectron2_logger.addHandler(ConsoleHandler())


def _is_logged_by_detectron2(path: Path) -> bool:
    """After ``default_setup``, Detectron2's logger already writes to the same file."""
    streams = (getattr(x, "stream", None) for x in logging.getLogger("detectron2").handlers)
    return any(Path(str(getattr(x, "name", ""))).resolve() == path.resolve() for x in streams)


@contextmanager
def _attach_handler(handler: logging.Handler) -> Iterator[None]:
    names = ("detectron2", "uw_d2") if comm.is_main_process() else ()
    for source in map(logging.getLogger, names):
        source.setLevel(source.level or logging.INFO)
        source.addHandler(handler)
    try:
        yield
    finally:
        for source in map(logging.getLogger, names):
            source.removeHandler(handler)
