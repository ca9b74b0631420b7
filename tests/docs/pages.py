"""The pages of the manual, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    page.relative_to(ROOT).as_posix().removeprefix("docs/"): page
    for page in sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
}


def blocks(name, language):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[name].read_text(), re.DOTALL | re.MULTILINE)
    return [code for said, code in fenced if re.fullmatch(language, said)]
