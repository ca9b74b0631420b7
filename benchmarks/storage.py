"""What a step of a recording on disk costs in time, disk and memory.

python -m benchmarks.storage cartpole|pong STEPS [N_JOBS]

Put `taskset -c 0` in front for the rate of one worker.
"""

import resource
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import mechrl
from benchmarks.timing import describe_machine, timed


def cartpole_agent():
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(4, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 2)
    )
    return mechrl.wrap(net, example=torch.zeros(1, 4), act="sample", env="CartPole-v1")


def main(name, steps, n_jobs="1"):
    describe_machine()
    agent = cartpole_agent() if name == "cartpole" else mechrl.load(name)
    site, steps = agent.sites.layers[-1], int(steps)
    with tempfile.TemporaryDirectory() as folder:
        options = {"sites": site, "path": folder, "n_jobs": int(n_jobs)}
        _, writing = timed(lambda: mechrl.record(agent, steps=steps, **options))
        rollout, opening = timed(lambda: mechrl.open_rollout(folder, surplus=True))
        _, reading = timed(lambda: sum(len(rows) for _, rows in rollout.batches(site)))
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{name}: {steps:,} steps in {writing:.1f} s, or {steps / writing:,.0f} a second")
    print(f"Stored {len(rollout):,} steps of {size / len(rollout):,.0f} bytes")
    print(f"Opened in {opening:.3f} s, {site} read in {reading:.2f} s, peak memory {peak:.2f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
