"""Where each of a game's objects is in the agent's observation, read from the game's state."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium.vector.utils import create_empty_array
from jaxtyping import Bool, Float
from torch import Tensor

from mechrl.core import tree
from mechrl.core.errors import NotApplicableError
from mechrl.core.inputs import as_tensor
from mechrl.core.layout import as_planes, picture_axes
from mechrl.rollouts.branching import LocalPool, revisit
from mechrl.rollouts.concepts import entry_names
from mechrl.rollouts.environments import Env, EnvSource, env_name, is_atari, plain_name
from mechrl.rollouts.games import SCREEN_BOXES, Box, ready_made_labels
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.sight import can_observe, frames_stacked, observe, observe_screen

# By object: top, left, bottom and right in each row, the last two exclusive. NaN is out of sight.
Boxes: TypeAlias = dict[str, Float[Tensor, "batch 4"]]

ABSENT: Box = (np.nan,) * 4
# The middles of squares that are painted on the screen, to see where they land.
MARKS, MARK_SIDE = np.array([(70, 40), (160, 120), (110, 100)]), 20


def object_boxes(rollout: Rollout, env: EnvSource = None) -> Boxes:
    """Each object's box in each recorded row, in the pixels of a saliency map.

    A box holds its object in all the frames of a stack. `env` is where the rollout was recorded, by
    default the agent's own environment.
    """
    if rollout.agent is None:
        raise NotApplicableError("Boxes need the agent and its game. Record with mechrl.record.")
    pool = LocalPool(rollout.agent, env, 1)
    with pool:
        if env_name(pool.first) != rollout.settings.get("env"):
            raise NotApplicableError(
                f"The rollout was recorded in {rollout.settings.get('env')}, and not in "
                f"{env_name(pool.first)}. Pass env=."
            )
        pool.first.reset(seed=0)
        locator, past = Locator(pool.first), range(frames_stacked(pool.first))
        if locator.from_labels is not None:
            return union(locator.from_labels(_Earlier(rollout, back)) for back in past)
        if locator.entries:
            return stacked([locator.entries] * len(rollout))
        seen = {(i, t): locator(game) for i, t, game in revisit(rollout, pool, past[-1])}
    rows = list(zip(rollout.episode.tolist(), rollout.step.tolist(), strict=True))
    return union(stacked([seen.get((i, t - back), {}) for i, t in rows]) for back in past)


class Locator:
    """Finds the objects in the newest frame, for any copy of an environment that has been reset.

    `own` adds objects: functions of the environment that give a box or None, in screen pixels for an
    Atari game and otherwise in those of the observation.
    """

    def __init__(self, env: Env, own: Mapping[str, Callable[[Env], Any]] | None = None) -> None:
        self._env, self._own, game = env, own or {}, env.unwrapped
        self._on_screen = SCREEN_BOXES.get(getattr(game, "_game", ""))
        self.from_labels = self._from_labels if self._on_screen else None
        self._labels = ready_made_labels(env)
        self._tiles = hasattr(game, "gen_obs") and can_observe(env)
        self._asks = hasattr(game, "object_boxes")
        self.entries = {} if self._asks or self._tiles or is_atari(env) else _entries(env)
        if not (self._own or self._on_screen or self._tiles or self._asks or self.entries):
            raise NotApplicableError(
                f"No objects are known in {env_name(env)}. Pass boxes of your own, or give the game "
                "an object_boxes() method."
            )
        if self._asks and _picture_size(env) != _picture_size(game):
            raise NotApplicableError(
                "A wrapper reshapes the picture that object_boxes() refers to."
            )

    def __call__(self, env: Env) -> dict[str, Box]:
        own = {name: _as_box(name, find(env)) for name, find in self._own.items()}
        if is_atari(env):
            known = self._on_screen(self._labels(env)) if self._on_screen and self._labels else {}
            return {name: tuple(self._shown(box).tolist()) for name, box in (known | own).items()}
        if self._asks:
            given = env.unwrapped.object_boxes()  # type: ignore[attr-defined]
            return {name: _as_box(name, box) for name, box in given.items()} | own
        return (_minigrid_boxes(env) if self._tiles else self.entries) | own

    def _from_labels(self, labels: Any) -> Boxes:
        boxes = self._on_screen(labels) if self._on_screen else {}
        return {name: self._shown(box).expand(len(labels), 4) for name, box in boxes.items()}

    @cached_property
    def _geometry(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The scale and the offset from the screen to the observation, and the latter's size."""
        scale, offset = screen_to_picture(self._env)
        return np.tile(scale, 2), np.tile(offset, 2), np.tile(_picture_size(self._env), 2)

    def _shown(self, box: Box) -> Float[Tensor, "*batch 4"]:
        scale, offset, size = self._geometry
        edges = (np.stack(np.broadcast_arrays(*box), -1) * scale + offset).round(1).clip(0, size)
        edges = np.concatenate([np.floor(edges[..., :2]), np.ceil(edges[..., 2:])], -1)
        is_seen = (edges[..., 2:] > edges[..., :2]).all(-1, keepdims=True)
        return torch.from_numpy(np.where(is_seen, edges, np.nan)).float()


