"""The accuracy of amortised Shapley values, and the memory that fitting them takes.

python -m benchmarks.shapley accuracy        errors on Mastermind-222 and -333 against exact values
python -m benchmarks.shapley memory [steps [updates]]   Mastermind-463

Errors are mean squares over distinct visited states, features and actions, as Beechey and Şimşek
(2025) report them.
"""

import resource
import sys
import time

import mechrl
from benchmarks.timing import describe_machine
from mechrl import shapley
from mechrl.zoo import mastermind


def error(explainer, agent, at, truth):
    return float((explainer(agent, at).values - truth).square().mean())


def accuracy(*sizes):
    for size in sizes or (222, 333):
        kinds = ["behaviour", "prediction", "outcome"] if size == 222 else ["behaviour"]
        for ties in ("first", "uniform"):
            agent = mastermind.load(*map(int, str(size)), ties=ties)
            states = shapley.steady_state(agent)
            for kind in kinds:
                truth, found = shapley.exact(agent, states, kind=kind).values, []
                for characteristic in ("auto", "model"):
                    start = time.process_time()
                    explainer = shapley.fit(agent, states, kind=kind, characteristic=characteristic)
                    seconds = time.process_time() - start
                    missed = error(explainer, agent, states, truth)
                    share = missed / truth.square().mean()
                    found.append(
                        f"{characteristic} {missed:.1e} = {share:.2%} in {seconds:.1f} CPU s"
                    )
                print(
                    f"{size}, {ties} ties, {len(states)} states, {kind}:",
                    "; ".join(found),
                    flush=True,
                )


def memory(steps=20_000, updates=None):
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    agent = mastermind.consistent(4, 6, 3)
    rollout, before = mechrl.record(agent, steps=steps), peak()
    start = time.perf_counter()
    try:
        shapley.exact(agent, rollout)
    except ValueError as refusal:
        print(f"After {time.perf_counter() - start:.3f} s: {refusal}")
    start = time.process_time()
    print(shapley.fit(agent, rollout, updates=updates))
    print(
        f"{time.process_time() - start:.0f} CPU s; the peak grew from {before:.0f} to {peak():.0f} MB"
    )


if __name__ == "__main__":
    describe_machine()
    job, *numbers = sys.argv[1:] or ["accuracy"]
    {"accuracy": accuracy, "memory": memory}[job](*map(int, numbers))
