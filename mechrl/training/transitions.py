"""One agent's transitions, from a replay buffer or a rollout, and their latents in any network."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.inputs import Inputs, as_tensor
from mechrl.core.sites import Site
from mechrl.core.tree import Tree
from mechrl.engine.blocks import run_in_blocks
from mechrl.rollouts.concepts import future
from mechrl.rollouts.replay import replay
from mechrl.rollouts.rollout import Rollout

TORCHRL_KEYS = {
    "obs": ("observation",),
    "actions": ("action",),
    "rewards": ("next", "reward"),
    "next_obs": ("next", "observation"),
    "terminated": ("next", "terminated"),
    "episode": ("collector", "traj_ids"),
}


@dataclass(frozen=True, eq=False)
class Transitions:
    """Steps of one agent in any order, as a replay buffer holds them. Arrays will do for tensors.

    Rows with one `episode` id are not taken for independent evidence.
    """

    obs: Tree
    actions: Shaped[Tensor, "row *parts"]
    rewards: Float[Tensor, " row"]
    next_obs: Tree
    terminated: Bool[Tensor, " row"]
    episode: Int[Tensor, " row"]

    def __post_init__(self) -> None:
        counts = {}
        for name in (field.name for field in fields(self)):
            part = getattr(self, name)
            part = tree.map_leaves(as_tensor, part) if "obs" in name else as_tensor(part).cpu()
            if name in ("rewards", "terminated", "episode"):
                part = part.reshape(-1)
            object.__setattr__(self, name, tree.map_leaves(Tensor.detach, part))
            counts[name] = tree.row_count(part)
        if len(set(counts.values())) > 1 or not counts["obs"]:
            raise ValueError(
                f"Each part needs one row for each of one agent's transitions, but they have {counts}."
            )

    def __len__(self) -> int:
        return len(self.episode)

    @classmethod
    def from_torchrl(
        cls, data: Any, *, group: str | None = None, member: int | None = None
    ) -> "Transitions":
        """What a TorchRL collector yields, or `buffer[:]`. In a team, one `member` of a `group`."""
        if (group is None) != (member is None):
            raise ValueError("group= and member= go together, as in group='agents', member=0.")
        data, parts = data.reshape(-1), {}
        for name, key in TORCHRL_KEYS.items():
            own = None if group is None else data.get((*key[:-1], group, key[-1]), None)
            parts[name] = data.get(key, None) if own is None else own[:, member]
            if parts[name] is None:
                raise ValueError(
                    f"The data has no {key}. For a team's, pass group= and member=. For other keys, "
                    "call Transitions(obs, actions, rewards, next_obs, terminated, episode)."
                )
        return cls(**parts)


@dataclass(frozen=True, eq=False)
class Sample:
    """Some rows of an agent's experience. `after` gives the row that follows each in a rollout."""

    source: Rollout | Transitions
    rows: Int[Tensor, " row"]
    after: Int[Tensor, " row"] | None

    @classmethod
    def of(cls, source: Any, most: int, generator: torch.Generator) -> "Sample":
        if not isinstance(source, Rollout | Transitions):
            raise TypeError(
                f"An agent's experience is a rollout or training.Transitions, but got "
                f"{type(source).__name__}. For TorchRL's, use Transitions.from_torchrl(buffer[:])."
            )
        order = torch.randperm(len(source), generator=generator)
        if isinstance(source, Transitions):
            return cls(source, order[:most], None)
        after = future(torch.arange(len(source)).double(), source.episode, source.step, 1)
        # A rollout lacks the observation after an episode's last step, which matters unless it ends.
        rows = order[(~after.isnan() | source.terminated)[order]][:most]
        return cls(source, rows, after[rows].where(~after[rows].isnan(), rows).long())

    def column(self, name: str) -> Tensor:
        return getattr(self.source, name)[self.rows]

    def latents(self, encoder: Agent, site: Site) -> Float[Tensor, "2 row unit"]:
        """The site before and after each transition, if `encoder` had been there."""
        source, rows = self.source, self.rows
        if isinstance(source, Rollout) and self.after is not None:
            needed, places = torch.cat([rows, self.after]).unique(return_inverse=True)
            found = replay(encoder, source[needed], sites=[site], progress=False)
            return (
                found.read(found.site_column(str(site)))[places].reshape(2, len(rows), -1).float()
            )
        assert isinstance(source, Transitions)
        if encoder.recurrent:
            raise ValueError(
                f"{encoder.name} is recurrent, and its memory cannot be rebuilt from transitions in "
                "no order. Pass a rollout."
            )
        obs = tree.concatenate([tree.take(each, rows) for each in (source.obs, source.next_obs)])
        mask = _everything_legal(encoder, 2 * len(rows))
        cache = run_in_blocks(encoder, encoder.inputs(Inputs(obs, mask=mask)), [site.name]).cache
        return site.select((cache or {})[site.name]).reshape(2, len(rows), -1).float().cpu()


def _everything_legal(agent: Agent, rows: int) -> Tensor | None:
    """A mask is applied after the network, so it has no say in the latents."""
    if not agent.actions.masked:
        return None
    scores = torch.as_tensor(agent.run(agent.network.example).scores)
    return torch.ones(rows, scores[0].numel(), dtype=torch.bool)


def kind_of(agent: Agent) -> str:
    """What two agents must have in common for one's transitions to fit the other's network."""
    example = agent.network.example
    output = agent.run(example)
    acts = output.action if output.scores is None else output.scores
    parts: Mapping[str, Tensor] = tree.named_leaves("obs", example.obs)
    shapes = sorted((name, tuple(leaf.shape)) for name, leaf in parts.items())
    return str([shapes, output.scores is None, None if acts is None else tuple(acts.shape)])
