"""Pictures of an episode, with what the agent did in each."""

import base64
import io
from collections.abc import Collection
from typing import Any, NamedTuple

import gymnasium as gym
from PIL import Image

from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError
from mechrl.rollouts.environments import Env, EnvPool, EnvSource, env_name
from mechrl.rollouts.play import Player, Tick

LARGEST_SIDE = 320


class Frame(NamedTuple):
    step: int
    png: str
    caption: str


def draw_frames(agent: Agent, env: EnvSource, seed: int, steps: Collection[int]) -> list[Frame]:
    """Play the seed's first episode, and render it at `steps`."""
    frames = []
    with EnvPool(agent, env, 1) as pool:
        game = pool.first.unwrapped
        if "rgb_array" not in game.metadata.get("render_modes", ()):
            raise NotApplicableError(f"{env_name(game)} does not render pictures.")
        pool.on_exit.callback(setattr, game, "render_mode", game.render_mode)
        game.render_mode = "rgb_array"
        player = Player(agent, pool, seed)
        episode = player.start(0)
        while episode.step <= max(steps) and not episode.ended:
            step, png = episode.step, _render(game) if episode.step in steps else None
            tick = player.advance([episode])
            frames += [Frame(step, png, _describe(tick, game))] if png else []
    return frames


def _render(game: Env) -> str:
    try:
        pixels: Any = game.render()
    except gym.error.DependencyNotInstalled as error:
        raise NotApplicableError(str(error)) from error
    picture, file = Image.fromarray(pixels), io.BytesIO()
    picture.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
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
