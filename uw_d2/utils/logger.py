"""Messages for the user, on standard error."""

import logging

from rich.console import Console

console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


def log_info(message: str) -> None:
    """Print ``message`` to standard error, and to the run's log file if one is open."""
    console.print(message)
    logging.getLogger("uw_d2").info(message)


class ConsoleHandler(logging.Handler):
    """Prints log records above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record))
