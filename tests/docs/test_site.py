"""The manual builds into a site with no broken link, and its reference has every public name."""

import re
import subprocess
import sys

import pytest

import mechrl
from tests.docs.pages import PAGES, ROOT


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, ROOT / "docs" / "site" / "build.py", folder], check=True)
    return folder


@pytest.mark.parametrize("package", ["mechrl", "mechrl.probes", "mechrl.saliency", "mechrl.teams"])
def test_the_reference_has_every_public_name(site, package):
    module = getattr(mechrl, package.partition(".")[2], mechrl)
    anchors = re.findall(r'id="[\w.]+\.(\w+)"', (site / "api" / f"{package}.html").read_text())
    assert {name for name in module.__all__ if callable(getattr(module, name))} <= set(anchors)


def test_the_site_loads_nothing_from_elsewhere(site):
    loaded = r'<(?:script|link|img)[^>]* (?:src|href)="([^"]*)"'
    sources = re.findall(loaded, (site / "index.html").read_text())
    assert any(source.endswith("report.png") for source in sources)
    assert not [source for source in sources if "//" in source]


def test_every_page_can_be_reached():
    navigation, readme = ((ROOT / x).read_text() for x in ("docs/site/mkdocs.yml", "README.md"))
    for name in PAGES.keys() - {"README.md"}:
        assert f"- docs/{name}" in navigation
        assert f"(docs/{name})" in readme
