"""Pictures of an episode, with what the agent did in each."""

import base64
import io
from collections.abc import Collection
from typing import Any, NamedTuple

from PIL import Image

from mechrl.core.agent import Agent
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.play import Tick
from mechrl.rollouts.video import shots

LARGEST_SIDE = 320


class Frame(NamedTuple):
    step: int
    png: str
    caption: str


def draw_frames(agent: Agent, env: EnvSource, seed: int, steps: Collection[int]) -> list[Frame]:
    """Play the seed's first episode, and render it at `steps`."""
    return [
        Frame(shot.step, _as_png(shot.picture), _describe(shot.tick, shot.game))
        for shot in shots(agent, env, steps.__contains__, LARGEST_SIDE, seed, 0, max(steps) + 1)
        if shot.tick is not None
    ]


def _as_png(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, format="png")
    return base64.b64encode(file.getvalue()).decode()


def _describe(tick: Tick, game: Any) -> str:
    action, output = tick.actions[0], tick.output[0]
    words = "action " + ", ".join(f"{part:.3g}" for part in action.flatten()[:4].tolist())
    if action.ndim == 0 and hasattr(game, "get_action_meanings"):
        words = game.get_action_meanings()[action]
    if action.ndim == 0 and output.logits is not None:
        words += f" ({output.logits.softmax(-1)[action]:.0%})"
    if output.value is not None and output.value.ndim == 0:
        words += f", value {output.value:.3g}"
    return words
