"""Which parts of an input, and of the past, a decision rests on."""

from mechrl.saliency.boxes import object_boxes
from mechrl.saliency.cams import grad_cam, grad_cam_plus_plus, score_cam
from mechrl.saliency.drawing.movies import Movie, movie
from mechrl.saliency.drawing.overlays import overlay
from mechrl.saliency.faithfulness.blinkers import masked_play
from mechrl.saliency.faithfulness.curves import Curves, deletion, insertion
from mechrl.saliency.faithfulness.maps import edges
from mechrl.saliency.faithfulness.pointing import Pointing, pointing_game
from mechrl.saliency.faithfulness.ranking import Ranking, benchmark
from mechrl.saliency.faithfulness.sanity import Sanity, sanity_check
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
from mechrl.saliency.perturbation.minimal import minimal_mask
from mechrl.saliency.perturbation.objects import object_masking
from mechrl.saliency.perturbation.random_masks import rise
from mechrl.saliency.perturbation.spots import blur, policy_change, sarfa
from mechrl.saliency.perturbation.windows import occlusion
from mechrl.saliency.relevance.concepts import UnitRelevance, crp, unit_relevance
from mechrl.saliency.relevance.layerwise import Relevance, chosen_lead, lrp
from mechrl.saliency.relevance.strategies import Strategies, spray
from mechrl.saliency.relevance.tokens import TokenRelevance, token_relevance
from mechrl.saliency.relevance.value_parts import ValueParts, decompose_value
from mechrl.saliency.result import Saliency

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
