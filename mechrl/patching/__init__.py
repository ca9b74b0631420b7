"""Activation patching: which parts of a network carry the difference between two situations."""

from mechrl.patching.effects import Effects
from mechrl.patching.knockouts import knockout
from mechrl.patching.pairs import pairs_by_action
from mechrl.patching.sweeps import sweep

__all__ = ["Effects", "knockout", "pairs_by_action", "sweep"]
