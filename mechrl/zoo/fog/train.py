"""Train the bundled world model to predict its next view. It is never told where it is.

python -m mechrl.zoo.fog.train weights.safetensors
"""

import sys
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from jaxtyping import Float
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from mechrl.zoo.fog.environment import START, STEPS
from mechrl.zoo.fog.network import WIDTH, FogModel, wander
from mechrl.zoo.maze.layout import MOVES, generate, walls

UPDATES, BATCH, MAZES = 4000, 48, 8160


def walks(
    mazes: Float[Tensor, "maze 9 9"], generator: torch.Generator
) -> tuple[Float[Tensor, "step_and_end maze 3 3"], Float[Tensor, "step maze action"]]:
    """One episode in each maze, as `Fog` would play it: the views and the one-hot actions."""
    windows, each = mazes.unfold(1, 3, 1).unfold(2, 3, 1), torch.arange(len(mazes))
    at, moves = torch.tensor(START).expand(len(mazes), 2), torch.tensor(MOVES)
    views, actions = [windows[each, *(at - 1).T]], [torch.zeros(len(mazes), len(MOVES))]
    for _ in range(STEPS):
        odds = wander(views[-1], actions[-1]).exp()
        chosen = torch.multinomial(odds, 1, generator=generator)[:, 0]
        ahead = at + moves[chosen]
        at = at.where(mazes[each, *ahead.T].bool()[:, None], ahead)
        views.append(windows[each, *(at - 1).T])
        actions.append(functional.one_hot(chosen, len(MOVES)).float())
    return torch.stack(views), torch.stack(actions[1:])


def lessons(seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    plans = [walls(generate(rng, unseen=False).floor) for _ in range(MAZES)]
    mazes = torch.from_numpy(np.stack(plans)).float()
    while True:
        views, actions = walks(mazes, generator)
        yield from zip(views.split(BATCH, dim=1), actions.split(BATCH, dim=1), strict=True)


def prediction_loss(network: FogModel, views: Tensor, actions: Tensor) -> Tensor:
    """As stepping `network` would give it, with all but the memory run on every step at once."""
    last_actions = torch.cat([torch.zeros_like(actions[:1]), actions[:-1]])
    memories = [views.new_zeros(views.shape[1], WIDTH)]
    for code in network.encode(views[:-1], last_actions):
        memories.append(network.memory(code, memories[-1]))
    logits = network.predict(torch.stack(memories[1:]), actions)
    return functional.binary_cross_entropy_with_logits(logits, views[1:])


def updates(network: FogModel, count: int = UPDATES, seed: int = 0) -> Iterator[float]:
    """Train `network`, and yield the loss after each update."""
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 8e-3, count, pct_start=0.1)
    for views, actions in islice(lessons(seed), count):
        loss = prediction_loss(network, views, actions)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        optimiser.step()
        schedule.step()
        yield loss.item()


def train(path: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    network = FogModel()
    for update, loss in enumerate(updates(network)):
        if update % 250 == 0:
            print(f"update {update}: loss {loss:.4f}", flush=True)
    save_file(network.state_dict(), path)


if __name__ == "__main__":
    train(sys.argv[1])
