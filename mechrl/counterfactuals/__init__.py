"""Changing a game's state, and testing an explanation on what the agent then does."""

from mechrl.counterfactuals import atari, breakout, grid, pong
from mechrl.counterfactuals.branches import Branch, Branches
from mechrl.counterfactuals.branching import branch
from mechrl.counterfactuals.changes import Change, variant
from mechrl.counterfactuals.hypotheses import hypothesis, judge
from mechrl.counterfactuals.ram import UndoneError
from mechrl.counterfactuals.verdicts import HypothesisTest
from mechrl.rollouts.sight import observe

__all__ = [
    "Branch",
    "Branches",
    "Change",
    "HypothesisTest",
    "UndoneError",
    "atari",
    "branch",
    "breakout",
    "grid",
    "hypothesis",
    "judge",
    "observe",
    "pong",
    "variant",
]
