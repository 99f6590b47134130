import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.review.conftest import VIDEO_NAME
from tests.survey.synthetic_transects import read_table
from uw_d2.survey.manifest import open_survey
from uw_d2.survey.verification.decision_log import DecisionLog
from uw_d2.survey.verification.verifier import verify_deployment

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
expect.set_options(timeout=30_000)

MARKUP_LABEL = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_page(browser, client):
    """Opens a browser tab. No tab may have a script error, or request another address."""
    context, errors, urls = browser.new_context(viewport={"width": 1280, "height": 800}), [], []
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("dialog", lambda dialog: errors.append(dialog.message))
    context.on("request", lambda request: urls.append(request.url))

    def open_tab():
        (page := context.new_page()).goto(client.url)
        page.wait_for_selector(".card.cursor")
        return page

    yield open_tab
    context.close()
    assert not errors
    assert all(url.startswith((client.url, "data:")) for url in urls)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def read_verification(page, directory):
    expect(page.locator("#save-status")).to_have_text("Saved")
    return verify_deployment(
        open_survey(directory).deployments[0], DecisionLog(directory).decisions
    )


def wait_for_frame(page, editor_id):
    page.wait_for_selector(f"#{editor_id}[aria-busy=false]")


def assert_layout_fits(page):
    for width, height in ((820, 1180), (1280, 800)):
        page.set_viewport_size({"width": width, "height": height})
        size = page.evaluate("[document.documentElement.scrollWidth, document.body.scrollHeight]")
        assert size == [width, height]


def test_tracks_are_decided_from_the_keyboard(open_page, transect, survey_directory):
    page, other_page = open_page(), open_page()
    urchin_count = transect[1]["echinus"]
    expect(page.locator(".card")).to_have_count(urchin_count)
    press_keys(page, "x", "r")
    page.keyboard.type(MARKUP_LABEL)
    press_keys(page, "Enter", "Shift+ArrowRight", "m", "x")
    expect(page.locator(".card.rejected")).to_have_count(2)
    page.keyboard.press("z")
    expect(page.locator(".card.rejected")).to_have_count(1)
    page.keyboard.press("Shift+A")
    verification = read_verification(page, survey_directory)
    assert verification.count_individuals() == {"echinus": urchin_count - 3, MARKUP_LABEL: 1}
    assert verification.count_tracks("rejected") == {"echinus": 1}

    expect(other_page.locator("#tracks-tab small")).to_contain_text(f"{urchin_count} of ")
    expect(other_page.locator("#class-list .name").last).to_have_text(MARKUP_LABEL)
    page.locator(".card").first.click()
    expect(page.locator("#clip-title")).to_contain_text(VIDEO_NAME)
    expect(page.locator("#clip input")).not_to_have_value("0")  # It plays.
    press_keys(page, "a", "Escape")
    assert not read_verification(page, survey_directory).count_tracks("rejected")
    assert not page.locator("img[src=x]").count()
    assert_layout_fits(page)

    page.reload()
    page.wait_for_selector(".card.cursor")
    page.keyboard.press("Control+z")
    expect(page.locator(".card.rejected")).to_have_count(1)


def test_max_n_is_corrected_until_it_is_final(open_page, survey_directory):
    counts = open_survey(survey_directory).deployments[0].index.counts[:, 0]
    (page := open_page()).keyboard.press("2")
    wait_for_frame(page, "maxn-editor")
    current_count = page.locator("#maxn-figures .current b")
    expect(current_count).to_have_text(str(counts.max()))
    for _ in range(2):
        page.locator("#maxn-editor .animal:not(.dimmed, .removed) .shape").last.click()
    press_keys(page, "n", *["ArrowUp"] * 9, "Enter")
    expect(current_count).to_have_text(str(counts.max() - 1))
    page.keyboard.press("Enter")

    # Another frame has as many detections, so it comes next. A dragged box raises its count.
    assert (counts == counts.max()).sum() > 1
    expect(page.locator("#maxn-frames .checked")).to_have_count(1)
    wait_for_frame(page, "maxn-editor")
    assert not read_verification(page, survey_directory).max_n["echinus"].is_final
    stage = page.locator("#maxn-editor .stage").bounding_box()
    scale = stage["width"] / 640
    page.mouse.move(stage["x"] + 10 * scale, stage["y"] + 10 * scale)
    page.mouse.down()
    page.mouse.move(stage["x"] + 50 * scale, stage["y"] + 40 * scale)
    page.mouse.up()
    page.keyboard.press("Enter")
    expect(page.locator("#maxn-tab small")).to_have_text("1 of 3")
    expect(page.locator("#maxn-title")).to_contain_text("holothurian")
    verification = read_verification(page, survey_directory)
    max_n = verification.max_n["echinus"]
    assert (max_n.count, max_n.is_final, len(max_n.checked_counts)) == (counts.max() + 1, True, 2)
    assert verification.get_frame(max_n.position).animals[-1].box == pytest.approx(
        [10, 10, 50, 40], abs=1.5
    )

    page.keyboard.press("z")
    expect(page.locator("#maxn-tab small")).to_have_text("0 of 3")
    expect(page.locator("#maxn-title")).to_contain_text("echinus")
    assert_layout_fits(page)


def test_audit_saves_counts_and_points_and_shows_intervals(open_page, survey_directory):
    (page := open_page()).keyboard.press("3")
    page.locator("#start-audit").click()
    for number in range(1, 7):
        expect(page.locator("#audit-title")).to_contain_text(f"Frame {number} of 12")
        wait_for_frame(page, "count-editor")
        if number == 1:
            press_keys(page, "t", "4", "2")
        else:
            page.locator("#count-editor .stage").click(position={"x": 5, "y": 5})
        page.keyboard.press("Enter")
    expect(page.locator("#estimates article svg")).to_have_count(3)
    # The count of 42 is such an outlier that only the whole video gives the precision.
    expect(page.locator("#estimates article").first).to_contain_text("Needs every frame")
    page.keyboard.press("z")
    expect(page.locator("#audit-title")).to_contain_text("Frame 6 of 12")
    expect(page.locator("#audit-tab small")).to_have_text("5 of 12")
    assert len(read_verification(page, survey_directory).checked_frames) == 5
    rows = [row for row in read_table(survey_directory / "audit.csv") if row["verified"]]
    assert (len(rows), rows[0]["verified"]) == (15, "42")
    for row in rows[1:]:
        assert int(row["verified"]) - int(row["predicted"]) == (row["class"] == "echinus")
    assert_layout_fits(page)

    page.keyboard.press("v")
    wait_for_frame(page, "cover-editor")
    reef_key = page.locator("#audit-answers button", has_text="reef").locator("kbd").inner_text()
    press_keys(page, *[reef_key.lower()] * 9, "c", *"sand", "Enter")
    expect(page.locator("#audit-title")).to_contain_text("Frame 2 of 12")
    expect(page.locator("#save-status")).to_have_text("Saved")
    labels = [row["verified"] for row in read_table(survey_directory / "audit_points.csv")]
    assert labels[:11] == ["reef"] * 9 + ["sand", ""]
