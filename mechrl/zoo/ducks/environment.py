"""Four rooms around a hall, with a tagged duck in each. After DaxDucks (Roy et al., 2022)."""

from collections.abc import Mapping
from math import nan
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from jaxtyping import Float, Int, UInt8

from mechrl.rollouts.games import OBSERVATION_NAMES

ENV_ID = "mechrl/Ducks-v0"
STEPS, RESHUFFLE = 48, 0.1
# An action heads for the room of its name.
ROOMS = ("north", "east", "south", "west")
TAGS = ("red", "green", "blue", "yellow")
HALL, NO_TAG = len(ROOMS), len(TAGS)
FEATURES = OBSERVATION_NAMES["mechrl/Ducks"]
PLACES, SIGHTS = np.eye(HALL + 1, dtype=np.float32), np.eye(NO_TAG + 1, NO_TAG, dtype=np.float32)

TILE_PIXELS = 32
DIRECTIONS = ((-1, 0), (0, 1), (1, 0), (0, -1), (0, 0))
WALL, FLOOR, SHUT, AGENT = (55, 60, 72), (245, 243, 238), (200, 198, 192), (20, 20, 20)
# The last is for a duck whose tag is out of sight.
TAG_COLOURS = ((213, 94, 0), (0, 158, 115), (0, 114, 178), (240, 200, 40), (138, 143, 152))


class Houses:
    """The rules, for many copies at once. `tags[copy, room]` is the tag on that room's duck."""

    def __init__(self, count: int, rng: np.random.Generator, reshuffle: float = RESHUFFLE) -> None:
        self.reshuffle, self.copies = reshuffle, np.arange(count)
        self.tags = _shuffled(count, rng)
        self.wanted = rng.integers(len(TAGS), size=count)
        self.place, self.shut = np.full(count, HALL), np.ones(count, dtype=bool)

    @property
    def room(self) -> Int[np.ndarray, " copy"]:
        """Where the wanted tag is."""
        return (self.tags == self.wanted[:, None]).argmax(1)

    @property
    def in_sight(self) -> Int[np.ndarray, " copy"]:
        return np.where(self.place == HALL, NO_TAG, self.tags[self.copies, self.place % HALL])

    def observe(self) -> Float[np.ndarray, "copy feature"]:
        parts = [PLACES[self.place], SIGHTS[self.wanted], SIGHTS[self.in_sight], self.shut[:, None]]
        return np.concatenate(parts, axis=1)

    def step(
        self, actions: Int[np.ndarray, " copy"], rng: np.random.Generator
    ) -> Float[np.ndarray, " copy"]:
        found = (actions == self.place) & (self.in_sight == self.wanted)
        leaves = found | ((actions + 2) % HALL == self.place)
        enters = (self.place == HALL) & ~self.shut
        self.place, self.shut = np.where(enters, actions, np.where(leaves, HALL, self.place)), found
        # Nothing is drawn within a trial, so a seed gives every policy the same run of trials.
        if count := int(found.sum()):
            self.wanted[found] = rng.integers(len(TAGS), size=count)
            moved = rng.random((count, 1)) < self.reshuffle
            self.tags[found] = np.where(moved, _shuffled(count, rng), self.tags[found])
        return found.astype(np.float32)


def _shuffled(count: int, rng: np.random.Generator) -> Int[np.ndarray, "copy room"]:
    return rng.random((count, len(ROOMS))).argsort(1)


class Ducks(gym.Env[np.ndarray, Any]):
    """Each trial names a tag, and pays 1 for touching the duck that wears it.

    A trial starts in the hall, whose doors stay shut for one step. A step into a room shows its
    duck's tag; one more in the same direction touches the duck, and one the other way goes back.
    Between trials the tags are dealt again with probability `reshuffle`, and nothing shows it.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, reshuffle: float = RESHUFFLE, render_mode: str | None = None) -> None:
        if not 0 <= reshuffle <= 1:
            raise ValueError(f"reshuffle is a probability, but got {reshuffle!r}.")
        self.reshuffle, self.render_mode = reshuffle, render_mode
        self.observation_space = spaces.Box(0, 1, (len(FEATURES),))
        self.action_space = spaces.Discrete(len(ROOMS))

    def reset(
        self, *, seed: int | None = None, options: Mapping[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.house = Houses(1, self.np_random, self.reshuffle)
        return self.house.observe()[0], {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < len(ROOMS):
            raise ValueError(f"An action is 0 to 3, for {', '.join(ROOMS)}, but got {action}.")
        reward = self.house.step(np.array([action]), self.np_random)
        return self.house.observe()[0], float(reward[0]), False, False, {}

    def render(self) -> Any:
        return draw(self.house) if self.render_mode == "rgb_array" else None

    def get_action_meanings(self) -> list[str]:
        return list(ROOMS)

    def concept_labels(self) -> dict[str, Any]:
        """The wanted tag and its true room, every tag's room, and the room that the agent is in."""
        house = self.house
        rooms, tag, place = house.tags[0].argsort().tolist(), int(house.wanted[0]), house.place[0]
        return {
            "tag": tag,
            "room": rooms[tag],
            **{f"{name}_room": room for name, room in zip(TAGS, rooms, strict=True)},
            "trial_start": bool(house.shut[0]),
            "choice": nan if place == HALL else int(place),
        }


def draw(house: Houses) -> UInt8[np.ndarray, "height width 3"]:
    """The first copy as the agent knows it. The agent wears the colour that it is looking for."""
    picture = np.full((5 * TILE_PIXELS, 5 * TILE_PIXELS, 3), WALL, dtype=np.uint8)

    def paint(place: int, depth: int, colour: tuple[int, ...], margin: int = 0) -> None:
        top, left = ((2 + depth * step) * TILE_PIXELS + margin for step in DIRECTIONS[place])
        side = TILE_PIXELS - 2 * margin
        picture[top : top + side, left : left + side] = colour

    paint(HALL, 0, FLOOR)
    for room in range(len(ROOMS)):
        paint(room, 1, SHUT if house.shut[0] else FLOOR)
        paint(room, 2, FLOOR)
        paint(room, 2, TAG_COLOURS[house.in_sight[0] if house.place[0] == room else NO_TAG], 7)
    paint(house.place[0], 1, AGENT, 5)
    paint(house.place[0], 1, TAG_COLOURS[house.wanted[0]], 10)
    return picture


gym.register(ENV_ID, f"{__name__}:Ducks", max_episode_steps=STEPS)
