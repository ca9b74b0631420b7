"""What the report's scrubber moves through: pictures, bars and lines, step by step."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxtyping import Float, Int
from PIL import Image
from torch import Tensor

from mechrl.core.actions import ILLEGAL
from mechrl.core.agent import Agent
from mechrl.rollouts.environments import EnvPool, EnvSource
from mechrl.rollouts.rollout import Rollout

MOST_BARS = 18


@dataclass(frozen=True)
class Series:
    """Named numbers at each step, on one scale. `marked` is the one to stress at each step."""

    names: Sequence[str]
    values: Float[Tensor, "step name"]
    marked: Int[Tensor, " step"] | None = None

    def to_json(self) -> dict[str, Any]:
        """The largest ones, in their order, with null for a number that is missing."""
        values = self.values.reshape(len(self.values), -1).double()
        kept = values.nan_to_num(0).abs().mean(0).argsort(descending=True, stable=True)[:MOST_BARS]
        columns = kept.sort().values.tolist()
        return {
            "names": [self.names[column] for column in columns],
            "omitted": values.shape[1] - len(columns),
            "values": [list(map(_rounded, row)) for row in values[:, columns].tolist()],
            "marked": [] if self.marked is None else [self.names[n] for n in self.marked.tolist()],
        }


@dataclass(frozen=True)
class View:
    """One of several ways to explain each step, of which the reader picks one. Keys are captions."""

    note: str
    pictures: Mapping[str, Sequence[Image.Image]] = field(default_factory=dict)
    bars: Mapping[str, Series] = field(default_factory=dict)


@dataclass
class Timeline:
    """Analyses add to it as they run. The first of `views` is the one that the page opens with."""

    steps: int
    pictures: Sequence[Image.Image] = ()
    bars: dict[str, Series] = field(default_factory=dict)
    lines: dict[str, Series] = field(default_factory=dict)
    views: dict[str, View] = field(default_factory=dict)
    bookmarks: dict[str, int] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Whatever has an order is a list of pairs, since JSON objects have none."""
        always = View("", {"Environment": self.pictures} if self.pictures else {}, self.bars)
        return {
            "steps": self.steps,
            "always": _view_json(always),
            "views": [(name, _view_json(view)) for name, view in self.views.items()],
            "lines": [(title, series.to_json()) for title, series in self.lines.items()],
            "bookmarks": list(self.bookmarks.items()),
        }


def timeline_of(agent: Agent, env: EnvSource, shown: Rollout) -> Timeline:
    """The decisions, value and rewards in the first steps of one episode."""
    timeline, rewards = Timeline(len(shown)), shown.rewards.reshape(len(shown), -1).sum(1)
    timeline.bars |= _decisions(agent, env, shown)
    outputs = shown.outputs
    value = outputs.value if outputs.q is None or outputs.value is not None else outputs.q.amax(-1)
    if value is not None and value.ndim == 1:
        timeline.lines["Value"] = Series(["value"], value)
        # Not the TD error: the agent's discount, and the scale of its rewards, are not known.
        for name, change in (("rise", value.diff()), ("fall", -value.diff())):
            if (change > 0).any():
                timeline.bookmarks[f"Largest {name} in value"] = int(change.argmax())
    timeline.lines["Reward"] = Series(["reward"], rewards)
    return timeline


def _decisions(agent: Agent, env: EnvSource, shown: Rollout) -> dict[str, Series]:
    outputs, actions = shown.outputs, shown.actions
    scores = outputs.scores
    if scores is None or scores.ndim != 2:
        parts = actions.reshape(len(actions), -1)
        return {"Action": Series([f"action[{n}]" for n in range(parts.shape[1])], parts)}
    names = action_names(agent, env, scores.shape[1])
    if outputs.logits is None:
        legal = scores.masked_fill(scores <= ILLEGAL, math.nan)
        return {"Q-values, with the action taken in bold": Series(names, legal, actions)}
    return {
        "Probabilities, with the action taken in bold": Series(names, scores.softmax(1), actions)
    }


def action_names(agent: Agent, env: EnvSource, count: int) -> list[str]:
    with EnvPool(agent, env, 1) as pool:
        game: Any = pool.first.unwrapped
        names = game.get_action_meanings() if hasattr(game, "get_action_meanings") else []
    # A wrapper may have changed the actions.
    return names if len(names) == count else [f"action {n}" for n in range(count)]


def _view_json(view: View) -> dict[str, Any]:
    return {
        "note": view.note,
        "pictures": [(title, list(map(data_uri, each))) for title, each in view.pictures.items()],
        "bars": [(title, series.to_json()) for title, series in view.bars.items()],
    }


def data_uri(picture: Image.Image) -> str:
    file = io.BytesIO()
    # A game's few flat colours are smaller, and sharper, without loss.
    picture.save(file, "webp", lossless=picture.getcolors(64) is not None, quality=80, method=2)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"


def _rounded(number: float) -> float | None:
    return float(f"{number:.4g}") if math.isfinite(number) else None
