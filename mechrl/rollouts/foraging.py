"""A picture of Level-Based Foraging, whose own renderer needs a window."""

from itertools import cycle
from typing import Any

from PIL import Image, ImageDraw, ImageFont

# The teammates' colours in the charts of credit.
PLAYERS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
FOOD, LINES = "#444444", "#D0D3D8"


def is_foraging(game: Any) -> bool:
    return any(kind.__name__ == "ForagingEnv" for kind in type(game).__mro__)


def draw_foraging(game: Any, side: int) -> Image.Image:
    """Food is a square and a player is a disc, each with its level."""
    rows, columns = game.field.shape
    cell = max((side - 1) // max(rows, columns), 4)
    picture = Image.new("RGB", (columns * cell + 1, rows * cell + 1), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(cell / 2)

    def box(row: int, column: int, inset: float) -> list[float]:
        return [
            cell * x for x in (column + inset, row + inset, column + 1 - inset, row + 1 - inset)
        ]

    def label(row: int, column: int, level: int) -> None:
        pen.text(
            (cell * (column + 0.5), cell * (row + 0.5)), str(level), "white", font, anchor="mm"
        )

    for row in range(rows):
        for column, level in enumerate(game.field[row]):
            pen.rectangle(box(row, column, 0), outline=LINES)
            if level:
                pen.rectangle(box(row, column, 0.2), FOOD)
                label(row, column, level)
    for player, colour in zip(game.players, cycle(PLAYERS)):
        row, column = player.position
        pen.ellipse(box(row, column, 0.1), colour)
        label(row, column, player.level)
    picture.thumbnail((side, side))
    return picture
