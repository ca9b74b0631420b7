"""Interpretability while an agent learns: monitors, world models and ways to guide training."""

import lazy_loader

# The names in __init__.pyi are imported on first use, since some need optional libraries.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
