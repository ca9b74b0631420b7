"""Which parts of an input, and of the past, a decision rests on."""

from mechrl.saliency.gradients import gradient, integrated_gradients
from mechrl.saliency.methods import METHODS
from mechrl.saliency.objects import object_masking
from mechrl.saliency.perturbation import blur, occlusion, rise, sarfa
from mechrl.saliency.relevance import Relevance, chosen_lead, lrp
from mechrl.saliency.result import Saliency

__all__ = [
    "METHODS",
    "Relevance",
    "Saliency",
    "blur",
    "chosen_lead",
    "gradient",
    "integrated_gradients",
    "lrp",
    "object_masking",
    "occlusion",
    "rise",
    "sarfa",
]
