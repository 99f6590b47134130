import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.helpers import write_text
from tests.survey.synthetic_transects import read_table, write_transect_video
from uw_d2.workflows.survey import survey

NAME = "=1+<img src=x onerror=alert(1)>_a_long_name_that_has_no_place_to_break_0001.mp4"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_report_is_self_contained_and_escapes_names(model_calls, tmp_path):
    expected_counts = write_transect_video(tmp_path / NAME, jitter=10)
    sites = write_text(tmp_path / "sites.csv", f"video,site,area\n{NAME},<b>@Bay,10")
    survey("urpc", [tmp_path / NAME], tmp_path / "out", sites=sites)
    assert read_table(tmp_path / "out/summary.csv")[0]["video"] == f"'{NAME}"
    moved = (tmp_path / "out/report.html").rename(tmp_path / "moved.html")
    shutil.rmtree(tmp_path / "out")

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(moved.as_uri())
        assert requests == [moved.as_uri()]
        assert page.inner_text("section h2") == NAME
        assert not page.locator("b").count()
        rows = [row.split("\t") for row in page.locator("#counts tr").all_inner_texts()[2:]]
        assert {row[0]: int(row[1]) for row in rows} == expected_counts
        assert 0.8 <= page.locator(".gallery img").count() / sum(expected_counts.values()) <= 1
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
