"""Steering: directions that change an agent's behaviour, scored in the environment."""

from mechrl.steering.curve import SteeringCurve
from mechrl.steering.directions import contrast, difference, paired
from mechrl.steering.sweeps import sweep

__all__ = ["SteeringCurve", "contrast", "difference", "paired", "sweep"]
