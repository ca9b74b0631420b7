"""Linear probes: whether a concept is there, whether training put it there, and whether it is used."""

import lazy_loader

# scikit-learn takes a second to import, and only the estimators need it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
