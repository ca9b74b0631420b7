"""Every Python example in the manual runs as it is written, and the tutorials find what they say."""

import pytest

from tests.docs.pages import PAGES, blocks
from tests.docs.readers import READERS

PYTHON = r"py\w*"


def probing(scores, move, column, **_):
    learned = scores.to_frame().query("learned")
    assert set(learned.concept) >= {"cheese_distance", "cheese_action"}
    assert set(learned.site) == {"hidden"}
    assert scores.values.argmax() == 0  # mouse_x at rooms
    assert move.matters
    assert not column.matters


def circuits(effects, channels, knocked, played, **_):
    sizes = effects.values["tiles"].abs().mean(0)
    assert sizes[channels].sum() > 0.99 * sizes.sum()
    assert knocked.to_frame()["return"][1] == pytest.approx(0.5, abs=0.1)
    assert played.to_frame().kept[1:3].tolist() == pytest.approx([0.9, 0], abs=0.15)


def steering(curve, **_):
    heights = curve.to_frame().measured
    assert heights[2] - heights[0] == pytest.approx(80, abs=20)
    assert curve.slope_over_control().low > 0


def teams(credit, shares, **_):
    assert credit.estimate("agent_1").mean < 0.75 * credit.values.sum(1).mean() < 0
    assert shares.estimate("agent_1").high < 0 < shares.estimate("agent_0").low


CLAIMS = {f"tutorials/{check.__name__}.md": check for check in (probing, circuits, steering, teams)}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, PYTHON)])
def test_a_pages_examples_run_in_order(page, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    if "hf://owner/repo" in "".join(blocks(page, PYTHON)):
        request.getfixturevalue("remote")
    brought = READERS[page](request.getfixturevalue("agents")) if page in READERS else iter(())
    names = {}
    for snippet in blocks(page, PYTHON):
        names |= next(brought, {})
        exec(compile(snippet, page, "exec"), names)
    assert next(brought, None) is None, "An example has gone from the page."
    if page.startswith("tutorials/"):
        CLAIMS[page](**names)
