"""What the report's scrubber moves through: pictures, bars and lines, frame by frame."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxtyping import Float, Int
from PIL import Image
from torch import Tensor

from mechrl.report.pictures import data_uris

MOST_BARS = 18
# With the feature cards' pictures, a video and the charts, this keeps a page under 15 MB.
PICTURE_BYTES = 8_000_000


@dataclass(frozen=True)
class Series:
    """Named numbers in each frame, on one scale. `marked` is the one to stress in each frame."""

    names: Sequence[str]
    values: Float[Tensor, "frame name"]
    marked: Int[Tensor, " frame"] | None = None
    ends: tuple[float, float] | None = None
    most: int = MOST_BARS

    def to_json(self) -> dict[str, Any]:
        """The `most` largest, in their order, with null for a number that is missing."""
        values = self.values.reshape(len(self.values), -1).double()
        kept = values.nan_to_num(0).abs().mean(0).argsort(descending=True, stable=True)[: self.most]
        columns = kept.sort().values.tolist()
        marked = [] if self.marked is None else self.marked.tolist()
        return {
            "names": [self.names[column] for column in columns],
            "omitted": values.shape[1] - len(columns),
            "values": [list(map(_rounded, row)) for row in values[:, columns].tolist()],
            "marked": [columns.index(x) if x in columns else None for x in marked],
            "ends": self.ends,
        }


@dataclass(frozen=True)
class Film:
    """A picture for each frame. `legend` has a scale's colours in order, each with its label."""

    pictures: Sequence[Image.Image]
    legend: Sequence[tuple[str, str]] = ()


@dataclass
class View:
    """Pictures and bars by their captions, and a `note` on how to read them."""

    note: str = ""
    films: dict[str, Film] = field(default_factory=dict)
    bars: dict[str, Series] = field(default_factory=dict)


@dataclass
class Timeline:
    """Some rows of a recording, each one a frame, to which analyses add as they run.

    The reader scrubs through one of the `clips` at a time, and picks one of the `views` to see beside
    what is `always` shown. Clips and `bookmarks` hold rows. The page opens with the first of each.
    """

    rows: Sequence[int]
    episode: Sequence[int]
    step: Sequence[int]
    clips: Mapping[str, Sequence[int]]
    always: View = field(default_factory=View)
    lines: dict[str, Series] = field(default_factory=dict)
    views: dict[str, View] = field(default_factory=dict)
    bookmarks: dict[str, int] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Whatever has an order is a list of pairs, since JSON objects have none."""
        films = sum(len(view.films) for view in (self.always, *self.views.values()))
        allowance = PICTURE_BYTES // max(films, 1)
        return {
            "rows": list(self.rows),
            "episode": list(self.episode),
            "step": list(self.step),
            "clips": [(name, list(rows)) for name, rows in self.clips.items()],
            "always": _view_json(self.always, allowance),
            "views": [(name, _view_json(view, allowance)) for name, view in self.views.items()],
            "lines": [(title, series.to_json()) for title, series in self.lines.items()],
            "bookmarks": list(self.bookmarks.items()),
        }


def _view_json(view: View, bytes_for_a_film: int) -> dict[str, Any]:
    return {
        "note": view.note,
        "films": [
            (title, data_uris(film.pictures, bytes_for_a_film), list(film.legend))
            for title, film in view.films.items()
        ],
        "bars": [(title, series.to_json()) for title, series in view.bars.items()],
    }


def _rounded(number: float) -> float | None:
    return float(f"{number:.4g}") if math.isfinite(number) else None
