"""The bundled Pong agent against itself pruned to a quarter of its channels, on one thread.

"circuit" is the quarter that learn_circuit picks. The others keep a quarter of each layer.
"""

import time
from functools import partial

import torch

import mechrl
from benchmarks.timing import describe_machine
from mechrl.zoo.pong.network import COURT_GREY

SHARE, REPEATS = 0.25, 15


def best_times(jobs, calls):
    """Each job's least process time per call. They take turns, so that load falls on all alike."""
    best = dict.fromkeys(jobs, float("inf"))
    for _ in range(REPEATS):
        for name, job in jobs.items():
            start = time.process_time()
            for _ in range(calls):
                job()
            best[name] = min(best[name], (time.process_time() - start) / calls)
    return best


def show(label, seconds):
    original = next(iter(seconds.values()))
    parts = (f"{name} {s * 1e6:,.0f} us ({original / s:.2f}x)" for name, s in seconds.items())
    print(f"{label}: {', '.join(parts)}")


def main():
    torch.set_num_threads(1)
    describe_machine()
    agent = mechrl.load("pong")
    rollout = mechrl.record(agent, steps=12_000, sites=[], max_steps=750)
    effects = mechrl.patching.ablate(agent, rollout[::48], target=mechrl.targets.kl)
    agents = {"original": agent} | {
        name: mechrl.patching.prune(agent, effects, rollout, share=SHARE, pack=name == "packed")
        for name in ("pruned", "packed")
    }
    circuit = mechrl.patching.learn_circuit(agent, rollout, size=SHARE)
    agents["circuit"] = mechrl.patching.prune(agent, circuit, rollout)
    for name, each in agents.items():
        print(f"{name}: {sum(weight.numel() for weight in each.module.parameters()):,} parameters")
    with torch.no_grad():
        for batch, calls in ((1, 100), (64, 5)):
            frames = rollout[100 : 100 + batch].obs
            scaled = scale(frames)
            whole = {name: partial(each.module, frames) for name, each in agents.items()}
            first = {name: partial(each.module.conv1, scaled) for name, each in agents.items()}
            show(f"Batch {batch}", best_times(whole, calls))
            show("  of which the first convolution", best_times(first, calls))
            fixed = best_times({"scaling": partial(scale, frames)}, calls)["scaling"]
            print(f"  and scaling the frames: {fixed * 1e6:,.0f} us")
    for name in ("original", "pruned", "circuit"):
        print(f"{name}: {mechrl.evaluate(agents[name], episodes=10, seed=1)}")


def scale(frames):
    return (frames.to(torch.float32) - COURT_GREY) / 64


if __name__ == "__main__":
    main()
