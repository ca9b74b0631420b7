"""Ready-made concepts for well-known games.

The Atari RAM addresses start from those published with AtariARI (Anand et al., 2019) and OCAtari
(Delfosse et al., 2023). Positions are screen pixels of an object's top left corner, with y growing
downwards. These functions run at every recorded step, so they use plain integers.
"""

from collections.abc import Callable
from math import nan
from typing import Any, TypeAlias

from mechrl.rollouts.environments import Env

# Top, left, bottom and right, each a number or an array of them.
Box: TypeAlias = tuple[Any, ...]

OBSERVATION_NAMES = {
    "CartPole": ("cart_position", "cart_velocity", "pole_angle", "pole_angular_velocity"),
    "Pendulum": ("cos_angle", "sin_angle", "angular_velocity"),
    "Acrobot": ("cos_1", "sin_1", "cos_2", "sin_2", "angular_velocity_1", "angular_velocity_2"),
    "MountainCar": ("position", "velocity"),
    "MountainCarContinuous": ("position", "velocity"),
    "mechrl/Ducks": (
        *(f"in_{place}" for place in ("north", "east", "south", "west", "hall")),
        *(
            f"{verb}_{tag}"
            for verb in ("wants", "sees")
            for tag in ("red", "green", "blue", "yellow")
        ),
        "doors_shut",
    ),
}

# The bits of Breakout's first 36 bytes that are on the screen: six rows of each strip of the wall.
BRICK_BITS = int.from_bytes(bytes(bits for bits in b"\x3f\xff\xf0\xff\xff\xc0" for _ in range(6)))


def pong(ram: bytes) -> dict[str, float]:
    in_play = ram[54] != 0 and ram[49] > 49
    return {
        "ball_x": ram[49] - 49 if in_play else nan,
        "ball_y": ram[54] - 14 if in_play else nan,
        "ball_vx": -_signed(ram[58]) if in_play else nan,
        "ball_vy": _signed(ram[56]) if in_play else nan,
        "player_y": ram[51] - 13,
        # Between points the opponent drifts off the top of the screen.
        "enemy_y": ram[50] - 15 if ram[50] >= 34 else nan,
        "player_score": ram[14],
        "enemy_score": ram[13],
    }


def breakout(ram: bytes) -> dict[str, float]:
    in_play = 0 < ram[101] < 186  # A missed ball goes on falling after it has left the screen.
    return {
        "ball_x": ram[99] - 49 if in_play else nan,
        "ball_y": ram[101] + 9 if in_play else nan,
        "player_x": ram[72] - 47,
        "bricks_left": (int.from_bytes(ram[:36]) & BRICK_BITS).bit_count() / 2,
        "lives": ram[57],
        "score": _decimal(ram[76], ram[77]),
    }


def space_invaders(ram: bytes) -> dict[str, float]:
    # Bytes 18 to 23 are the rows from the bottom up, with a bit for each column from the left.
    columns = ram[18] | ram[19] | ram[20] | ram[21] | ram[22] | ram[23]
    empty_left, empty_top = (columns & -columns).bit_length() - 1, 6 - len(ram[18:24].rstrip(b"\0"))
    has_fired = 0 < ram[85] < 96
    return {
        "player_x": ram[28] - 1,
        "invaders_x": ram[26] - 1 + 16 * empty_left if columns else nan,
        "invaders_y": 2 * ram[16] + 31 + 18 * empty_top if columns else nan,
        "invaders_left": ram[17],
        "shot_x": ram[87] - 2 if has_fired else nan,
        "shot_y": 2 * ram[85] + 4 if has_fired else nan,
        "lives": ram[73],
        "score": _decimal(ram[102], ram[104]),
    }


ATARI_GAMES = {"pong": pong, "breakout": breakout, "space_invaders": space_invaders}


def pong_boxes(labels: Any) -> dict[str, Box]:
    return {
        "ball": _moving(labels["ball_y"], labels["ball_x"], 4, 2),
        "player": _moving(labels["player_y"], 140, 16, 4, down=6, across=0),
        "enemy": _moving(labels["enemy_y"], 16, 16, 4, across=0),
        "player_score": (1, 100, 21, 128),
        "enemy_score": (1, 20, 21, 48),
    }


