"""Layer-wise relevance propagation through any function made of torch calls.

The backward pass is autograd's. It carries each entry's relevance divided by the entry's value, so
sums, copies and ReLUs need no rule of their own, and nothing is divided by a sum that may vanish.
Only between an input and the first operation that mixes its entries does it carry relevance itself.
"""

from mechrl.engine.relevance.layers import Rules
from mechrl.engine.relevance.propagation import NoRuleError, Propagated, propagate

__all__ = ["NoRuleError", "Propagated", "Rules", "propagate"]
