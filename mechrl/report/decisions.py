"""The timeline's frames, and what the recording itself says of each: decision, value and reward."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from jaxtyping import Float
from torch import Tensor

from mechrl.core.actions import ILLEGAL
from mechrl.core.agent import Agent
from mechrl.core.output import Output
from mechrl.report.timeline import Series, Timeline
from mechrl.rollouts.action_names import action_names
from mechrl.rollouts.environments import EnvPool, EnvSource
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.team_env import ACTIVE
from mechrl.teams import Team, Teammate

MOST_EPISODES, MOST_DECIDERS = 4, 8


def first_episodes(rollout: Rollout, frames: int) -> dict[str, list[int]]:
    """The rows of as many whole episodes as fit, or else of the start of the first."""
    lengths, clips, start = rollout.episode.bincount().tolist(), dict[str, list[int]](), 0
    for episode, length in enumerate(lengths[:MOST_EPISODES]):
        if clips and start + length > frames:
            break
        name = f"Episode {episode}" + f", its first {frames} steps" * (length > frames)
        clips[name], start = list(range(start, start + min(length, frames))), start + length
    return clips


def timeline_of(
    agent: Agent,
    env: EnvSource,
    rollout: Rollout,
    clips: Mapping[str, Sequence[int]],
    discount: float | None = None,
) -> Timeline:
    rows = sorted({row for clip in clips.values() for row in clip})
    shown, value = rollout[rows], _value(rollout.outputs)
    timeline = Timeline(rows, shown.episode.tolist(), shown.step.tolist(), clips)
    if isinstance(agent, Team):
        timeline.always.bars |= _teammates(agent, env, shown)
    else:
        timeline.always.bars |= _decision(shown.outputs, shown.actions, named_actions(agent, env))
    if value is not None:
        timeline.lines["Value"] = Series(["value"], value[rows])
        following = rollout.future(value, 1)
        surprise, names = following - value, ("Largest rise in value", "Largest fall in value")
        if discount is not None:
            surprise = rollout.rewards + discount * following.where(~rollout.terminated, 0) - value
            timeline.lines["Advantage over one step"] = Series(["advantage"], surprise[rows])
            names = ("Highest advantage", "Lowest advantage")
        first = list(next(iter(clips.values())))
        for name, sizes in zip(names, (surprise[first], -surprise[first]), strict=True):
            if (sizes > 0).any():
                timeline.bookmarks[name] = first[int(sizes.nan_to_num(0).argmax())]
    timeline.lines["Reward"] = Series(["reward"], shown.rewards)
    return timeline


def named_actions(agent: Agent, env: EnvSource) -> list[str] | None:
    """The names of the agent's choices, or of its action's entries, if the environment has them."""
    output = agent.run(agent.network.example)
    with EnvPool(agent, env, 1) as pool:
        names = action_names(pool.first, agent.member.name if isinstance(agent, Teammate) else None)
    decided = output.action if output.scores is None else output.scores
    return list(names) if decided is not None and decided.shape[1:] == (len(names),) else None


def _value(outputs: Output) -> Float[Tensor, " step"] | None:
    value = outputs.value if outputs.q is None or outputs.value is not None else outputs.q.amax(-1)
    return value if value is not None and value.ndim == 1 else None


def _teammates(team: Team, env: EnvSource, shown: Rollout) -> dict[str, Series]:
    """A teammate that is dead, or waiting for its turn, decides nothing."""
    bars, actions, active = {}, team.split(shown.actions), shown.read(f"obs.{ACTIVE}").bool()
    for name, acts in zip(team.names[:MOST_DECIDERS], active.T, strict=False):
        own = team.output_of(name, shown.outputs)
        for title, x in _decision(own, actions[name], named_actions(team[name], env)).items():
            marked = None if x.marked is None else x.marked.where(acts, -1)
            values = x.values.where(acts[:, None], math.nan)
            bars[f"{title}: {name}"] = replace(x, values=values, marked=marked)
    return bars


def _decision(outputs: Output, actions: Tensor, names: Sequence[str] | None) -> dict[str, Series]:
    scores, taken = outputs.scores, actions.reshape(len(actions), -1)
    if scores is None:
        return {"Action": Series(names or [f"action[{n}]" for n in range(taken.shape[1])], taken)}
    parts, bars = scores.reshape(*taken.shape, -1).unbind(1), {}
    for at, part in enumerate(parts[:MOST_DECIDERS]):
        labels = names or [f"action {n}" for n in range(part.shape[1])]
        which, illegal = f", part {at}" * (len(parts) > 1), part <= ILLEGAL
        if outputs.logits is None:  # Q-values differ by little beside their size.
            legal = part.masked_fill(illegal, math.nan)
            leads = legal - legal.nanmean(1, keepdim=True)
            bars[f"Q-values less their mean{which}"] = Series(labels, leads, taken[:, at])
        else:
            chances = part.softmax(1).masked_fill(illegal, math.nan)
            bars[f"Probabilities{which}"] = Series(labels, chances, taken[:, at], (0, 1))
    return bars
