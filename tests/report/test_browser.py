"""The page in Chromium, where any console message or network request fails the test."""

import math

import pytest
import torch
from PIL import Image

from mechrl.report import Report
from mechrl.report.timeline import Film, Series, Timeline, View
from tests.report.support import HOSTILE, full_report

STEPS, LAPTOP, PHONE = 14, 1280, 375
# The smallest type on the screen in pixels, and whether anything sticks out beyond its edge.
READABILITY = """() => {
  const seen = [...document.querySelectorAll("body *")].filter((x) => x.checkVisibility());
  const worded = seen.filter((x) => !x.childElementCount && x.textContent.trim());
  const zoom = ({ a, b } = { a: 1, b: 0 }) => Math.hypot(a, b);
  const size = (x) => parseFloat(getComputedStyle(x).fontSize) * zoom(x.getScreenCTM?.());
  const scrolled = (x) => x.closest(".chart:not(.fits), .scrolls");
  const sticksOut = (x) => !scrolled(x) && x.getBoundingClientRect().right > innerWidth;
  return [
    Math.min(...worded.filter((x) => !x.closest("svg")).map(size)),
    Math.min(...worded.filter((x) => x.closest(".role-axis-label, .role-title")).map(size)),
    seen.filter(sticksOut).map((x) => x.outerHTML),
  ];
}"""


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    for kind in ("agent", "team"):
        full_report(kind).save(folder / f"{kind}.html")
    return folder


def counting():
    """Everything in it shows the frame's number, and its rows start at 100."""
    counts, rows = torch.arange(STEPS).float(), range(100, 100 + STEPS)
    pictures = [Image.new("RGB", (20 + step, 20)) for step in range(STEPS)]
    both = Series([HOSTILE, "down"], torch.stack([counts, -counts], 1), counts.long() % 2)
    timeline = Timeline(
        rows,
        [7] * STEPS,
        range(STEPS),
        {"All": rows, HOSTILE: [109, 102]},
        View(films={"Environment": Film(pictures)}, bars={"Bars": both}),
        lines={HOSTILE: Series(["gappy"], counts.where(counts != 5, math.nan))},
        views={
            "best": View("note", {"Actor": Film(pictures, [("black", "0"), ("red", "9")])}),
            HOSTILE: View(HOSTILE, bars={"Entries": both}),
        },
        bookmarks={"Peak": 108},
    )
    return Report("Title", [], timeline)


def test_every_control_moves_every_figure(browse, tmp_path):
    counting().save(tmp_path / "report.html")
    page = browse(tmp_path / "report.html", "#row=103")

    def assert_shows(step):
        widths = "[...document.querySelectorAll('#moment img')].map((x) => x.naturalWidth)"
        page.wait_for_function(f"() => {widths}.every((width) => width == {20 + step})")
        assert page.locator(".bar > :last-child").all_inner_texts()[:2] == [str(step), str(-step)]
        assert page.inner_text(".bar.taken > :first-child") == [HOSTILE, "down"][step % 2]
        assert page.inner_text("#lines figcaption span") == f"gappy {'–' if step == 5 else step}"  # noqa: RUF001
        assert page.inner_text("#step").split() == ["Episode", "7,", "step", str(step)]
        assert page.url.endswith(f"#row={100 + step}")

    assert_shows(3)
    for key, step in (("ArrowRight", 4), ("Shift+ArrowRight", 13), ("Shift+ArrowLeft", 3)):
        page.keyboard.press(key)
        assert_shows(step)
    page.locator("#scrubber").fill("6")
    assert_shows(6)
    page.keyboard.press("ArrowLeft")
    assert_shows(5)
    page.click("#bookmarks a")
    assert_shows(8)
    page.select_option("#clips", index=1)
    assert_shows(9)
    page.focus("#clips")
    page.keyboard.press("ArrowRight")
    assert_shows(2)
    page.select_option("#clips", index=0)
    for index, pictures, bars, note in ((1, 1, 4, HOSTILE), (2, 1, 2, ""), (0, 2, 2, "note")):
        page.select_option("#views select", index=index)
        assert [page.locator(x).count() for x in ("#moment img", ".bar")] == [pictures, bars]
        assert page.inner_text("#note") == note
    assert page.inner_text(".legend").split() == ["0", "9"]
    box = page.locator("#lines svg").bounding_box()
    page.click("#lines svg", position={"x": box["width"] * 11.5 / STEPS, "y": 5})
    assert_shows(11)
    page.click("#play")
    page.wait_for_function("() => play.textContent == 'Play' && scrubber.value == 13")
    assert_shows(13)


def test_a_click_on_any_example_shows_its_frame_and_can_be_taken_back(browse, pages):
    page = browse(pages / "agent.html")
    missed = page.evaluate("""() => [...document.querySelectorAll(".examples a")].filter((x) => {
      x.click();
      const said = step.textContent.replace("\\u00a0", " ").toLowerCase();
      return !x.innerText.split("\\n").includes(said) || clips.value !== x.dataset.clip;
    }).length""")
    assert (missed, page.locator(".examples a").count() > 100) == (0, True)
    example = page.locator(".examples a").nth(40)
    example.click()
    assert abs(page.locator("#timeline").bounding_box()["y"]) < 50
    page.click("#back")
    assert 0 < example.bounding_box()["y"] < 800

    cards = page.locator("#features article:visible")
    page.select_option("#features select", "frequency")
    shares = cards.evaluate_all("(cards) => cards.map((card) => +card.dataset.frequency)")
    assert shares == sorted(shares, reverse=True)
    page.fill("#features input", cards.last.get_attribute("data-feature"))
    assert cards.count() == 1
    before = page.url
    page.keyboard.press("ArrowLeft")
    assert page.url == before

    page.click("#findings li:nth-child(2) summary")
    assert page.inner_text("#findings li:nth-child(2) pre") == full_report("agent").findings[1].code
    page.click("#findings li:nth-child(2) a")
    assert abs(page.locator("h2", has_text="What it represents").bounding_box()["y"]) < 50


@pytest.mark.parametrize("kind", ["agent", "team"])
def test_a_page_is_readable_at_both_widths_and_its_names_stay_text(browse, pages, kind):
    page = browse(pages / f"{kind}.html")
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    for width in (LAPTOP, PHONE):
        page.set_viewport_size({"width": width, "height": 800})
        text, in_charts, sticking_out = page.evaluate(READABILITY)
        assert text >= 11
        assert in_charts >= 7
        assert (sticking_out, page.evaluate("document.documentElement.scrollWidth")) == ([], width)
        assert page.locator(".panel:has(.chart:visible)").count() == len(full_report(kind).panels)
    assert page.locator("b").count() == 0
    for part in ("#findings", "#moment", ".chart:visible", ".scrolls"):
        assert HOSTILE in "".join(page.locator(part).all_text_contents())


def test_a_report_works_inside_a_notebook(browse, tmp_path):
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8">{counting()._repr_html_()}')
    report = browse(tmp_path / "notebook.html").frame_locator("iframe")
    report.locator("#scrubber").fill("2")
    report.locator("#bookmarks a").click()
    report.locator("#step", has_text="step 8").wait_for()
