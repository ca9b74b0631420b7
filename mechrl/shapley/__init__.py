"""Shapley explanations of behaviour, outcome and prediction."""

from mechrl.shapley.direct import exact, sampled
from mechrl.shapley.experience import NeverEndsError
from mechrl.shapley.explainer import Explainer
from mechrl.shapley.explanation import Explanation, HeldOutCheck
from mechrl.shapley.fitting import fit
from mechrl.shapley.front import explain
from mechrl.shapley.model import steady_state
from mechrl.shapley.population import SteadyState

__all__ = [
    "Explainer",
    "Explanation",
    "HeldOutCheck",
    "NeverEndsError",
    "SteadyState",
    "exact",
    "explain",
    "fit",
    "sampled",
    "steady_state",
]
