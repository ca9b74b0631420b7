"""The manual's examples run as they are written."""

import re
from pathlib import Path

import pytest

from mechrl.zoo import NAMES

ROOT = Path(__file__).parents[1]


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), flags=re.DOTALL)


def runs_on_its_own(page):
    """Other pages start from the reader's own network or files."""
    first = next(iter(snippets(page)), "")
    return "import mechrl" in first and any(f'mechrl.load("{name}"' in first for name in NAMES)


PAGES = sorted(filter(runs_on_its_own, [ROOT / "README.md", *ROOT.glob("docs/*.md")]))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), names)
    assert names.keys() & {"agent", "team"}


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("[a-z]*/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
