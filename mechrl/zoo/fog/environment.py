"""The bundled mazes in a fog: no goals, and a view of the nearest tiles only."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from mechrl.zoo.maze.environment import Maze
from mechrl.zoo.maze.layout import Layout, generate, walls

ENV_ID = "mechrl/Fog-v0"
STEPS = 64
START = (1, 1)
VIEW_SHAPE = (3, 3)


class Fog(gym.ObservationWrapper[np.ndarray, Any, np.ndarray]):
    """The walls on the 3 by 3 tiles around the mouse, which do not say where it is.

    Args:
        unseen: Use only floor plans that the bundled model was not trained on, or only the others.
        render_mode: "rgb_array" draws the whole maze.
    """

    metadata = Maze.metadata

    def __init__(self, unseen: bool = True, render_mode: str | None = None) -> None:
        self.maze = EmptyMaze(unseen=unseen, render_mode=render_mode)
        super().__init__(self.maze)
        self.observation_space = spaces.Box(0, 1, VIEW_SHAPE)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        row, column = self.maze.layout.mouse
        return observation[0, row - 1 : row + 2, column - 1 : column + 2].copy()


class EmptyMaze(Maze):
    """Every episode starts in the same corner, so the way taken tells the position."""

    def _new_layout(self) -> Layout:
        layout = generate(self.np_random, unseen=self.unseen)
        return replace(layout, mouse=START, cheese=None, gem=None)

    def concept_labels(self) -> dict[str, Any]:
        row, column = self.layout.mouse
        return {"mouse_x": column, "mouse_y": row, "walls": walls(self.layout.floor).copy()}


gym.register(ENV_ID, f"{__name__}:Fog", max_episode_steps=STEPS)
