"""The public API has one style, which docs/architecture.md describes."""

import inspect
from collections import Counter

import pytest

from mechrl.core.files import Stored
from tests.support.public import functions, public

DEFAULTS = {"seed": 0, "progress": True, "state": None, "act": None, "envs": None, "n_jobs": 1}
OPTIONS = {*DEFAULTS, "max_steps", "carry", "folds", "learning_rate", "batch_size", "held_out"}
OTHER_SPELLINGS = {
    "lr",
    "n_episodes",
    "num_episodes",
    "n_steps",
    "verbose",
    "random_state",
    "color",
}
EXCEPTIONS = {
    ("sae.evaluate", "seed"),  # Its episodes must be new, so its seed follows from the recording's.
    ("snapshot", "state"),  # These two are given a state as their subject.
    ("selftalk.unroll", "state"),
}


@pytest.fixture(scope="module")
def signatures():
    return {name: inspect.signature(function).parameters for name, function in functions().items()}


def offenders(signatures, is_wrong):
    return [
        f"{name}({parameter})"
        for name, parameters in signatures.items()
        for parameter in parameters.values()
        if is_wrong(parameter) and (name, parameter.name) not in EXCEPTIONS
    ]


def test_options_are_keyword_only(signatures):
    assert not offenders(signatures, lambda p: p.name in OPTIONS and p.kind != p.KEYWORD_ONLY)


def test_one_idea_has_one_name_and_one_default(signatures):
    assert not offenders(signatures, lambda p: p.name in OTHER_SPELLINGS)
    assert not offenders(signatures, lambda p: DEFAULTS.get(p.name, p.default) != p.default)


def test_a_method_on_observations_takes_their_state(signatures):
    takes_obs = {name: p for name, p in signatures.items() if {"agent", "obs"} <= p.keys()}
    assert len(takes_obs) > 20
    assert not [name for name, parameters in takes_obs.items() if "state" not in parameters]


def test_every_public_name_has_its_own_docstring():
    # A dataclass without one gets its signature.
    docstrings = {
        name: member.__doc__ or f"{member.__name__}(" for name, member in public().items()
    }
    assert not [n for n, text in docstrings.items() if text.startswith(f"{n.split('.')[-1]}(")]


def test_no_two_saved_kinds_share_a_name():
    def kinds(base):
        return {each for kind in base.__subclasses__() for each in (kind, *kinds(kind))}

    public()
    names = Counter(kind.__name__ for kind in kinds(Stored) if kind.__module__.startswith("mechrl"))
    assert [name for name, count in names.items() if count > 1] == []
