"""Changes to Pong. Distances are screen pixels, with y growing downwards.

Any number may be a range or a list, from which one is drawn each time.
"""

from math import isnan
from typing import Any

import numpy as np

from mechrl.core.errors import NotApplicableError
from mechrl.counterfactuals.atari import emulator, shift, within
from mechrl.counterfactuals.changes import Change, draw, named
from mechrl.counterfactuals.ram import turn_dial
from mechrl.rollouts import games

# The ball stays between the paddles and the walls. These are values in RAM.
BALL_X, BALL_Y, PADDLE_Y = range(70, 187), range(48, 205), range(38, 204)
DIAL = 128_000, 790_196


def move_ball(dx: Any = 0, dy: Any = 0) -> Change:
    """Move the ball and keep its velocity."""

    def write(game: Any, rng: np.random.Generator) -> None:
        ale = emulator(game, "pong")
        if isnan(games.pong(ale.getRAM().tobytes())["ball_x"]):
            raise NotApplicableError("The ball is not in play.")
        shift(ale, "ball", draw(dx, rng), (49,), BALL_X)
        shift(ale, "ball", draw(dy, rng), (54,), BALL_Y)

    return Change(named("move_ball", dx=dx or None, dy=dy or None), write)


def move_paddle(dy: Any) -> Change:
    """Move the player's paddle, and its controller too, or the paddle would drift back."""

    def write(game: Any, rng: np.random.Generator) -> None:
        ale, by = emulator(game, "pong"), draw(dy, rng)
        shift(ale, "paddle", by, (60, 51), PADDLE_Y)
        turn_dial(ale, by, *DIAL)

    return Change(named("move_paddle", dy=dy), write)


def move_enemy(dy: Any) -> Change:
    """Move the opponent's paddle, which then goes on chasing the ball."""

    def write(game: Any, rng: np.random.Generator) -> None:
        ale = emulator(game, "pong")
        if isnan(games.pong(ale.getRAM().tobytes())["enemy_y"]):
            raise NotApplicableError("The opponent is off the screen.")
        shift(ale, "opponent", draw(dy, rng), (21,), PADDLE_Y)

    return Change(named("move_enemy", dy=dy), write)


def set_score(player: Any = None, enemy: Any = None) -> Change:
    """Set either score, from 0 to 20. The game still ends when one of them reaches 21."""
    if player is None and enemy is None:
        raise ValueError("set_score needs player=, enemy= or both.")

    def write(game: Any, rng: np.random.Generator) -> None:
        for address, score in ((14, player), (13, enemy)):
            if score is not None:
                emulator(game, "pong").setRAM(
                    address, within(draw(score, rng), range(21), "A score")
                )

    return Change(named("set_score", player=player, enemy=enemy), write)
