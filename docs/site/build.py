"""Build the manual as a site: python docs/site/build.py FOLDER, then serve FOLDER."""

import inspect
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

import mechrl

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# Pages keep their places, so that the same links work in a clone and on the site.
PUBLISHED = (
    "*.md",
    "LICENSE",
    "docs/**/*.md",
    "docs/images/*",
    "probes/*.*",
    "patching/*.*",
    "sae/*.*",
)

# `wrap` and `load` pass their options on to these.
OPTIONS = {
    "mechrl.core.wrap.wrap_module": "Options of wrap",
    "mechrl.adapters.sb3_zip.load": "Options of load, for a zip",
    "mechrl.adapters.decision_transformer.wrap": "Options of wrap, for a Decision Transformer",
}


def public(module):
    """The module's own public names, and its public submodules."""
    own = [name for name, x in vars(module).items() if inspect.getmodule(x) is module]
    names = [name for name in getattr(module, "__all__", own) if not name.startswith("_")]
    return {name: getattr(module, name) for name in names}


def packages(module=mechrl, path="mechrl"):
    yield path, module
    for name, member in public(module).items():
        if inspect.ismodule(member):
            yield from packages(member, f"{path}.{name}")


def reference_page(path, module):
    headings = {
        f"{member.__module__}.{member.__name__}": name
        for is_kind in (inspect.isfunction, inspect.isclass)
        for name, member in public(module).items()
        if is_kind(member)
    }
    entries = [
        f"::: {source}\n    options: {json.dumps({'heading': name, 'toc_label': name})}"
        for source, name in (headings | OPTIONS if module is mechrl else headings).items()
    ]
    return "\n\n".join([f"# {path}", inspect.getdoc(module) or "", *entries])


def gather(folder):
    """Write the pages and the settings."""
    for source in (path for pattern in PUBLISHED for path in ROOT.glob(pattern)):
        copy = folder / "pages" / source.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    (folder / "pages" / "api").mkdir()
    for path, module in packages():
        (folder / "pages" / "api" / f"{path}.md").write_text(reference_page(path, module), "utf-8")
    settings = yaml.safe_load((HERE / "mkdocs.yml").read_bytes())
    settings["nav"].append({"API reference": [{path: f"api/{path}.md"} for path, _ in packages()]})
    (folder / "mkdocs.yml").write_text(yaml.safe_dump(settings, sort_keys=False))


def build(destination):
    with tempfile.TemporaryDirectory() as folder:
        gather(Path(folder))
        subprocess.run(
            [sys.executable, "-m", "zensical", "build", "--strict"], cwd=folder, check=True
        )
        shutil.copytree(Path(folder) / "site", destination, dirs_exist_ok=True)


if __name__ == "__main__":
    build(*sys.argv[1:])
