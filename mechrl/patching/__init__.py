"""Activation patching: which parts of a network carry the difference between two situations."""

from mechrl.patching.circuits.circuit import Circuit
from mechrl.patching.circuits.edge_effects import EdgeEffects
from mechrl.patching.circuits.learning import learn_circuit
from mechrl.patching.circuits.play import CircuitTrial, play_circuit
from mechrl.patching.circuits.scores import attribute, path_patch
from mechrl.patching.circuits.search import find_circuit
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
    "Circuit",
    "CircuitTrial",
    "Decomposition",
    "Distillation",
    "EdgeEffects",
    "Effects",
    "Trace",
    "ablate",
    "attribute",
    "decompose",
    "distil",
    "episodes_by_concept",
    "find_circuit",
    "knockout",
    "learn_circuit",
    "pairs_by_action",
    "pairs_by_concept",
    "pairs_by_edit",
    "path_patch",
    "play_circuit",
    "prune",
    "sweep",
    "trace",
]