def breakout_boxes(labels: Any) -> dict[str, Box]:
    return {
        "ball": _moving(labels["ball_y"], labels["ball_x"], 4, 2),
        "player": _moving(189, labels["player_x"], 4, 16, down=0, across=4),
        "bricks": (57, 8, 93, 152),
        "score": (5, 36, 15, 80),
    }


# From a game's labels, of one step or of many, to its objects' boxes on the screen.
SCREEN_BOXES = {"pong": pong_boxes, "breakout": breakout_boxes}


class MiniGrid:
    """Labels for any MiniGrid task. Finding the goal takes a search, so that is done once a maze."""

    def __init__(self) -> None:
        self._goals: dict[int, tuple[Any, int | None]] = {}

    def __call__(self, env: Env) -> dict[str, float]:
        world: Any = env.unwrapped
        labels, goal = _minigrid_agent(world), self._goal_cell(world)
        labels["goal_dx"] = nan if goal is None else goal % world.grid.width - labels["agent_x"]
        labels["goal_dy"] = nan if goal is None else goal // world.grid.width - labels["agent_y"]
        return labels

    def _goal_cell(self, world: Any) -> int | None:
        grid, goal = self._goals.get(id(world), (None, None))
        if grid is not world.grid or (goal is not None and _kind(grid.grid[goal]) != "goal"):
            goals = [at for at, cell in enumerate(world.grid.grid) if _kind(cell) == "goal"]
            goal = goals[0] if len(goals) == 1 else None
            self._goals[id(world)] = world.grid, goal
        return goal


def minigrid_memory(env: Env) -> dict[str, float]:
    world: Any = env.unwrapped
    middle, (fork, correct_y) = world.height // 2, world.success_pos
    return _minigrid_agent(world) | {
        "cue_is_key": _is_key(world.grid.get(1, middle - 1)),
        "key_is_up": _is_key(world.grid.get(fork, middle - 2)),
        "correct_is_up": correct_y < middle,
    }


def ready_made_labels(env: Env) -> Callable[[Env], dict[str, Any]] | None:
    """The function that labels this game's states, if there is one."""
    from_ram = ATARI_GAMES.get(getattr(env.unwrapped, "_game", ""))
    if from_ram is not None:
        return lambda env: from_ram(env.unwrapped.ale.getRAM().tobytes())  # type: ignore[attr-defined]
    if hasattr(env.unwrapped, "concept_labels"):
        return lambda env: env.unwrapped.concept_labels()  # type: ignore[attr-defined]
    kinds = {kind.__name__ for kind in type(env.unwrapped).__mro__}
    if "MiniGridEnv" in kinds:
        return minigrid_memory if "MemoryEnv" in kinds else MiniGrid()
    return None


def _moving(top: Any, left: Any, height: int, width: int, down: int = 2, across: int = 2) -> Box:
    """With a margin, since the screen lags the RAM and an observation may blend two frames."""
    return top - down, left - across, top + height + down, left + width + across


def _signed(byte: int) -> int:
    return byte - 256 if byte > 127 else byte


def _decimal(high: int, low: int) -> int:
    """Four decimal digits, one in each half of a byte."""
    return (high >> 4) * 1000 + (high & 15) * 100 + (low >> 4) * 10 + (low & 15)


def _minigrid_agent(world: Any) -> dict[str, float]:
    x, y, direction = int(world.agent_pos[0]), int(world.agent_pos[1]), int(world.agent_dir)
    dx, dy = ((1, 0), (0, 1), (-1, 0), (0, -1))[direction]
    ahead = world.grid.get(x + dx, y + dy)
    return {
        "agent_x": x,
        "agent_y": y,
        "direction": direction,
        "carrying": world.carrying is not None,
        "blocked": ahead is not None and not ahead.can_overlap(),
    }


def _kind(cell: Any) -> str | None:
    return None if cell is None else cell.type


def _is_key(cell: Any) -> float:
    return nan if cell is None else cell.type == "key"
