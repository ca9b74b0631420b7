"""What an agent loses when the most salient part of each observation is hidden as it plays."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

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
    `share` is the share of all locations to hide, and at least one is. `fill` is as in `deletion`,
    with a mean taken over some steps of play.
    """
    resolved(method)
    if not 0 < share < 1:
        raise ValueError(f"share= is between 0 and 1, but got {share!r}.")
    if fill is None or (isinstance(fill, str) and fill == "mean"):
        fill = _usual_fill(agent, env, fill, seed, act)
    blinkers = _Blinkers(agent, method, share, fill, episodes, seed)
    own = {part.name: getattr(agent, part.name) for part in fields(Agent)}
    play = Play(env, seed, max_steps, act, envs, n_jobs, progress)
    played = play_arms(_Blinkered(**own, blinkers=blinkers), play, len(ARMS), episodes)
    settings = played.settings | {"method": method_name(method), "share": share}
    return Trial(ARMS, played.returns, played.cut, settings=settings)


def _usual_fill(agent: Agent, env: EnvSource, fill: Any, seed: int, act: Act | None) -> Any:
    without_mask = replace(agent, actions=replace(agent.actions, masked=False))
    example = Masker(Question(without_mask, agent.network.example, None, targets.chosen_action))
    if fill is None and (example.axes or example.is_codes):
        return None
    steps = record(agent, env, STEPS_FOR_THE_MEAN, sites=[], seed=seed, act=act, progress=False)
    return steps.read(example.name).float().mean(0)


@dataclass(frozen=True, eq=False)
class _Blinkers:
    """Hides a part of the observation in all arms but the first. Each arm has `episodes`."""

    agent: Agent
    method: Method
    share: float
    fill: Any
    episodes: int
    seed: int

    def __call__(self, inputs: Inputs) -> Inputs:
        assert inputs.episode is not None
        rows = (inputs.episode >= self.episodes).nonzero()[:, 0]
        if not len(rows):
            return inputs
        part = inputs[rows]
        assert part.episode is not None
        assert part.step is not None
        maps = explain(self.method, self.agent, part)
        question = Question(self.agent, part, None, targets.chosen_action)
        masker = masker_for(question, maps, self.fill)
        masks = np.stack(list(map(self._mask, maps, part.episode.tolist(), part.step.tolist())))
        where = spread(torch.from_numpy(masks).to(rows.device), masker.leaf.shape[1:], masker.axes)
        filled = torch.where(where, masker.fill(slice(None)), masker.leaf)

        def write(name: str, leaf: Tensor) -> Tensor:
            if name != masker.name:
                return leaf
            kind = leaf.dtype if masker.is_codes else filled.dtype
            return leaf.to(kind).index_copy(0, rows, filled.to(kind))

        return replace(inputs, obs=tree.map_named(write, "obs", inputs.obs))

    def _mask(self, values: Float[Tensor, "y x"], index: int, step: int) -> Bool[np.ndarray, "y x"]:
        rng = np.random.default_rng([self.seed, index, step])
        (keys,), count = order_keys(values[None], rng), max(round(self.share * values.numel()), 1)
        mask = (keys <= np.partition(keys, count - 1)[count - 1]).reshape(values.shape)
        if ARMS[index // self.episodes] == "most salient":
            return mask
        return np.roll(mask, np.unravel_index(rng.integers(1, mask.size), mask.shape), (0, 1))


@dataclass(frozen=True, eq=False, kw_only=True)
class _Blinkered(Agent):
    """An edit would run inside the agent's own pass, where a method cannot call the agent again."""

    blinkers: _Blinkers

    def inputs(self, obs: Any, state: Tree = None) -> Inputs:
        return self.blinkers(super().inputs(obs, state))
