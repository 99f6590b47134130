"""Progress bars on standard error, and order-preserving parallel maps."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import rich.progress

from uw_d2.utils.cpu import get_cpu_count
from uw_d2.utils.logger import console, log_info

_BAR_UPDATE_SECONDS, _LOG_LINE_SECONDS = 0.5, 30


class ProgressReporter:
    """Shows a long task as a bar on a terminal, and else as a log line every half minute.

    Args:
        description: Labels the bar and the lines.
        transient: Whether the bar is removed when the context ends.
    """

    def __init__(self, description: str, transient: bool = False) -> None:
        self._description, self._next_update = description, 0.0
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TextColumn("{task.fields[status]}"),
            console=console,
            transient=transient,
            redirect_stdout=False,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task(description, total=1, status="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, fraction: float, get_status: Callable[[], str]) -> None:
        """Report that ``fraction`` is done. ``get_status`` is called only if that is shown."""
        has_bar, now = not self._bar.disable, time.monotonic()
        if now < self._next_update and not (has_bar and fraction == 1):
            return
        self._next_update = now + (_BAR_UPDATE_SECONDS if has_bar else _LOG_LINE_SECONDS)
        if has_bar:
            self._bar.update(self._task, completed=fraction, status=get_status())
        else:
            log_info(f"{self._description} {fraction:4.0%}: {get_status()}")


def track_progress[T](
    items: Iterable[T], description: str, total: int | None = None
) -> Iterable[T]:
    """Iterate over ``items`` with a transient progress bar, which is shown only on terminals.

    Args:
        items: The iterable to wrap.
        description: The bar's label, in Rich markup.
        total: The item count, if ``items`` has no length.
    """
    return rich.progress.track(
        items, description, total, console=console, transient=True, disable=not console.is_terminal
    )


def map_with_progress[T, R](
    function: Callable[[T], R], items: Sequence[T], description: str, max_workers: int = 1024
) -> list[R]:
    """Return the results of ``function`` in the order of ``items``, using a thread per core.

    Args:
        function: Called with each item.
        items: The inputs.
        description: The progress bar's label.
        max_workers: An upper limit on the thread count.
    """
    pool = ThreadPoolExecutor(max(1, min(get_cpu_count(), max_workers)))
    try:
        return list(track_progress(pool.map(function, items), description, len(items)))
    finally:
        pool.shutdown(cancel_futures=True)


def map_with_prefetch[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int
) -> Iterator[R]:
    """Lazily yield the results of ``function`` in the order of ``items``.

    At most ``2 * thread_count`` items are prefetched, so memory is bounded for long streams.
    """
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
