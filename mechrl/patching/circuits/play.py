"""Checking a circuit in the environment."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from mechrl.core.actions import Act, Generators, epsilon_greedy
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, require_positive
from mechrl.core.output import Output
from mechrl.patching.circuits.circuit import Circuit
from mechrl.rollouts.arms import play_arms
from mechrl.rollouts.environments import EnvPool, EnvSource
from mechrl.rollouts.evaluation import evaluate
from mechrl.rollouts.play import Play
from mechrl.rollouts.trial import KeptTrial

ARMS = ["intact", "circuit", "random circuits", "random policy"]


@dataclass(frozen=True, eq=False, repr=False)
class CircuitTrial(KeptTrial):
    """Returns on the same seeds: intact, the circuit, random circuits and a random policy."""

    @property
    def matters(self) -> bool:
        """Whether the circuit surely plays better than random circuits and the random policy."""
        return all(self.change("circuit", control).low > 0 for control in ARMS[2:])


def play_circuit(
    agent: Agent,
    circuit: Circuit,
    env: EnvSource = None,
    *,
    episodes: int = 20,
    seed: int = 0,
    max_steps: int | None = None,
    act: Act | None = None,
    envs: int | None = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> CircuitTrial:
    """Play with every node outside `circuit` ablated, beside its controls. No edge is removed.

    The control episodes take the circuit's random circuits in turn. The options are `evaluate`'s.
    """
    require_positive(episodes=episodes)
    uniform, controls = uniform_policy(agent, env), circuit.values.shape[1] - 1
    each = torch.arange(episodes)
    arms = torch.cat([each * 0 - 1, each * 0, each % controls + 1])
    edited = agent.edited(*circuit.edits_for(agent, arms))
    play = Play(env, seed, max_steps, act, envs, n_jobs, progress)
    played = play_arms(edited, play, 3, episodes)
    random = evaluate(
        agent,
        env,
        episodes,
        seed=seed,
        max_steps=max_steps,
        act=uniform,
        envs=envs,
        n_jobs=n_jobs,
        progress=progress,
    )
    return CircuitTrial(
        ARMS,
        torch.cat([played.returns, random.returns[None]]),
        torch.cat([played.cut, random.cut[None]]),
        settings=played.settings | {"nodes": circuit.nodes},
    )


def uniform_policy(agent: Agent, env: EnvSource) -> Act:
    if agent.run(agent.network.example).scores is not None:
        return epsilon_greedy(1.0)
    with EnvPool(agent, env, 1) as pool:
        space = pool.first.action_space
    if isinstance(space, gym.spaces.Discrete):
        return lambda _, generators: torch.tensor([int(g.integers(space.n)) for g in generators])
    if not (isinstance(space, gym.spaces.Box) and space.is_bounded()):
        raise NotApplicableError(f"There is no uniformly random policy over {space}.")

    def uniform(_: Output, generators: Generators) -> Tensor:
        return torch.from_numpy(np.stack([g.uniform(space.low, space.high) for g in generators]))

    return uniform
