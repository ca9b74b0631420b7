"""Running recorded observations through an agent, to get activations that were not recorded."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from jaxtyping import Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent, SiteNames
from mechrl.core.errors import require_memory
from mechrl.core.files import PathLike
from mechrl.core.inputs import Inputs
from mechrl.rollouts import storage
from mechrl.rollouts.columns import Keep
from mechrl.rollouts.concepts import time_order
from mechrl.rollouts.play import progress_bar
from mechrl.rollouts.rollout import Rollout, TeamPart, row_bytes, skeleton

EPISODES_AT_ONCE = 64

Part = tuple[Int[Tensor, " row"], dict[str, Tensor]]


def replay(
    agent: Agent,
    rollout: Rollout,
    *,
    sites: SiteNames | None = None,
    path: PathLike | None = None,
    pool: bool | SiteNames = False,
    dtype: torch.dtype | None = None,
    progress: bool = True,
) -> Rollout:
    """The same steps as `agent` would have seen them, with its activations, outputs and memory.

    Actions, rewards and labels stay as they were recorded. A recurrent agent builds its own memory
    from each episode's first step, even for a part of a rollout. The options are `record`'s.
    """
    if "obs" not in rollout.trees:
        raise ValueError("This rollout has no observations to replay.")
    rollout = agent.view(rollout) if isinstance(agent, TeamPart) else rollout
    keep = Keep.of(agent, sites, pool, dtype)
    parts = _in_time(keep, rollout) if agent.recurrent else _at_once(keep, rollout)
    own = rollout.apart()
    kept = [name for name in own.columns if not name.startswith(("sites/", "outputs/", "state"))]
    trees = {"obs": rollout.trees["obs"]}
    trees |= {"state": skeleton("state", agent.initial_state(1))} if agent.recurrent else {}
    settings = {**rollout.settings, **keep.settings(), "replayed_by": agent.name}
    parts = _with_progress(parts, len(rollout), progress)
    if path is not None:
        copied = (
            (rows, {name: own[rows].read(name) for name in kept} | new) for rows, new in parts
        )
        return replace(storage.write(path, copied, trees, settings, len(rollout)), agent=agent)
    shared = {name: own.columns[name] for name in kept}
    return Rollout(shared | _gathered(parts, len(rollout)), trees, settings, agent)


def _at_once(keep: Keep, rollout: Rollout) -> Iterator[Part]:
    widest = max(shape.numel() for shape in keep.agent.sites.values())
    for span in rollout.spans(16 * widest):  # A few megabytes for each layer stay in the cache.
        part = rollout[span]
        inputs = keep.agent.inputs(Inputs(part.obs, None, _mask(keep.agent, part), part.step))
        rows = torch.arange(span.start, span.start + len(part))
        yield rows, keep.columns(keep.agent.run(inputs, keep.names))


def _in_time(keep: Keep, rollout: Rollout) -> Iterator[Part]:
    """Step many episodes side by side, and yield the rows that `rollout` shows."""
    agent, whole = keep.agent, rollout.whole
    shown, places = (torch.arange(len(whole)) if rollout.rows is None else rollout.rows).sort()
    episodes = sorted(_episode_rows(whole, rollout), key=len, reverse=True)
    for start in range(0, len(episodes), EPISODES_AT_ONCE):
        group = episodes[start : start + EPISODES_AT_ONCE]
        state = agent.initial_state(len(group))
        for rows, now in _moments(whole, group):
            # The episodes are sorted by length, so those that go on are the first ones.
            state = tree.take(state, slice(len(rows)))
            inputs = agent.inputs(Inputs(now.obs, state, _mask(agent, now), now.step))
            output = agent.run(inputs, keep.names)
            columns = keep.columns(output) | tree.named_leaves(
                "state", tree.map_leaves(Tensor.cpu, state)
            )
            state = (
                agent.after_step(output.state, now.actions, now.rewards)
                if agent.feedback
                else output.state
            )
            low, high = torch.searchsorted(shown, rows), torch.searchsorted(shown, rows, right=True)
            source = torch.repeat_interleave(high - low)
            if len(source):
                nth = torch.arange(len(source)) - torch.searchsorted(source, source)
                yield places[low[source] + nth], tree.take(columns, source)


def _episode_rows(whole: Rollout, shown: Rollout) -> Iterator[Tensor]:
    """For each episode in `shown`, the rows of `whole` from its first step to its last shown."""
    episode, step = whole.episode, whole.step
    order = time_order(episode, step)
    ids, lengths = episode[order].unique_consecutive(return_counts=True)
    position = torch.searchsorted(ids, shown.episode)
    needed = torch.zeros_like(ids).scatter_reduce(0, position, shown.step + 1, "amax")
    for id_, rows, count in zip(
        ids.tolist(), order.split(lengths.tolist()), needed.tolist(), strict=True
    ):
        if not torch.equal(step[rows[:count]], torch.arange(count)):
            raise ValueError(
                f"Episode {id_} lacks some of its steps, so a recurrent agent's memory cannot be "
                "rebuilt from it."
            )
        if count:
            yield rows[:count]


def _moments(whole: Rollout, episodes: list[Tensor]) -> Iterator[tuple[Tensor, Rollout]]:
    """The episodes' rows at step 0, step 1 and so on, read many steps at a time."""
    grid = torch.nn.utils.rnn.pad_sequence(episodes, padding_value=-1)
    names = [*tree.leaves(whole.trees["obs"]), "episode", "step", "mask", "actions", "rewards"]
    names = [name for name in names if name in whole.columns]
    bytes_per_step = len(episodes) * sum(row_bytes(whole.columns[name]) for name in names)
    for block in grid.split(max(4 * storage.SHARD_BYTES // bytes_per_step, 1)):
        rows, counts = block[block >= 0], (block >= 0).sum(1).tolist()
        columns = {name: whole[rows].read(name).split(counts) for name in names}
        for moment, now in enumerate(rows.split(counts)):
            yield (
                now,
                Rollout({name: parts[moment] for name, parts in columns.items()}, whole.trees),
            )


def _mask(agent: Agent, rollout: Rollout) -> Tensor | None:
    return rollout.mask if agent.actions.masked else None


def _with_progress(parts: Iterator[Part], steps: int, show: bool) -> Iterator[Part]:
    with progress_bar(steps, "step", "Replaying", show) as bar:
        for part in parts:
            yield part
            bar.update(len(part[0]))


def _gathered(parts: Iterator[Part], steps: int) -> dict[str, Tensor]:
    columns: dict[str, Tensor] = {}
    for rows, part in parts:
        if not columns:
            size = steps * sum(map(row_bytes, part.values()))
            require_memory(size, f"Replaying {steps:,} steps", "Stream it to disk with path=.")
            columns = {name: x.new_empty(steps, *x.shape[1:]) for name, x in part.items()}
        for name, values in part.items():
            columns[name].index_copy_(0, rows, values)
    return columns
