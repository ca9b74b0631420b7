"""The global generators that are not torch's, which an environment or a user's function may use."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


@contextmanager
def forked_python_and_numpy() -> Iterator[None]:
    """Puts Python's and NumPy's global random states back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
