"""Which parts of an input, and of the past, a decision rests on."""

from mechrl.saliency.gradients import gradient, integrated_gradients
from mechrl.saliency.methods import METHODS
from mechrl.saliency.result import Saliency

__all__ = [
    "METHODS",
    "Saliency",
    "gradient",
    "integrated_gradients",
]
