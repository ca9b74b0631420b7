"""Turning the steps of play into a rollout's columns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent, SiteNames
from mechrl.core.output import Output
from mechrl.core.sites import Site
from mechrl.rollouts.play import Tick
from mechrl.rollouts.rollout import grouped

KEPT_OUTPUTS = ("logits", "q", "value", "mean", "std")


@dataclass(frozen=True)
class Keep:
    """What to keep of an agent's activations: which sites, which of those pooled, in what dtype."""

    agent: Agent
    sites: Sequence[Site]
    pooled: Collection[str]
    dtype: torch.dtype | None

    @classmethod
    def of(
        cls,
        agent: Agent,
        sites: SiteNames | None,
        pool: bool | SiteNames,
        dtype: torch.dtype | None,
    ) -> "Keep":
        kept = agent.resolve(sites)
        pooled = (kept if pool else []) if isinstance(pool, bool) else agent.resolve(pool)
        for site in pooled:
            if site.index is not None or site.name not in {each.name for each in kept}:
                raise ValueError(f"pool= takes whole sites that are recorded, but got {site}.")
        if dtype is not None and not dtype.is_floating_point:
            raise ValueError(f"dtype= is a floating-point type such as torch.float16, not {dtype}.")
        return cls(agent, kept, {site.name for site in pooled}, dtype)

    @property
    def names(self) -> list[str]:
        return [site.name for site in self.sites]

    def settings(self) -> dict[str, Any]:
        whole = [site.name for site in self.sites if site.index is None]
        return {
            "sites": [str(site) for site in self.sites],
            "channel_axes": {name: self.agent.sites.info(name).channel_axis for name in whole},
            "weights": self.agent.network.step.fingerprint(),
            "pooled": sorted(self.pooled),
            "dtype": self.dtype and str(self.dtype),
        }

    def columns(self, output: Output) -> dict[str, Tensor]:
        """The columns for one batch of the agent's outputs, on the CPU."""
        cache, parts = output.cache or {}, output.parts()
        kept = {str(site): self._shrink(site, cache[site.name]) for site in self.sites}
        outputs = {name: parts[name] for name in KEPT_OUTPUTS if name in parts}
        columns = grouped("sites", kept) | grouped("outputs", outputs)
        return {name: column.detach().cpu() for name, column in columns.items()}

    def _shrink(self, site: Site, rows: Tensor) -> Tensor:
        rows = site.select(rows)
        if site.name in self.pooled and rows.ndim > 2:
            channels = rows.movedim(self.agent.sites.info(site.name).channel_axis + 1, 1)
            rows = channels.flatten(2).mean(2, dtype=torch.promote_types(rows.dtype, torch.float))
        if self.dtype is None or not rows.is_floating_point():
            return rows
        narrow = rows.to(self.dtype)
        if not narrow.sum(dtype=torch.float).isfinite() and (narrow.isinf() > rows.isinf()).any():
            raise OverflowError(f"{site} is too large for {self.dtype}. Use torch.bfloat16.")
        return narrow


def tick_columns(tick: Tick, keep: Keep, concept_names: Collection[str]) -> dict[str, Tensor]:
    inputs = tick.inputs
    arrays = {"rewards": tick.rewards, "terminated": tick.terminated, "truncated": tick.truncated}
    if tick.teammate_rewards is not None:
        arrays["teammate_rewards"] = tick.teammate_rewards
    arrays |= grouped("concepts", _label_columns(tick.labels, concept_names))
    plain = {"episode": inputs.episode, "step": inputs.step, "mask": inputs.mask}
    return (
        {name: column for name, column in plain.items() if column is not None}
        | {name: torch.from_numpy(array) for name, array in arrays.items()}
        | tree.named_leaves("obs", inputs.obs)
        | tree.named_leaves("state", tree.map_leaves(Tensor.cpu, inputs.state))
        | {"actions": tick.actions}
        | keep.columns(tick.output)
    )


def _label_columns(
    rows: Sequence[Mapping[str, Any]], names: Collection[str]
) -> dict[str, np.ndarray]:
    """Labels are always floats, so that a first value of 0 cannot truncate a later 0.7."""
    for name in {name for row in rows for name in row}.difference(names):
        raise ValueError(
            f"The concept {name!r} first appeared after the recording began. Return every name at "
            "every step, with None where it has no value."
        )
    columns = {}
    for name in names:
        try:
            columns[name] = np.array([row.get(name) for row in rows], dtype=np.float32)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The concept {name!r} must be a number, None, or an array of one shape: {error}"
            ) from error
    return columns
