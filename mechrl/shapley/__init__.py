"""Shapley explanations of behaviour, outcome and prediction."""

import lazy_loader

# Saved kinds must be known to `load_result`. The rest is lazy, since `Tracker` needs SB3.
from mechrl.shapley import explainer  # noqa: F401

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
