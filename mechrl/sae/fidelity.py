"""Judging a dictionary by whether the agent still plays through it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.edits import Ablate, Edit
from mechrl.core.errors import require_positive
from mechrl.core.inputs import Context
from mechrl.engine.moments import mean_and_spread
from mechrl.patching.circuits.play import uniform_policy
from mechrl.rollouts.arms import NEVER, Cost, Outcomes, play_arms
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.play import Play
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.trial import KeptTrial
from mechrl.sae.dictionary import Dictionary
from mechrl.sae.reconstruction import Reconstruction, score
from mechrl.steering.divergence import Divergence

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Fidelity(KeptTrial):
    """Returns on the same seeds: intact, spliced, its controls, and a random policy.

    `kl` is each episode's mean divergence from the intact agent watching the same steps. An episode
    that reached NaN has the step in `diverged_at`, and makes its arm's mean NaN.
    """

    kl: Float[Tensor, "arm episode"]
    diverged_at: Int[Tensor, "arm episode"]
    reconstruction: Reconstruction

    @property
    def diverged(self) -> dict[str, int]:
        """For each arm, how many episodes reached NaN."""
        return dict(zip(self.arms, (self.diverged_at != NEVER).sum(1).tolist(), strict=True))

    @property
    def matters(self) -> bool:
        """Whether the spliced agent surely plays better than with the site ablated."""
        return self.change("spliced", "ablated").low > 0

    def to_frame(self) -> "pd.DataFrame":
        frame = super().to_frame()
        return frame.assign(kl=self.kl.mean(1).numpy(), diverged=list(self.diverged.values()))

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.sae.charts import fidelity_chart

        return fidelity_chart(self)

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{self.reconstruction!r}"


def evaluate(
    sae: Dictionary,
    rollout: Rollout,
    env: EnvSource = None,
    *,
    agent: Agent | None = None,
    episodes: int = 20,
    seed: int | None = None,
    max_steps: int | None = None,
    act: Act | None = None,
    envs: int | None = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> Fidelity:
    """Play with the dictionary spliced in, beside the intact agent and the controls, and `score` it.

    "random error" flips the signs of the dictionary's error at random, which keeps its size.
    "ablated" holds the site at its mean. At a recurrent layer each is also played "carried", that
    is, written into memory. The other options are `mechrl.evaluate`'s.

    `rollout` is a recording of the site, such as the one that the dictionary was trained on, and
    `agent` defaults to its agent. `seed` defaults to the one after the training recording's, so
    that the episodes are new.
    """
    require_positive(episodes=episodes, max_steps=max_steps, envs=envs)
    player = agent_of(rollout, agent)
    recorded = sae.settings.get("recording_seed")
    chosen = seed if seed is not None else 0 if recorded is None else recorded + 1
    arms = _arms(player, sae, rollout, episodes, chosen)
    reconstruction = score(sae, rollout, agent=player)
    cost = Cost(player, Divergence.in_play(player, env, chosen, max_steps, act))

    def play(edited: Agent, how: Act | None) -> Outcomes:
        options = Play(env, chosen, max_steps, how, envs, n_jobs, progress)
        shadow = None if edited is player else cost
        return play_arms(
            edited, options, 1, episodes, cost=shadow, may_diverge=edited is not player
        )

    uniform = uniform_policy(player, env)
    played = {name: play(edited, act) for name, edited in arms.items()}
    played["random policy"] = play(player, uniform)
    outcomes = list(played.values())
    kl = torch.cat([each.cost for each in outcomes])
    kl[0] = 0  # The intact agent needs no shadow to be equal to it.
    return Fidelity(
        list(played),
        torch.cat([each.returns for each in outcomes]),
        torch.cat([each.cut for each in outcomes]),
        kl,
        torch.cat([each.diverged_at for each in outcomes]),
        reconstruction,
        settings=outcomes[0].settings | {"site": sae.target.site, "dictionary": repr(sae)},
    )


def agent_of(rollout: Rollout, agent: Agent | None) -> Agent:
    if not isinstance(rollout, Rollout):
        raise TypeError(
            f"This takes the dictionary and a rollout, but got {type(rollout).__name__}."
        )
    agent = agent or rollout.agent
    if agent is None:
        raise ValueError("This runs the network, and the rollout has none. Pass agent=.")
    agent.require_own(rollout)
    return agent


def _arms(
    agent: Agent, sae: Dictionary, rollout: Rollout, episodes: int, seed: int
) -> dict[str, Agent]:
    exact = sae.splice(error=True)
    site, error_site = exact.detour.target, exact.detour.names.error
    mean = mean_and_spread(rows for _, rows in rollout.batches(site))[0]
    generator = torch.Generator().manual_seed(seed)
    signs = torch.randint(2, (episodes, *agent.sites[site]), generator=generator) * 2 - 1

    def flipped(error: Tensor, context: Context) -> Tensor:
        # The site is the reconstruction plus this, so it is off by the error with random signs.
        return error - error * signs[context.episode.cpu()].to(error)

    arms = {"intact": agent}
    is_memory = agent.network.is_memory(site) and not agent.window
    for carry in (False, True)[: 1 + is_memory]:
        how = ", carried" if carry else ""
        arms[f"spliced{how}"] = agent.edited(sae.splice(carry=carry))
        arms[f"random error{how}"] = agent.edited(exact, Edit(error_site, flipped, carry=carry))
        arms[f"ablated{how}"] = agent.edited(Ablate(site, mean, carry=carry))
    return arms
