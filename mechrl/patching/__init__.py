"""Activation patching: which parts of a network carry the difference between two situations."""

from mechrl.patching.effects import Effects
from mechrl.patching.knockouts import knockout
from mechrl.patching.pairs import pairs_by_action, pairs_by_concept, pairs_by_edit
from mechrl.patching.sweeps import ablate, sweep

__all__ = [
    "Effects",
    "ablate",
    "knockout",
    "pairs_by_action",
    "pairs_by_concept",
    "pairs_by_edit",
    "sweep",
]
