"""Sparse autoencoders: dictionaries of features, judged by whether the agent still plays."""

from mechrl.sae.dictionary import Dictionary
from mechrl.sae.feature_cards import Card, Cards, cards
from mechrl.sae.fidelity import Fidelity, evaluate
from mechrl.sae.matching import Matches, match
from mechrl.sae.reconstruction import Reconstruction, score
from mechrl.sae.saelens import load
from mechrl.sae.training import train

__all__ = [
    "Card",
    "Cards",
    "Dictionary",
    "Fidelity",
    "Matches",
    "Reconstruction",
    "cards",
    "evaluate",
    "load",
    "match",
    "score",
    "train",
]
