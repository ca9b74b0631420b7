"""The errors that are particular to mechrl, and checks that several modules share."""

import difflib
from collections.abc import Iterable
from numbers import Integral

import psutil

NAMES_LISTED = 12
# The rest is for copies made on the way, and for the user's other work.
USABLE_MEMORY_SHARE = 0.6


class UnknownNameError(KeyError, ValueError):
    """A site, concept or option that does not exist. The message offers the nearest that do."""

    def __init__(self, what: str, name: object, known: Iterable[str], remedy: str = "") -> None:
        known = list(known)
        super().__init__(what, name, known, remedy)
        nearest = difflib.get_close_matches(str(name), known, n=3)
        listed = ", ".join(known[:NAMES_LISTED]) or "none"
        if len(known) > NAMES_LISTED:
            listed += f" and {len(known) - NAMES_LISTED} more"
        guess = f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
        self.message = f"No {what} is named {name!r}.{guess} Available: {listed}. {remedy}".strip()

    def __str__(self) -> str:
        return self.message


class DivergedError(FloatingPointError, ValueError):
    """A NaN or an infinity turned up where a number was needed."""


class NotApplicableError(ValueError):
    """The data cannot support an analysis, though nothing is wrong with it."""


def require_positive(**counts: int | None) -> None:
    """Refuse a count that is given and is not a whole number above zero."""
    for name, count in counts.items():
        if count is not None and (not isinstance(count, Integral) or count < 1):
            raise ValueError(f"{name} must be a whole number of at least 1, but got {count!r}.")


def require_memory(size: int, job: str, remedy: str) -> None:
    """Refuse at once a job that would run out of memory later."""
    limit = psutil.virtual_memory().available * USABLE_MEMORY_SHARE
    if size > limit:
        raise MemoryError(
            f"{job} needs {size / 1e9:,.1f} GB of memory, and the limit is {limit / 1e9:,.1f} GB "
            f"({USABLE_MEMORY_SHARE:.0%} of what is free). {remedy}"
        )
