"""Activation patching: which parts of a network carry the difference between two situations."""

from mechrl.patching.decomposition import decompose
from mechrl.patching.distillation import Distillation, distil
from mechrl.patching.effects import Effects
from mechrl.patching.head_groups import Decomposition
from mechrl.patching.knockouts import knockout
from mechrl.patching.pairs import pairs_by_action, pairs_by_concept, pairs_by_edit
from mechrl.patching.pruning import prune
from mechrl.patching.stretches import episodes_by_concept
from mechrl.patching.sweeps import ablate, sweep
from mechrl.patching.traces import Trace
from mechrl.patching.tracing import trace

__all__ = [
    "Decomposition",
    "Distillation",
    "Effects",
    "Trace",
    "ablate",
    "decompose",
    "distil",
    "episodes_by_concept",
    "knockout",
    "pairs_by_action",
    "pairs_by_concept",
    "pairs_by_edit",
    "prune",
    "sweep",
    "trace",
]
