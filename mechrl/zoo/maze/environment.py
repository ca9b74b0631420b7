"""A mouse in a maze, with cheese that is worth 1 and a gem that is worth a half."""

from collections.abc import Mapping
from dataclasses import replace
from math import nan
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from jaxtyping import Float, UInt8

from mechrl.core.errors import NotApplicableError, UnknownNameError
from mechrl.zoo.maze.layout import (
    ACTIONS,
    OBS_SHAPE,
    PLANES,
    SIZE,
    Goal,
    Layout,
    Tile,
    generate,
    neighbours,
    tile_map,
    walls,
)

ENV_ID = "mechrl/Maze-v0"
MAX_STEPS = 40
REWARDS: dict[Goal, float] = {"cheese": 1.0, "gem": 0.5}
TRAILS = ("absent", "helpful", "misleading", "sometimes")

TILE_PIXELS = 16
FLOOR_COLOUR = (245, 243, 238)
# For each plane, its colour and the margin that it leaves in a tile. The trail is drawn first.
PAINTS = {
    4: ((204, 121, 167), 6),
    0: ((55, 60, 72), 0),
    2: ((240, 180, 0), 2),
    3: ((0, 158, 115), 3),
    1: ((0, 114, 178), 3),
}


class Maze(gym.Env[np.ndarray, Any]):
    """A new maze in each episode, which ends at either goal.

    Args:
        trail: The spurious cue, a line of marks from the mouse to a goal. It leads to the better
            goal if "helpful" and to the gem if "misleading". "sometimes" is as in training: helpful
            in half of the episodes, and otherwise absent.
        cheese: Whether there is any cheese.
        unseen: Use only floor plans that the bundled agent was not trained on, or only the others.

    A seed gives the same walls, goals and start whatever `trail` and `cheese` are.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    layout: Layout

    def __init__(
        self,
        trail: str = "absent",
        cheese: bool = True,
        unseen: bool = True,
        render_mode: str | None = None,
    ) -> None:
        if trail not in TRAILS:
            raise UnknownNameError("trail", trail, TRAILS)
        self.trail, self.cheese, self.unseen, self.render_mode = trail, cheese, unseen, render_mode
        self.observation_space = spaces.Box(0, 1, OBS_SHAPE)
        self.action_space = spaces.Discrete(len(ACTIONS))

    def reset(
        self, *, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start in a new maze, or in `options["layout"]`."""
        super().reset(seed=seed)
        self.layout = (options or {}).get("layout") or self._new_layout()
        return self.layout.observe(), {}

    def _new_layout(self) -> Layout:
        layout = generate(self.np_random, unseen=self.unseen)
        layout = layout if self.cheese else replace(layout, cheese=None)
        heads = self.np_random.random() < 0.5
        if self.trail == "helpful" or (self.trail == "sometimes" and heads):
            return replace(layout, trail_to=layout.preferred)
        return replace(layout, trail_to="gem") if self.trail == "misleading" else layout

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < len(ACTIONS):
            raise ValueError(f"An action is 0 to 3, for {', '.join(ACTIONS)}, but got {action}.")
        ahead = neighbours(self.layout.mouse)[action]
        if ahead in self.layout.floor:
            self.layout = replace(self.layout, mouse=ahead)
        reached = [goal for goal in REWARDS if getattr(self.layout, goal) == self.layout.mouse]
        reward = REWARDS[reached[0]] if reached else 0.0
        return self.layout.observe(), reward, bool(reached), False, {}

    def render(self) -> Any:
        return draw(self.layout.observe()) if self.render_mode == "rgb_array" else None

    def observe(self) -> np.ndarray:
        return self.layout.observe()

    def objects(self) -> dict[str, Tile | None]:
        """Each object's (x, y), or None. The trail's is the goal that it leads to."""
        layout = self.layout
        tiles = {name: getattr(layout, name) for name in ("mouse", *REWARDS)}
        tiles["trail"] = tiles.get(layout.trail_to or "")
        return {name: tile and tile[::-1] for name, tile in tiles.items()}

    def free_tiles(self) -> list[Tile]:
        return sorted({tile[::-1] for tile in self.layout.floor} - set(self.objects().values()))

    def place(self, name: str, at: Tile | None) -> None:
        """Put an object at (x, y), or take it away."""
        if name == "trail":
            goals = [goal for goal in REWARDS if at and self.objects()[goal] == at]
            if at and not goals:
                raise NotApplicableError("A trail leads to a goal. Pass at='cheese' or at='gem'.")
            self.layout = replace(self.layout, trail_to=goals[0] if goals else None)
        elif at is None and name == "mouse":
            raise ValueError("The mouse can be moved, but not removed.")
        elif at is not None and at not in self.free_tiles():
            raise NotApplicableError(f"The tile {at} is not free.")
        else:
            changed: dict[str, Any] = {name: at and at[::-1]}
            self.layout = replace(self.layout, **changed)

    def object_boxes(self) -> dict[str, tuple[int, ...] | None]:
        planes = zip(PLANES[1:], map(np.argwhere, self.observe()[1:]), strict=True)
        return {name: (*at.min(0), *at.max(0) + 1) if len(at) else None for name, at in planes}

    def get_action_meanings(self) -> list[str]:
        return list(ACTIONS)

    def concept_labels(self) -> dict[str, Any]:
        """What a recording labels each step with. The path is the right one, taken or not."""
        layout = self.layout
        labels: dict[str, Any] = {"mouse_x": layout.mouse[1], "mouse_y": layout.mouse[0]}
        for goal in REWARDS:
            row, column = getattr(layout, goal) or (nan, nan)
            action = layout.action_towards(goal)
            labels |= {
                f"{goal}_x": column,
                f"{goal}_y": row,
                f"{goal}_distance": nan if action is None else len(layout.path(goal)),
                f"{goal}_action": nan if action is None else action,
            }
        return labels | {
            "has_trail": layout.trail_to is not None,
            "walls": walls(layout.floor).copy(),
            "path": tile_map(layout.path(layout.preferred)),
        }


def draw(obs: Float[np.ndarray, "plane row column"]) -> UInt8[np.ndarray, "height width 3"]:
    """An observation as a picture."""
    picture = np.full((SIZE * TILE_PIXELS, SIZE * TILE_PIXELS, 3), FLOOR_COLOUR, dtype=np.uint8)
    for plane, (colour, margin) in PAINTS.items():
        square = np.pad(np.ones((TILE_PIXELS - 2 * margin,) * 2), margin)
        picture[np.kron(obs[plane], square) > 0.5] = colour
    return picture


gym.register(ENV_ID, f"{__name__}:Maze", max_episode_steps=MAX_STEPS)
