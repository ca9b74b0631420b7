"""Train the bundled maze agent to imitate a teacher that takes the shortest path.

python -m mechrl.zoo.maze.train weights.safetensors
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from mechrl.zoo.maze.environment import REWARDS
from mechrl.zoo.maze.layout import Layout, generate
from mechrl.zoo.maze.network import MazeNet

UPDATES, BATCH = 6000, 128
MAZES_AT_ONCE, STATES_PER_MAZE = 1024, 12
DISCOUNT = 0.95
MIXING_PENALTY = 0.03


def vary(layout: Layout, rng: np.random.Generator) -> Layout:
    """The mouse anywhere, often one goal missing, and a helpful trail half of the time."""
    tiles = sorted(layout.floor - {layout.cheese, layout.gem})
    place, goals, trail = rng.random(3)
    missing = {"cheese": None} if goals < 0.4 else {"gem": None} if goals < 0.5 else {}
    layout = replace(layout, mouse=tiles[int(place * len(tiles))], **missing)  # type: ignore[arg-type]
    return replace(layout, trail_to=layout.preferred) if trail < 0.5 else layout


def lessons(rng: np.random.Generator) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Batches of observations, with the teacher's actions and its discounted returns."""
    while True:
        mazes = [generate(rng, unseen=False) for _ in range(MAZES_AT_ONCE)]
        states = [vary(maze, rng) for maze in mazes for _ in range(STATES_PER_MAZE)]
        obs = torch.from_numpy(np.stack([state.observe() for state in states]))
        actions = torch.tensor([state.action_towards(state.preferred) for state in states])
        returns = torch.tensor([_teachers_return(state) for state in states])
        for rows in torch.from_numpy(rng.permutation(len(states))).split(BATCH):
            yield obs[rows], actions[rows], returns[rows]


def _teachers_return(state: Layout) -> float:
    return REWARDS[state.preferred] * DISCOUNT ** (len(state.path(state.preferred)) - 1)


def mixing(embed: torch.nn.Conv2d) -> Tensor:
    """Zero only if each channel reads one plane. Unpenalised, no one vector can hide the cheese."""
    sizes = torch.column_stack([embed.weight.flatten(1), embed.get_parameter("bias")]).abs()
    return (sizes.sum(1).square() - sizes.square().sum(1)).sum()


def train(path: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    network = MazeNet().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, UPDATES, pct_start=0.1)
    batches = islice(lessons(np.random.default_rng(0)), UPDATES)
    for update, (obs, actions, returns) in enumerate(batches):
        logits, value = network(obs.contiguous(memory_format=torch.channels_last))
        loss = functional.cross_entropy(logits, actions) + functional.mse_loss(value[:, 0], returns)
        loss = loss + MIXING_PENALTY * update / UPDATES * mixing(network.embed)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        if update % 250 == 0:
            print(f"update {update}: loss {loss.item():.3f}", flush=True)
    save_file({name: x.contiguous() for name, x in network.state_dict().items()}, path)


if __name__ == "__main__":
    train(sys.argv[1])
