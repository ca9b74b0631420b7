"""A result's chart for the page: as it is on a laptop, and laid out again for a phone."""

import re
import textwrap
from typing import Any
from zlib import crc32

from markupsafe import Markup

from mechrl.core.charts import to_spec, to_svg
from mechrl.core.result import Result

# In pixels. A plot that is wider than the last has too many parts to squeeze.
PHONE_PLOT, PHONE_CELL, CELLS_WITHOUT_TEXT, WIDEST_SQUEEZED = 230, 8, 18, 480
# A phone shrinks a chart up to this wide, whose text can then still be read. A wider one scrolls.
WIDEST_SHRUNK = 470
PHONE_TITLE = 52  # Characters.
DEFINITION = re.compile(r'(id="|url\(#)(?=(?:clip|gradient_)\d)')


def for_any_screen(result: Result) -> Markup:
    spec = to_spec(result.plot())
    svg = to_svg(spec)
    if _width(svg) <= WIDEST_SHRUNK:
        return _inline(svg, "fits")
    narrow = [to_svg(part) for part in _for_a_phone(spec)]
    parts = [_inline(x, "phone" + " fits" * (_width(x) <= WIDEST_SHRUNK)) for x in narrow]
    return Markup().join([_inline(svg, "laptop fits"), *parts])


def _width(svg: str) -> float:
    return float(svg.partition(' width="')[2].partition('"')[0])


def _inline(svg: str, classes: str) -> Markup:
    """Charts on one page share their ids, and one would take another's colour scale."""
    own = DEFINITION.sub(rf"\1chart{crc32(svg.encode())}-", svg)
    return Markup('<div class="chart {}">{}</div>').format(classes, Markup(own))


def _for_a_phone(spec: dict[str, Any]) -> list[dict[str, Any]]:
    """One chart, or its parts if one of them must scroll, so that the others need not."""
    narrow = _stacked(spec) | {"datasets": spec.get("datasets", {})}
    config = narrow.setdefault("config", {})
    config["legend"] = {**config.get("legend", {}), "orient": "bottom", "columns": 2}
    widths = [part.get("width") for part in narrow.get("vconcat", ())]
    if not any(isinstance(width, int | float) and width > WIDEST_SQUEEZED for width in widths):
        return [narrow]
    shared = {key: narrow[key] for key in ("config", "data", "datasets") if key in narrow}
    return [shared | part for part in narrow["vconcat"]]


def _stacked(spec: Any, shares_rows: bool = False) -> Any:
    """With what stood side by side one above the other, and narrower."""
    if isinstance(spec, list):
        return [_stacked(each, shares_rows) for each in spec]
    if not isinstance(spec, dict):
        return spec
    shares_rows |= "hconcat" in spec
    spec = {key: _stacked(x, shares_rows) for key, x in spec.items() if key != "datasets"}
    if "hconcat" in spec:
        spec["vconcat"] = spec.pop("hconcat")
    rows = spec.get("y")
    if shares_rows and isinstance(rows, dict) and rows.get("type") == "nominal":
        # Side by side, only the first had the rows' names.
        rows["axis"] = (rows.get("axis") or {}) | {"labels": True}
    if isinstance(spec.get("title"), dict):
        spec["title"] |= {
            k: _wrapped(x) for k, x in spec["title"].items() if k in ("text", "subtitle")
        }
    elif "title" in spec and spec.keys() & {"mark", "layer", "vconcat"}:
        spec["title"] = _wrapped(spec["title"])
    width = spec.get("width")
    if isinstance(width, int | float) and width <= WIDEST_SQUEEZED:
        spec["width"] = min(width, PHONE_PLOT)
    elif isinstance(width, dict) and width.get("step") == CELLS_WITHOUT_TEXT:
        spec["width"] = {"step": PHONE_CELL}
    return spec


def _wrapped(text: str | list[str]) -> str | list[str]:
    return textwrap.wrap(text if isinstance(text, str) else " ".join(text), PHONE_TITLE) or ""
