"""Steering each teammate to a goal of your choice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechrl.core.actions import Act
from mechrl.core.edits import Edit, Rows
from mechrl.core.errors import (
    NotApplicableError,
    UnknownNameError,
    require_memory,
    require_positive,
)
from mechrl.core.files import Stored
from mechrl.core.intervals import Estimate, mean_estimate, share_estimate
from mechrl.core.result import Result
from mechrl.rollouts.concepts import ConceptSource, make_labeller
from mechrl.rollouts.environments import EnvPool
from mechrl.rollouts.hosts import AtEnd
from mechrl.rollouts.play import Player, Tick
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.totals import play_out, play_settings
from mechrl.steering.plans import Plan, dosed
from mechrl.teams.communication.alignment import affine_fit
from mechrl.teams.team import Team, team_of

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

ARMS = ("intact", "steered", "random")
# Fewer episodes than this give a goal's mean that is mostly the luck of those episodes.
FEWEST_EPISODES = 5


@dataclass(frozen=True, eq=False)
class GoalCode(Stored):
    """How a site shows the goal: its mean under each, and a linear reading of which one holds."""

    goals: list[float]
    means: Float[Tensor, "goal entry"]
    reader: Float[Tensor, "entry goal"]
    bias: Float[Tensor, " goal"]

    def toward(self, goal: float, strength: float, rows: Rows) -> Rows:
        """`rows` with the goal that they show exchanged for this one."""
        means, reader, bias = (x.to(rows) for x in (self.means, self.reader, self.bias))
        shown = (rows.reshape(len(rows), -1) @ reader + bias) @ means
        return rows + strength * (means[self.goals.index(goal)] - shown).view_as(rows)


@dataclass(frozen=True, eq=False)
class Goals(Stored):
    """Each teammate's code for its goal, the concept "<teammate>.<concept>", at one of its sites."""

    site: str
    concept: str
    codes: dict[str, GoalCode]

    def edits(
        self, team: Team, assignment: Mapping[str, float], strength: float = 1.0
    ) -> list[Edit]:
        """An edit for each teammate in `assignment`, for `team.edited(*edits)`."""
        edits = []
        for name, goal in assignment.items():
            if name not in self.codes:
                raise UnknownNameError("teammate with a goal", name, self.codes)
            if goal not in self.codes[name].goals:
                raise ValueError(
                    f"{name} was seen to pursue only {self.codes[name].goals} in {FEWEST_EPISODES} or "
                    f"more episodes, so nothing shows what {goal!r} would look like."
                )
            steer = partial(self.codes[name].toward, goal, strength)
            edits.append(team.on(name, Edit(self.site, steer)))
        return edits


def find_goals(rollout: Rollout, site: str, concept: str, *, team: Team | None = None) -> Goals:
    """Find how each teammate's `site` shows the goal that it pursues.

    A teammate's goal in an episode is its last value of the concept "<teammate>.<concept>", such as
    "agent_0.landmark". Teammates that share a network are pooled, so one can be sent where only
    another has gone. `team` defaults to the one that was recorded.
    """
    recorded = team_of(rollout, team)
    names = [name for name in recorded.names if f"{name}.{concept}" in rollout.concepts]
    if not names:
        raise UnknownNameError("concept", f"{recorded.names[0]}.{concept}", rollout.concepts)
    pursuits = {name: _pursuit(recorded, name, rollout, site, concept) for name in names}
    by_network: dict[str, list[str]] = {}
    for name in names:
        by_network.setdefault(recorded[name].network.step.fingerprint(), []).append(name)
    codes: dict[str, GoalCode] = {}
    for sharers in by_network.values():
        code = _code(*map(torch.cat, zip(*(pursuits[name] for name in sharers), strict=True)))
        codes |= dict.fromkeys(sharers, code)
    return Goals(site, concept, codes)


def _pursuit(team: Team, name: str, rollout: Rollout, site: str, concept: str) -> Sequence[Tensor]:
    """A teammate's activations in its finished episodes, with each row's goal and episode."""
    whole, own = team[name].view(rollout.whole), team[name].with_site(rollout, site)
    is_cut = whole.step + 1 == (whole.settings.get("max_steps") or 0)
    is_last = whole.terminated | whole.truncated | is_cut
    goals = torch.full((int(whole.episode.max()) + 1,), torch.nan)
    goals[whole.episode[is_last]] = whole.concepts[f"{name}.{concept}"][is_last].float()
    goal = goals[own.episode]
    known = ~goal.isnan()
    return own[site][known].flatten(1).double(), goal[known], own.episode[known]


