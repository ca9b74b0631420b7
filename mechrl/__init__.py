"""Mechanistic interpretability for policy networks."""

import lazy_loader

# The public names are listed in __init__.pyi and imported on first use, so that the command line
# answers without waiting for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
