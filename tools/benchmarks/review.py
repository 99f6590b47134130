"""The review page in a real browser: the time to open it, and from a key press to its frame."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import TYPE_CHECKING

from benchmarks.timing import Table
from uw_d2.survey.manifest import open_survey
from uw_d2.survey.verification.decision_log import VERIFIED_DIRECTORY

if TYPE_CHECKING:
    from playwright.sync_api import Browser, Page

_LOAD_COUNT, _KEY_COUNT = 5, 20
_KEY_INTERVAL_MILLISECONDS = 200
_LOAD_TIME_SCRIPT = """() => {
    const images = [...document.querySelectorAll(".card img")]
        .filter((image) => image.getBoundingClientRect().top < innerHeight);
    return images.length && images.every((image) => image.naturalWidth) && performance.now();
}"""
# A task that an animation frame's callback queues runs after that frame has been painted.
_KEY_LATENCY_SCRIPT = """
    window.latencies = [];
    addEventListener("keydown", ({ timeStamp }) => requestAnimationFrame(() =>
        setTimeout(() => latencies.push(performance.now() - timeStamp))));
"""


def measure_review(survey_directory: Path, browser_name: str) -> Table:
    """Review a copy of ``survey_directory`` in the Chromium ``browser_name``, at 1366x768.

    A load ends when every visible thumbnail is shown, and starts with an empty browser cache.
    """
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as temporary_directory, sync_playwright() as playwright:
        directory = Path(temporary_directory, "survey")
        shutil.copytree(
            survey_directory, directory, ignore=shutil.ignore_patterns(VERIFIED_DIRECTORY)
        )
        track_count = sum(
            len(item.index.individuals) for item in open_survey(directory).deployments
        )
        browser = playwright.chromium.launch(executable_path=shutil.which(browser_name))
        durations = {}
        with _run_server(directory) as (url, start_milliseconds):
            durations["Start the server"] = [start_milliseconds]
            durations["Open the page"] = _time_loads(browser, url)
            page, _ = _open_page(browser, url)
            page.get_by_role("button", name="All classes").click()
            durations["Move the cursor down"] = _time_keys(page, ["ArrowDown"] * _KEY_COUNT)
            durations["Accept or reject"] = _time_keys(page, ["a", "x"] * (_KEY_COUNT // 2))
            durations["Undo"] = _time_keys(page, ["z"] * _KEY_COUNT)
            durations["Accept a screen"] = _time_keys(page, ["Shift+A"] * _KEY_COUNT)
            durations["Select all, then accept"] = _time_keys(page, ["Control+a", "a"])
            page.locator("#save-status.saved").wait_for()
            durations["Reject, with all decided"] = _time_keys(page, ["x"] * _KEY_COUNT)
            page.context.close()
        with _run_server(directory) as (url, start_milliseconds):
            durations["Start the server, with all decided"] = [start_milliseconds]
            durations["Open the page, with all decided"] = _time_loads(browser, url)
    return [
        {
            f"With {track_count:,} tracks": name,
            "Samples": str(len(values)),
            "Median, ms": f"{median(values):.0f}",
            "95th percentile, ms": f"{quantiles(values, n=20, method='inclusive')[-1]:.0f}",
        }
        for name, values in durations.items()
    ]


@contextmanager
def _run_server(directory: Path) -> Iterator[tuple[str, float]]:
    """Yield the address that ``uw-d2 review`` prints, and the milliseconds until it did."""
    start, command = (
        time.perf_counter(),
        [sys.executable, "-m", "uw_d2.cli", "review", str(directory)],
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            yield process.stdout.readline().strip(), 1000 * (time.perf_counter() - start)
        finally:
            process.terminate()


def _open_page(browser: "Browser", url: str) -> tuple["Page", float]:
    page = browser.new_context(viewport={"width": 1366, "height": 768}).new_page()
    page.add_init_script(_KEY_LATENCY_SCRIPT)
    page.goto(url)
    return page, page.wait_for_function(_LOAD_TIME_SCRIPT).json_value()


def _time_loads(browser: "Browser", url: str) -> list[float]:
    durations = []
    for _ in range(_LOAD_COUNT):
        page, milliseconds = _open_page(browser, url)
        durations.append(milliseconds)
        page.context.close()
    return durations


def _time_keys(page: "Page", keys: Sequence[str]) -> list[float]:
    """Return the latency of each of ``keys``, without that of its modifier key."""
    latencies = []
    for key in keys:
        page.evaluate("() => { latencies.length = 0; }")
        page.keyboard.press(key)
        page.wait_for_function(f"() => latencies.length > {key.count('+')}")
        latencies.append(page.evaluate("() => latencies.at(-1)"))
        page.wait_for_timeout(_KEY_INTERVAL_MILLISECONDS)
    return latencies
