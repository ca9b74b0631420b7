"""The agent report: findings and their evidence in one offline HTML file."""

import lazy_loader

# Drawing a page does not need the methods, which `analyse` imports.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
