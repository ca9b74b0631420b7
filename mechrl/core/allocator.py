"""Keeping freed memory for the next tensor."""

from functools import cache

import torch


@cache
def keep_freed_memory() -> None:
    """Spare each chunk of work the page faults of memory that the last one gave back to the system.

    glibc keeps up to twice the largest block under 32 MB that it has seen freed (mallopt(3)).
    """
    torch.empty(30_000_000, dtype=torch.uint8)
