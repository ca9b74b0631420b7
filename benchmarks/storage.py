"""Time and peak memory of a recording on disk, which should not grow faster than its length.

python -m benchmarks.storage [steps] [pong|cartpole]
"""

import resource
import sys
import tempfile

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


def main(steps="1000000", name="cartpole"):
    describe_machine()
    agent = cartpole_agent() if name == "cartpole" else mechrl.load(name)
    site = agent.sites.layers[-1]
    with tempfile.TemporaryDirectory() as folder:
        rollout, writing = timed(
            lambda: mechrl.record(agent, steps=int(steps), sites=site, path=folder)
        )
        _, reading = timed(lambda: sum(len(rows) for _, rows in rollout.batches(site)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{len(rollout):,} steps: recorded in {writing:.1f} s, read in {reading:.1f} s")
    print(f"Peak memory {peak:.2f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
