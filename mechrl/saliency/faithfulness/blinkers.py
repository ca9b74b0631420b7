"""What an agent loses when the most salient part of each observation is hidden as it plays."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch

from mechrl.core import targets, tree
from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.inputs import Inputs
from mechrl.core.layout import spread
from mechrl.core.tree import Tree
from mechrl.rollouts.arms import play_arms
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.play import Play
from mechrl.rollouts.recording import record
from mechrl.rollouts.trial import Trial
from mechrl.saliency.faithfulness.maps import (
    Method,
    explain,
    masker_for,
    method_name,
    order_keys,
    resolved,
)
from mechrl.saliency.masking import Masker
from mechrl.saliency.question import Question

ARMS = ["intact", "most salient", "elsewhere"]
STEPS_FOR_THE_MEAN = 1000


def masked_play(
    agent: Agent,
    env: EnvSource = None,
    method: Method = "gradient",
    *,
    share: float = 0.01,
    fill: Any = None,
    episodes: int = 16,
    max_steps: int | None = 500,
    seed: int = 0,
    act: Act | None = None,
    envs: int | None = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> Trial:
    """Returns with each step's most salient locations filled in, and with that mask put elsewhere.

    The map is made afresh at every step, so this costs a method's time for each step played.

    Args:
        share: The share of all locations to hide; at least one is.
        fill: As in `deletion`. A mean is taken over some steps of play.
    """
    resolved(method)
    if not 0 < share < 1:
        raise ValueError(f"share= is between 0 and 1, but got {share!r}.")
    if fill is None or (isinstance(fill, str) and fill == "mean"):
        fill = _usual_fill(agent, env, fill, seed, act)

    def hide(inputs: Inputs) -> Inputs:
        assert inputs.episode is not None
        rows = (inputs.episode >= episodes).nonzero()[:, 0]
        return _hidden(agent, inputs, rows, method, share, fill, episodes, seed)

    own = {part.name: getattr(agent, part.name) for part in fields(Agent)}
    play = Play(env, seed, max_steps, act, envs, n_jobs, progress)
    played = play_arms(_Blinkered(**own, hide=hide), play, len(ARMS), episodes)
    settings = played.settings | {"method": method_name(method), "share": share}
    return Trial(ARMS, played.returns, played.cut, settings=settings)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Blinkered(Agent):
    """An edit would run inside the agent's own pass, where a method cannot call the agent again."""

    hide: Callable[[Inputs], Inputs]

    def inputs(self, obs: Any, state: Tree = None) -> Inputs:
        return self.hide(super().inputs(obs, state))


def _usual_fill(agent: Agent, env: EnvSource, fill: Any, seed: int, act: Act | None) -> Any:
    example = Masker(Question(agent, agent.network.example, None, targets.chosen_action))
    if fill is None and (example.axes or example.is_codes):
        return None
    steps = record(agent, env, STEPS_FOR_THE_MEAN, sites=[], seed=seed, act=act, progress=False)
    return steps.read(example.name).float().mean(0)


def _hidden(
    agent: Agent,
    inputs: Inputs,
    rows: torch.Tensor,
    method: Method,
    share: float,
    fill: Any,
    episodes: int,
    seed: int,
) -> Inputs:
    if not len(rows):
        return inputs
    part = inputs[rows]
    assert part.episode is not None
    assert part.step is not None
    maps = explain(method, agent, part)
    masker = masker_for(Question(agent, part, None, targets.chosen_action), maps, fill)
    count, masks = max(round(share * maps[0].numel()), 1), []
    for one, index, step in zip(maps, part.episode.tolist(), part.step.tolist(), strict=True):
        rng = np.random.default_rng([seed, index, step])
        (keys,) = order_keys(one[None], rng)
        mask = (keys <= np.partition(keys, count - 1)[count - 1]).reshape(one.shape)
        if ARMS[index // episodes] == "elsewhere":
            mask = np.roll(mask, np.unravel_index(rng.integers(1, mask.size), mask.shape), (0, 1))
        masks.append(mask)
    where = spread(torch.from_numpy(np.stack(masks)), masker.leaf.shape[1:], masker.axes)
    filled = torch.where(where.to(masker.leaf.device), masker.fill(slice(None)), masker.leaf)

    def write(name: str, leaf: torch.Tensor) -> torch.Tensor:
        if name != masker.name:
            return leaf
        kind = leaf.dtype if masker.is_codes else filled.dtype
        return leaf.to(kind).index_copy(0, rows, filled.to(kind))

    return replace(inputs, obs=tree.map_named(write, "obs", inputs.obs))
