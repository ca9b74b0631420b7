import math

import pytest
import torch
from markupsafe import Markup
from PIL import Image

import mechrl
from mechrl.report.page import Panel, Report
from mechrl.report.timeline import Series, Timeline, View

HOSTILE, STEPS = "</script><b>", 10


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    counts = torch.arange(STEPS).float()
    pictures = [Image.new("RGB", (20 + step, 20)) for step in range(STEPS)]
    both = Series([HOSTILE, "down"], torch.stack([counts, -counts], 1), counts.long() % 2)
    timeline = Timeline(
        STEPS,
        pictures,
        bars={"Bars": both},
        lines={HOSTILE: Series(["gappy"], counts.where(counts != 5, math.nan))},
        views={
            "best": View("first note", {"Actor": pictures[::-1]}),
            HOSTILE: View(HOSTILE, bars={"Entries": both}),
        },
        bookmarks={"Peak": 8},
    )
    result = mechrl.evaluate(mechrl.load("memory-gru"), episodes=2)
    panel = Panel("Panel", [], result, "", "", extra=Markup('<p id="example" data-row="6">x</p>'))
    path = tmp_path_factory.mktemp("report") / "report.html"
    Report("Title", [panel], timeline).save(path)
    return path


def test_every_control_moves_every_figure(browse, report):
    page = browse(report, "#step=3")

    def assert_shows(step):
        page.wait_for_function(
            f"() => document.querySelector('#moment img').naturalWidth == {20 + step}"
        )
        assert page.locator(".bar > :last-child").all_inner_texts() == [str(step), str(-step)]
        assert page.inner_text(".bar.taken > :first-child") == [HOSTILE, "down"][step % 2]
        assert page.url.endswith(f"#step={step}")

    assert_shows(3)
    page.keyboard.press("ArrowRight")
    assert_shows(4)
    assert page.inner_text("#lines figcaption span") == "gappy 4"
    page.focus("#scrubber")
    page.keyboard.press("ArrowRight")
    assert_shows(5)
    assert not page.inner_text("#lines figcaption span")[-1].isdigit()
    page.click("#example")
    assert_shows(6)
    page.click("#bookmarks a")
    assert_shows(8)
    page.click("#lines svg", position={"x": 5, "y": 5})
    assert_shows(0)
    page.click("#play")
    page.wait_for_function("() => play.textContent == 'Play' && scrubber.value == 9")


def test_views_change_and_names_stay_text_on_a_phone(browse, report):
    page = browse(report, width=375)
    assert page.locator("#moment img").count() == 2
    page.select_option("#views select", index=1)
    assert page.locator("#moment img").count() == 1
    assert page.inner_text("#views .caption") == HOSTILE
    assert page.locator("b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 375
