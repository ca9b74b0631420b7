"""Whether restored branches replay exactly, and how often a sham is called supported.

python -m benchmarks.counterfactuals exact [branches] [steps]
python -m benchmarks.counterfactuals shams [tests]
"""

import sys
from collections import Counter

import mechrl
from mechrl.counterfactuals import Change, grid, hypothesis
from tests.support.branching import FAMILIES, identical_branches
from tests.support.lamps import lamp_agent


def exact(branches=100, steps=200):
    for family, make in FAMILIES.items():
        print(f"{family}: {identical_branches(make, branches, steps)} of {branches}", flush=True)


def other_luck(game, rng):
    game.np_random = rng


def shams(tests=200):
    """With margin=0, which makes "supported" as easy as it can be."""
    sampling = mechrl.load("maze", act="sample")
    questions = {
        "Planted agent, the coin drawn again": {
            "agent": lamp_agent(slip=0.3),
            "concept": "coin",
            "change": grid.move("coin"),
            "when": range(1),
            "behaviour": lambda branch: branch.actions.nanmean(1),
        },
        "Planted agent, other luck": {
            "agent": lamp_agent(slip=0.3),
            "concept": "coin",
            "change": Change("other luck", other_luck),
            "behaviour": lambda branch: branch.actions.nanmean(1),
        },
        "Maze agent, the next maze from the same generator": {
            "agent": sampling,
            "concept": "cheese",
            "change": Change("another maze", lambda game: game.reset()),
            "when": range(1),
            "behaviour": "cheese_distance",
        },
    }
    for name, question in questions.items():
        options = {"episodes": 12, "per_episode": 1, "steps": 4, "margin": 0, "progress": False}
        results = [hypothesis(**question, **options, seed=seed) for seed in range(tests)]
        moved = sum(result.values.ne(0).float().mean() for result in results) / tests
        verdicts = dict(Counter(result.verdict for result in results))
        print(f"{name}: {verdicts}; the behaviour differs in {moved:.0%} of states", flush=True)


if __name__ == "__main__":
    {"exact": exact, "shams": shams}[sys.argv[1]](*map(int, sys.argv[2:]))
