"""Rebuilding a survey's tables, report and training frames in the background."""

import threading
from pathlib import Path

from uw_d2.errors import UserError
from uw_d2.survey.manifest import open_survey
from uw_d2.survey.results import write_results
from uw_d2.survey.verification.decision_log import DecisionLog
from uw_d2.survey.verification.labelme_export import export_checked_frames
from uw_d2.survey.verification.verifier import verify_deployment
from uw_d2.utils.locking import lock_directory

_IDLE_SECONDS = 3
"""A write waits for this long without a decision, since it competes with the page's requests."""
_RETRY_SECONDS = 10


class ResultsWriter:
    """Writes the results of the survey in ``directory`` after decisions.

    Attributes:
        error: Why the latest write failed, or ``None``. A failed write is retried.
    """

    def __init__(self, directory: Path) -> None:
        self._directory, self._is_pending, self._is_closed = directory, False, False
        self._write_lock, self._timer_lock = threading.Lock(), threading.Lock()
        self._timer: threading.Timer | None = None
        self.error: str | None = None

    def schedule_write(self, delay_seconds: float = _IDLE_SECONDS) -> None:
        """Write after ``delay_seconds``, unless this is called again before."""
        with self._timer_lock:
            self._is_pending = True
            if self._timer:
                self._timer.cancel()
            if not self._is_closed:
                self._timer = threading.Timer(delay_seconds, self.flush)
                self._timer.start()

    def flush(self) -> None:
        """Wait for a write in progress, and do a scheduled one now."""
        with self._write_lock:
            if not self._is_pending:
                return
            self._is_pending = False
            try:
                self._write_results()
            except (UserError, OSError) as error:
                self.error = str(error)
                self.schedule_write(_RETRY_SECONDS)
            else:
                self.error = None

    def close(self) -> None:
        """Flush, and start no further write."""
        with self._timer_lock:
            self._is_closed = True
            if self._timer:
                self._timer.cancel()
        self.flush()

    def _write_results(self) -> None:
        with lock_directory(self._directory):
            write_results(self._directory)
            decisions = DecisionLog(self._directory).decisions
            deployments = open_survey(self._directory).deployments
            verifications = ((item, verify_deployment(item, decisions)) for item in deployments)
            export_checked_frames(self._directory, verifications)