def _code(rows: Tensor, goal: Tensor, episode: Tensor) -> GoalCode:
    values, counts = torch.stack([goal, episode]).unique(dim=1)[0].unique(return_counts=True)
    values = values[counts >= FEWEST_EPISODES]
    if not len(values):
        raise NotApplicableError(
            f"No goal is reached in {FEWEST_EPISODES} or more whole episodes. Record more steps."
        )
    kept = torch.isin(goal, values)
    rows, pursues = rows[kept], (goal[kept, None] == values).double()
    require_memory(24 * rows.shape[1] ** 2, "Reading goals from this site", "Use a narrower one.")
    means, (reader, bias) = pursues.T @ rows / pursues.sum(0)[:, None], affine_fit(rows, pursues)
    return GoalCode(values.tolist(), means.float(), reader.float(), bias.float())


@dataclass(frozen=True, eq=False, repr=False)
class Redistribution(Result):
    """Where each teammate ended on the same seeds: intact, steered, and under random edits.

    `assigned` is NaN for a teammate that was left alone.
    """

    teammates: list[str]
    assigned: Float[Tensor, " teammate"]
    reached: Float[Tensor, "arm episode teammate"]
    returns: Float[Tensor, "arm episode"]
    cut: Bool[Tensor, "arm episode"]

    @property
    def values(self) -> Float[Tensor, "arm episode teammate"]:
        return self.reached

    @property
    def on_goal(self) -> Bool[Tensor, "arm episode teammate"]:
        """Whether each ended at its assigned goal or, if it has none, where it does when intact."""
        return self.reached == self.assigned.where(~self.assigned.isnan(), self.reached[0])

    @property
    def success(self) -> Estimate:
        """The share of episodes in which every steered teammate ended at its goal."""
        return share_estimate(self.on_goal[1][:, ~self.assigned.isnan()].all(1))

    def _labels(self) -> list[str]:
        pairs = zip(self.teammates, self.assigned.tolist(), strict=True)
        return [f"{name} at {x:g}" if x == x else f"{name} as before" for name, x in pairs]

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        changes = [mean_estimate(returns - self.returns[0]) for returns in self.returns]
        shares = dict(zip(self._labels(), self.on_goal.double().mean(1).T.numpy(), strict=True))
        frame = pd.DataFrame({"arm": ARMS} | shares | {"return": self.returns.mean(1).numpy()})
        frame[["change", "low", "high"]] = changes
        return frame.assign(cut=self.cut.sum(1).numpy())

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.teams.charts import shares_chart

        hits = dict(zip(self._labels(), self.on_goal.unbind(2), strict=True))
        return shares_chart(hits, ARMS, "Ended")


def redistribute(
    team: Team,
    goals: Goals,
    assignment: Mapping[str, float],
    env: Any = None,
    *,
    strength: float = 1.0,
    concepts: ConceptSource = None,
    episodes: int = 50,
    seed: int = 0,
    max_steps: int | None = None,
    act: Act | None = None,
    envs: int | None = None,
    progress: bool = True,
) -> Redistribution:
    """Steer teammates to the goals in `assignment`, beside random edits of the same size.

    `goals` come from `find_goals`, and a `strength` of 1 exchanges the whole of the goal that a
    site shows. The same edit may work at one site and not at the next, so choose a site on one seed
    and report another. `concepts` are the labels that `record` was given, if the goal's concept is
    one of your own.
    """
    require_positive(episodes=episodes, max_steps=max_steps, envs=envs)
    if not assignment:
        raise ValueError("assignment= is empty. Give a goal by teammate, as in {'agent_0': 2}.")
    plan = Plan.of(torch.tensor([0.0, 1, 1]), 2, episodes, seed, team.device)
    edits = goals.edits(team, assignment, strength)
    steered = team.edited(*(dosed(team, edit, plan) for edit in edits))
    wanted = [f"{name}.{goals.concept}" for name in goals.codes]
    reached = torch.full((len(ARMS) * episodes, len(wanted)), torch.nan)

    def note(tick: Tick) -> None:
        for episode in tick.episodes:
            if episode.ended or episode.step == max_steps:
                labels = episode.now().labels
                for missing in set(wanted) - set(labels):
                    raise UnknownNameError("concept", missing, labels, "Pass concepts=.")
                ends = [torch.nan if labels[key] is None else labels[key] for key in wanted]
                reached[episode.index] = torch.tensor(ends)

    with EnvPool(team, env, envs) as pool:
        labeller = make_labeller(pool.first, concepts or {})
        player = Player(steered, pool, seed, act, labeller=labeller and AtEnd(labeller, max_steps))
        played = play_out(player, list(range(episodes)) * len(ARMS), max_steps, progress, [note])
        settings = play_settings(team, pool, seed, act, max_steps)
    return Redistribution(
        list(goals.codes),
        torch.tensor([float(assignment.get(name, torch.nan)) for name in goals.codes]),
        *(x.unflatten(0, (len(ARMS), -1)) for x in (reached, played.returns, played.cut)),
        settings=settings | {"site": goals.site, "concept": goals.concept, "strength": strength},
    )
