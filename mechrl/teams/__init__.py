"""Who in a team earned the value, who works with whom, and what they tell each other."""

import lazy_loader

# PettingZoo, TorchRL and scikit-learn are each imported only by what needs them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
