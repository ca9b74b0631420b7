"""Replay priorities from attribution, for TorchRL's prioritised buffers."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechrl.core import targets, tree
from mechrl.core.agent import Agent, SiteNames
from mechrl.core.errors import UnknownNameError
from mechrl.core.inputs import Context, as_tensor
from mechrl.core.output import Output
from mechrl.core.sites import Site, as_site
from mechrl.core.targets import Target
from mechrl.core.tree import Tree
from mechrl.rollouts.team_env import ACTIVE, MASK, STATE
from mechrl.saliency.gradients import input_x_gradient
from mechrl.saliency.result import Saliency
from mechrl.teams.team import Team

# The running mean of the attribution forgets over about this many rows.
ROWS_REMEMBERED = 2048
# A shuffle among fewer rows would leave each with much of its own priority.
FEWEST_SHUFFLED = 16
# Entries of observations that are read from a buffer at a time.
ENTRIES_AT_ONCE = 4_000_000
TEAM_OBSERVATION = ("agents", "observation")


class Priorities:
    """Gives a transition more replay the more of `target` is attributed to its observation.

    A priority is `floor + (1 - floor) * size / mean`. The size is the sum of the attribution's
    absolute values, and the mean is a running one, so that priorities written at different times
    stay comparable while the agent's values grow.

    `of` picks the inputs that count: teammates, parts of a dict observation, or entries such as
    `Site("obs")[2:4]`. `target` defaults to the value, or for a team without a critic to the sum of
    its teammates' values. `method` is a function of `mechrl.saliency`. `read(batch)` gives the
    observations in a batch from the buffer, or `mechrl.Inputs` with their state and mask.
    `shuffled=True` is the control: the same priorities, dealt to the rows at random.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        of: SiteNames | None = None,
        target: Target | None = None,
        method: Callable[..., Saliency] = input_x_gradient,
        read: Callable[[Any], Any] | None = None,
        floor: float = 0.1,
        shuffled: bool = False,
        seed: int = 0,
    ) -> None:
        if not isinstance(agent, Agent):
            raise TypeError(
                f"Priorities need an agent, but got {type(agent).__name__}. Make one with "
                "mechrl.wrap or mechrl.teams.wrap, which run on the weights that are being trained."
            )
        if not 0 < floor <= 1:
            raise ValueError(
                f"floor must be above 0 and at most 1, but got {floor}. A row without priority would "
                "never be replayed, so its priority would never be corrected."
            )
        if not callable(method):
            raise TypeError(f"method= is a function such as saliency.gradient, not {method!r}.")
        self.agent, self.method, self.floor, self.shuffled = agent, method, floor, shuffled
        self.target = target or _usual_target(agent)
        self._read = read or partial(_usual_observations, agent)
        self._counted = _entries_counted(agent, of)
        self._generator = torch.Generator().manual_seed(seed)
        self._total = self._rows = 0.0
        self._recent = torch.zeros(0)

    def __call__(self, obs: Any, state: Tree = None) -> Float[Tensor, " batch"]:
        """Priorities for observations or `rollout[rows]`, which join the running mean."""
        return self._prioritised(self.sizes(obs, state))

    def sizes(self, obs: Any, state: Tree = None) -> Float[Tensor, " batch"]:
        """Each row's absolute attribution, summed over the inputs that count."""
        found = self.method(self.agent, obs, target=self.target, state=state)
        parts = tree.named_leaves("obs", found.values)
        sums = [
            _summed(parts[name], counted)
            for name, counted in self._counted.items()
            if name in parts
        ]
        if not sums:
            raise ValueError(
                f"The method attributes nothing to {', '.join(self._counted)}, which may hold "
                "codes. Choose other inputs with of=, or another method=."
            )
        return sum(sums[1:], sums[0])

    def update(self, buffer: Any, rows: Any = None) -> None:
        """Write new priorities into a prioritised buffer of TensorDicts.

        `rows` is a batch that was sampled from it, or the indices that `extend` returned. By default
        it is every stored row. A stored trajectory gets the mean over its steps.
        """
        index = _stored_at(_require_prioritised(buffer), rows)
        if not len(index):
            return
        entries = sum(x.numel() for x in tree.leaves(self.agent.network.example.obs))
        sizes, done, count = [], 0, max(ENTRIES_AT_ONCE // entries // 16, 1)
        while done < len(index):  # The first batch is small, since a row may be a trajectory.
            batch = _stored(buffer, index[done : done + count])
            flat = batch if batch.ndim == 1 else batch.reshape(-1)
            sizes.append(self.sizes(self._read(flat)).view(len(batch), -1).mean(1))
            done += count
            count = max(ENTRIES_AT_ONCE * len(batch) // (entries * len(flat)), 1)
        buffer.update_priority(index, self._prioritised(torch.cat(sizes)))

    def _prioritised(self, sizes: Float[Tensor, " batch"]) -> Float[Tensor, " batch"]:
        kept = (1 - 1 / ROWS_REMEMBERED) ** len(sizes)
        self._total = kept * self._total + float(sizes.sum())
        self._rows = kept * self._rows + len(sizes)
        if not self._total:
            warnings.warn(
                f"The attribution to {', '.join(self._counted)} is zero in every row so far, so all "
                "priorities are equal. The target may not depend on these inputs: see of= and target=.",
                stacklevel=3,
            )
            return torch.ones_like(sizes)
        if self.shuffled:
            self._recent = torch.cat([self._recent.to(sizes), sizes])[-ROWS_REMEMBERED:]
            pool = sizes if len(sizes) >= FEWEST_SHUFFLED else self._recent
            sizes = pool[torch.randperm(len(pool), generator=self._generator)[: len(sizes)]]
        return self.floor + sizes * ((1 - self.floor) * self._rows / self._total)


def _summed(values: Tensor, counted: Bool[Tensor, " entry"]) -> Float[Tensor, " batch"]:
    flat = values.reshape(len(values), -1)
    return torch.linalg.vector_norm(flat if counted.all() else flat[:, counted], 1, dim=1)


def _usual_target(agent: Agent) -> Target:
    if not isinstance(agent, Team) or agent.roster.critics:
        return targets.value
    each = [targets.checked(agent.target(name, targets.value)) for name in agent.scored]

    def summed_values(output: Output, context: Context) -> Float[Tensor, " batch"]:
        return torch.stack([value(output, context) for value in each]).sum(0)

    return summed_values


def _entries_counted(agent: Agent, of: SiteNames | None) -> dict[str, Bool[Tensor, " entry"]]:
    """For each part of the observation that counts, which of its entries do."""
    leaves = tree.named_leaves("obs", agent.network.example.obs)
    shapes = {name: leaf.shape[1:] for name, leaf in leaves.items()}
    flags = {ACTIVE, MASK} if isinstance(getattr(agent, "team", agent), Team) else set()
    if of is None:
        of = [name for name in shapes if not flags & _words(name)]
    sites = [as_site(site) for site in ([of] if isinstance(of, str | Site) else of)]
    if not sites:
        raise ValueError("of= names no input. Leave it out to count them all.")
    counted: dict[str, Tensor] = {}
    for site in sites:
        names = [
            name
            for name in shapes
            if name == site.name or (site.name in _words(name) and not flags & _words(name))
        ]
        if not names:
            raise UnknownNameError("input", site.name, shapes)
        picked = {name: site.entries(shapes[name]) for name in names}
        shown = agent.shows.get(site.name, {}) if isinstance(agent, Team) else {}
        if STATE in shown and site.index is None and f"obs.{STATE}" in shapes:
            picked[f"obs.{STATE}"] = shown[STATE]
        for name, entries in picked.items():
            nothing = torch.zeros(shapes[name].numel(), dtype=torch.bool)
            counted.setdefault(name, nothing)[entries.flatten().cpu()] = True
    return counted


def _words(name: str) -> set[str]:
    return set(name.replace("[", ".").split("."))


def _usual_observations(agent: Agent, batch: Any) -> Tree:
    """The observations under the keys that TorchRL's environments write."""
    remedy = "Pass read=, a function from a batch to its observations or to mechrl.Inputs."
    if agent.recurrent or agent.actions.masked:
        raise ValueError(f"{agent.name} needs each row's recurrent state or action mask. {remedy}")
    is_team = isinstance(agent, Team)
    if not is_team and isinstance(agent.network.example.obs, Mapping):
        return batch
    key = TEAM_OBSERVATION if is_team else "observation"
    if (obs := batch.get(key, None)) is None:
        raise ValueError(f"The buffer's rows have no {key!r}. {remedy}")
    if not isinstance(agent, Team):
        return obs
    if obs.shape[1] != len(agent.names):
        raise ValueError(f"{key!r} holds {obs.shape[1]} of {len(agent.names)} teammates. {remedy}")
    state = {STATE: batch[STATE]} if STATE in batch else {}
    return dict(zip(agent.names, obs.unbind(1), strict=True)) | state


def _require_prioritised(buffer: Any) -> Any:
    """Any other TorchRL buffer would accept the priorities and ignore them."""
    from torchrl.data import PrioritizedSampler

    sampler = getattr(buffer, "prioritized_sampler", getattr(buffer, "sampler", None))
    if not isinstance(sampler, PrioritizedSampler):
        raise TypeError(
            f"This {type(buffer).__name__} does not sample by priority. Give it TorchRL's "
            "PrioritizedSampler or training.PortableSampler as its sampler=."
        )
    return buffer


def _stored_at(buffer: Any, rows: Any) -> Int[Tensor, "row *axis"]:
    """The distinct places of `rows` in the storage, with a column for each axis if it has several."""
    axes = buffer.storage.ndim
    if rows is None:
        lengths = buffer.storage.shape[:axes] if axes > 1 else [len(buffer)]
        return torch.cartesian_prod(*map(torch.arange, lengths))
    if isinstance(rows, Mapping):
        if "index" not in rows:
            raise ValueError(
                "This batch has no 'index', so its place in the buffer is unknown. Pass a batch from a "
                "TensorDictReplayBuffer, the info of buffer.sample(return_info=True), or the indices "
                "that buffer.extend() returned."
            )
        rows = rows["index"]
    index = (torch.stack(rows, -1) if isinstance(rows, tuple) else as_tensor(rows)).cpu()
    if index.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"rows is a sampled batch or its indices, but holds {index.dtype}.")
    if axes > 1:
        return index.reshape(-1, axes).unique(dim=0)
    # A MaxValueWriter marks the rows that it turned away with -1.
    return index[index >= 0].unique()


def _stored(buffer: Any, index: Int[Tensor, "row *axis"]) -> Any:
    """Rows as `sample` would give them, after the buffer's transforms."""
    # With several axes, buffer[index] would transform and transpose the whole storage.
    batch = buffer[index] if index.ndim == 1 else buffer.storage.get(index.unbind(1))
    if not hasattr(batch, "batch_size"):
        raise TypeError(
            f"The buffer holds a {type(batch).__name__}, not TensorDicts. Write its priorities "
            "yourself: buffer.update_priority(index, priorities(obs))."
        )
    return buffer.transform(batch) if index.ndim > 1 and buffer.transform else batch
