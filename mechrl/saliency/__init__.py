"""Which parts of an input, and of the past, a decision rests on."""

from mechrl.saliency.blinkers import masked_play
from mechrl.saliency.boxes import object_boxes
from mechrl.saliency.cams import grad_cam, grad_cam_plus_plus, score_cam
from mechrl.saliency.concepts import UnitRelevance, crp, unit_relevance
from mechrl.saliency.curves import Curves, deletion, insertion
from mechrl.saliency.faithfulness import edges
from mechrl.saliency.gradients import gradient, input_x_gradient, integrated_gradients, smoothgrad
from mechrl.saliency.heads import actor_and_critic, usual_method
from mechrl.saliency.memory import (
    Horizon,
    attention_rollout,
    drop_frames,
    gate_analysis,
    state_gradients,
)
from mechrl.saliency.methods import METHODS
from mechrl.saliency.minimal import minimal_mask
from mechrl.saliency.movies import Movie, movie
from mechrl.saliency.objects import object_masking
from mechrl.saliency.overlays import overlay
from mechrl.saliency.perturbation import blur, occlusion, policy_change, rise, sarfa
from mechrl.saliency.pointing import Pointing, pointing_game
from mechrl.saliency.ranking import Ranking, benchmark
from mechrl.saliency.relevance import Relevance, chosen_lead, lrp
from mechrl.saliency.result import Saliency
from mechrl.saliency.sanity import Sanity, sanity_check
from mechrl.saliency.strategies import Strategies, spray
from mechrl.saliency.tokens import TokenRelevance, token_relevance
from mechrl.saliency.value_parts import ValueParts, decompose_value

__all__ = [
    "METHODS",
    "Curves",
    "Horizon",
    "Movie",
    "Pointing",
    "Ranking",
    "Relevance",
    "Saliency",
    "Sanity",
    "Strategies",
    "TokenRelevance",
    "UnitRelevance",
    "ValueParts",
    "actor_and_critic",
    "attention_rollout",
    "benchmark",
    "blur",
    "chosen_lead",
    "crp",
    "decompose_value",
    "deletion",
    "drop_frames",
    "edges",
    "gate_analysis",
    "grad_cam",
    "grad_cam_plus_plus",
    "gradient",
    "input_x_gradient",
    "insertion",
    "integrated_gradients",
    "lrp",
    "masked_play",
    "minimal_mask",
    "movie",
    "object_boxes",
    "object_masking",
    "occlusion",
    "overlay",
    "pointing_game",
    "policy_change",
    "rise",
    "sanity_check",
    "sarfa",
    "score_cam",
    "smoothgrad",
    "spray",
    "state_gradients",
    "token_relevance",
    "unit_relevance",
    "usual_method",
]
