"""Steering: directions that change an agent's behaviour, scored in the environment."""

from mechrl.rollouts.video import Video, preview, side_by_side
from mechrl.steering.clarc import a_clarc, p_clarc, rr_clarc
from mechrl.steering.curve import SteeringCurve
from mechrl.steering.directions import contrast, difference, paired, quartiles
from mechrl.steering.exporting import export, state_dict
from mechrl.steering.folding import fold
from mechrl.steering.optimisation import Optimum, optimise
from mechrl.steering.rank_one_edits import rank_one
from mechrl.steering.searches import Search, search
from mechrl.steering.side_effects import Changes, changes
from mechrl.steering.sweeps import sweep

__all__ = [
    "Changes",
    "Optimum",
    "Search",
    "SteeringCurve",
    "Video",
    "a_clarc",
    "changes",
    "contrast",
    "difference",
    "export",
    "fold",
    "optimise",
    "p_clarc",
    "paired",
    "preview",
    "quartiles",
    "rank_one",
    "rr_clarc",
    "search",
    "side_by_side",
    "state_dict",
    "sweep",
]
