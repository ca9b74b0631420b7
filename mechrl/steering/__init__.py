"""Steering: directions that change an agent's behaviour, scored in the environment."""

from mechrl.rollouts.video import Video, preview, side_by_side
from mechrl.steering.curve import SteeringCurve
from mechrl.steering.directions import contrast, difference, paired, quartiles
from mechrl.steering.optimisation import Optimum, optimise
from mechrl.steering.searches import Search, search
from mechrl.steering.sweeps import sweep

__all__ = [
    "Optimum",
    "Search",
    "SteeringCurve",
    "Video",
    "contrast",
    "difference",
    "optimise",
    "paired",
    "preview",
    "quartiles",
    "search",
    "side_by_side",
    "sweep",
]