def screen_to_picture(env: Env) -> tuple[Float[np.ndarray, " 2"], Float[np.ndarray, " 2"]]:
    """The scale and the offset, down and across, of whatever crop and resize the wrappers make."""
    blank = np.zeros(env.unwrapped.ale.getScreenDims(), np.uint8)  # type: ignore[attr-defined]
    plain, middles = _planes(observe_screen(env, blank)), []
    for top, left in MARKS - MARK_SIDE // 2:
        screen = blank.copy()
        screen[top : top + MARK_SIDE, left : left + MARK_SIDE] = 255
        lit = (_planes(observe_screen(env, screen)) - plain).abs().sum(0)
        sums = lit.sum(1), lit.sum(0)
        middles.append([float((torch.arange(len(x)) + 0.5) @ x / x.sum()) for x in sums])
    first, second, third = np.array(middles)
    scale = (second - first) / (MARKS[1] - MARKS[0])
    offset = first - scale * MARKS[0]
    if not (scale > 0).all() or not np.allclose(MARKS[2] * scale + offset, third, atol=1):
        raise NotApplicableError(
            "The observation is not a crop and resize of the screen, so objects cannot be placed in it."
        )
    return scale, offset


def stacked(rows: list[Mapping[str, Box]]) -> Boxes:
    names = dict.fromkeys(name for row in rows for name in row)
    return {n: torch.tensor([row.get(n, ABSENT) for row in rows]).float() for n in names}


def union(frames: Iterable[Boxes]) -> Boxes:
    """For each object, the smallest box that holds it in all the frames in which it is seen."""
    whole: Boxes = {}
    for frame in frames:
        for name, new in frame.items():
            old = whole.get(name, new)
            whole[name] = torch.cat([old.fmin(new)[:, :2], old.fmax(new)[:, 2:]], 1)
    return whole


class _Earlier:
    """A rollout's labels as they were some steps before each row."""

    def __init__(self, rollout: Rollout, back: int) -> None:
        self._rollout, self._back = rollout, back

    def __len__(self) -> int:
        return len(self._rollout)

    def __getitem__(self, name: str) -> np.ndarray:
        return self._rollout.future(name, -self._back).numpy()


def _as_box(name: str, box: Any) -> Box:
    if box is not None and np.shape(box) != (4,):
        raise ValueError(f"The box of {name} must be (top, left, bottom, right) or None: {box!r}.")
    return ABSENT if box is None else tuple(map(float, box))


def _largest(obs: Any) -> Tensor:
    arrays = [np.asarray(leaf) for leaf in tree.leaves(obs) if not isinstance(leaf, str)]
    return as_tensor(max(arrays, key=np.size)).float()


def _planes(obs: Any) -> Float[Tensor, "plane y x"]:
    picture = _largest(obs)
    return as_planes(picture[None], picture_axes(picture.shape))[0]


def _picture_size(env: Env) -> tuple[int, ...]:
    return tuple(_planes(tree.take(create_empty_array(env.observation_space), 0)).shape[1:])


def _entries(env: Env) -> dict[str, Box]:
    """A vector's entries are its objects."""
    example = create_empty_array(env.observation_space)
    names = entry_names(example, plain_name(env)) if isinstance(example, np.ndarray) else {}
    return {name: (0, entry, 1, entry + 1) for name, (_, entry) in names.items()}


def _minigrid_boxes(env: Env) -> dict[str, Box]:
    """An object is where the observation changes when it is swapped for floor, or for a wall.

    That holds for any view and any wrapper. It goes by its kind, and by its colour too where
    that tells it from another.
    """
    from minigrid.core.world_object import Wall

    cells = env.unwrapped.grid.grid  # type: ignore[attr-defined]
    things = {at: cell for at, cell in enumerate(cells) if cell is not None and cell.type != "wall"}
    seen = _planes(observe(env))
    covered: dict[str, Tensor] = {}
    for at, thing in things.items():
        cells[at] = None if thing.see_behind() else Wall()
        differs = (_planes(observe(env)) != seen).any(0)
        cells[at] = thing
        has_twin = any(x.type == thing.type and x.color != thing.color for x in things.values())
        for name in [thing.type, f"{thing.color} {thing.type}"][: 1 + has_twin]:
            covered[name] = covered.get(name, differs) | differs
    return {name: _around(mask) for name, mask in covered.items()}


def _around(mask: Bool[Tensor, "y x"]) -> Box:
    places = mask.nonzero()
    return (*places.amin(0).tolist(), *(places.amax(0) + 1).tolist()) if len(places) else ABSENT
