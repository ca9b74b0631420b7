"""Ready-made concepts for well-known games.

The Atari RAM addresses are those published with AtariARI (Anand et al., 2019) and OCAtari (Delfosse
et al., 2023). Positions are screen pixels of an object's top left corner, with y growing downwards.
"""

from collections.abc import Callable
from math import nan
from typing import Any

from mechrl.rollouts.environments import Env

OBSERVATION_NAMES = {
    "CartPole": ("cart_position", "cart_velocity", "pole_angle", "pole_angular_velocity"),
    "Pendulum": ("cos_angle", "sin_angle", "angular_velocity"),
    "Acrobot": ("cos_1", "sin_1", "cos_2", "sin_2", "angular_velocity_1", "angular_velocity_2"),
    "MountainCar": ("position", "velocity"),
    "MountainCarContinuous": ("position", "velocity"),
}


def pong(ram: list[int]) -> dict[str, float]:
    in_play = ram[54] != 0 and ram[49] > 49
    return {
        "ball_x": ram[49] - 49 if in_play else nan,
        "ball_y": ram[54] - 14 if in_play else nan,
        "player_y": ram[51] - 13,
        "enemy_y": ram[50] - 15,
        "player_score": ram[14],
        "enemy_score": ram[13],
    }


ATARI_GAMES = {"pong": pong}


def ready_made_labels(env: Env) -> Callable[[Env], dict[str, Any]] | None:
    """The function that labels this game's states, if there is one."""
    from_ram = ATARI_GAMES.get(getattr(env.unwrapped, "_game", ""))
    if from_ram is not None:
        return lambda env: from_ram(env.unwrapped.ale.getRAM().tolist())  # type: ignore[attr-defined]
    return None
