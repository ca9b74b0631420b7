"""What a message does to its listener, found by replacing it in play."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechrl.core.actions import Act
from mechrl.core.edits import Rows
from mechrl.core.errors import NotApplicableError, UnknownNameError, require_positive
from mechrl.core.inputs import Context
from mechrl.core.intervals import Estimate, mean_estimate, share_estimate
from mechrl.core.output import Output
from mechrl.core.result import Result
from mechrl.rollouts.arms import Cost, Measure, play_arms
from mechrl.rollouts.concepts import measurer
from mechrl.rollouts.environments import EnvPool
from mechrl.rollouts.play import Play, Player, Tick
from mechrl.rollouts.totals import as_numbers, play_out
from mechrl.steering.divergence import Divergence
from mechrl.teams.communication.channels import Channel
from mechrl.teams.team import Team

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

# Given the true messages and their episodes and steps, what the listener hears instead.
Replacement = Callable[[Rows, Int[Tensor, " batch"], Int[Tensor, " batch"]], Rows]


@dataclass(frozen=True, eq=False, repr=False)
class MessageEffect(Result):
    """Play on the same seeds with the true messages, and then with each replacement.

    `kl` is the mean change per step in the listener's policy. `outcomes` is what it had done by the
    end, `meant` is what the true messages meant, and `swapped_in` is what the swapped ones did.
    """

    arms: list[str]
    returns: Float[Tensor, "arm episode"]
    cut: Bool[Tensor, "arm episode"]
    kl: Float[Tensor, "arm episode"]
    outcomes: Float[Tensor, "arm episode"] | None = None
    meant: Float[Tensor, " episode"] | None = None
    swapped_in: Float[Tensor, " episode"] | None = None

    @property
    def values(self) -> Float[Tensor, "arm episode"]:
        return self.returns

    def change(self, arm: str) -> Estimate:
        """An arm's return minus the intact team's, paired by seed."""
        if arm not in self.arms:
            raise UnknownNameError("arm", arm, self.arms)
        return mean_estimate(self.returns[self.arms.index(arm)] - self.returns[0])

    @property
    def redirected(self) -> Estimate:
        """The share of episodes in which the listener did what the swapped-in messages meant."""
        if self.outcomes is None or self.swapped_in is None:
            raise ValueError("This needs swap_messages with both meaning= and outcome=.")
        return share_estimate(self.outcomes[1] == self.swapped_in)

    def _shares(self) -> dict[str, Tensor]:
        goals = {"as meant": self.meant, "as swapped in": self.swapped_in}
        if self.outcomes is None:
            return {}
        return {name: self.outcomes == x for name, x in goals.items() if x is not None}

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            {"arm": arm, "return": float(self.returns[at].mean())}
            | dict(zip(("change", "low", "high"), self.change(arm), strict=True))
            | {"kl": float(self.kl[at].mean())}
            | {name: float(hits[at].double().mean()) for name, hits in self._shares().items()}
            | {"cut": int(self.cut[at].sum())}
            for at, arm in enumerate(self.arms)
        )

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.core.charts import samples_chart
        from mechrl.teams.charts import shares_chart

        chart: Any = samples_chart(dict(zip(self.arms, self.returns, strict=True)), "Return")
        if shares := self._shares():
            return chart & shares_chart(shares, self.arms, "The listener ended")
        return chart


def swap_messages(
    team: Team,
    channel: Channel,
    env: Any = None,
    *,
    meaning: Measure = None,
    outcome: Measure = None,
    episodes: int = 100,
    seed: int = 0,
    max_steps: int | None = None,
    act: Act | None = None,
    envs: int | None = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> MessageEffect:
    """Let the listener hear, step by step, what it heard in another episode.

    Beside that it is muted and, as a control, hears another episode with the same meaning.

    `meaning` is what the speaker has to convey, read at the first step: a concept's name, or a
    function of `(env)` or `(env, info)`. The other episode then has another meaning. `outcome` is
    what the listener did, in the same terms, read after the last step. The other options are
    `mechrl.evaluate`'s.
    """
    options = Play(env, seed, max_steps, act, envs, n_jobs, progress)
    play = _Play(team, channel, meaning, episodes, options)
    heard, meant = play.listen()
    generator, unlike = torch.Generator().manual_seed(seed), ~torch.eye(episodes, dtype=torch.bool)
    same = None if meant is None else meant == meant[:, None]
    unlike = unlike if same is None else ~same
    if not unlike.any(1).all():
        raise NotApplicableError("There is no episode with another meaning to take messages from.")
    donors = {"swapped": torch.multinomial(unlike.float(), 1, generator=generator)[:, 0]}
    if same is not None:
        # An episode whose meaning is the only one of its kind keeps its own messages.
        chances = same.float() - torch.eye(episodes) * (same.sum(1) > 1)
        donors["same meaning"] = torch.multinomial(chances, 1, generator=generator)[:, 0]
    arms = {arm: heard.from_episodes(own) for arm, own in donors.items()}
    swapped_in = None if meant is None else meant[donors["swapped"]]
    return play.with_replacements(arms | {"muted": _silence}, outcome, meant, swapped_in)


def mute_messages(
    team: Team,
    channel: Channel,
    env: Any = None,
    *,
    meaning: Measure = None,
    outcome: Measure = None,
    episodes: int = 100,
    seed: int = 0,
    max_steps: int | None = None,
    act: Act | None = None,
    envs: int | None = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> MessageEffect:
    """Let the listener hear zeros. The options are `swap_messages`'s.

    Silence may be new to the listener, and upset it even if the messages say nothing. So beside that
    it hears "scrambled" ones: real messages, from a random episode at each step.
    """
    options = Play(env, seed, max_steps, act, envs, n_jobs, progress)
    play = _Play(team, channel, meaning, episodes, options)
    heard, meant = play.listen()
    generator = torch.Generator().manual_seed(seed)
    donors = torch.randint(episodes, heard.messages.shape[:2], generator=generator)
    arms = {"muted": _silence, "scrambled": heard.from_episodes(donors)}
    return play.with_replacements(arms, outcome, meant, None)


class _Heard(NamedTuple):
    messages: Float[Tensor, "episode step *message"]
    lengths: Int[Tensor, " episode"]

    def from_episodes(self, donors: Int[Tensor, "episode *step"]) -> Replacement:
        """Past the end of a donor's episode, its last message is repeated."""
        by_step = donors.reshape(len(donors), -1)

        def replace(rows: Rows, episode: Tensor, step: Tensor) -> Rows:
            donor = by_step[episode, step % by_step.shape[1]]
            return self.messages[donor, step.minimum(self.lengths[donor] - 1)].to(rows)

        return replace


def _silence(rows: Rows, episode: Tensor, step: Tensor) -> Rows:
    return torch.zeros_like(rows)


@dataclass(frozen=True)
class _Play:
    team: Team
    channel: Channel
    meaning: Measure
    episodes: int
    play: Play

    def listen(self) -> tuple[_Heard, Float[Tensor, " episode"] | None]:
        """The messages of the intact team's episodes, and what each episode's meant."""
        require_positive(episodes=self.episodes)
        if not isinstance(self.team, Team) or not isinstance(self.channel, Channel):
            raise TypeError("This takes a team and a teams.Channel, in that order.")
        site, meant = self.channel.site_in(self.team), torch.zeros(self.episodes).double()
        heard: list[list[Tensor]] = [[] for _ in range(self.episodes)]

        def note(tick: Tick) -> None:
            rows = site.select((tick.output.cache or {})[site.name]).cpu()
            for episode, row, label in zip(tick.episodes, rows, tick.labels, strict=True):
                heard[episode.index].append(row)
                if label and episode.step == 1:
                    meant[episode.index] = as_numbers([label])[0]

        with EnvPool(self.team, self.play.env, self.play.envs) as pool:
            labeller = None if self.meaning is None else measurer(pool.first, self.meaning)
            player = Player(self.team, pool, self.play.seed, self.play.act, [site.name], labeller)
            played = play_out(
                player, range(self.episodes), self.play.max_steps, self.play.progress, [note]
            )
        if meant.isnan().any():
            raise ValueError("meaning= must have a value at every episode's first step.")
        messages = pad_sequence([torch.stack(rows) for rows in heard], batch_first=True)
        return _Heard(messages, played.lengths), None if self.meaning is None else meant

    def with_replacements(
        self,
        arms: Mapping[str, Replacement],
        outcome: Measure,
        meant: Tensor | None,
        swapped_in: Tensor | None,
    ) -> MessageEffect:
        team, listener, count = self.team, self.channel.listener, self.episodes

        def overhear(rows: Rows, context: Context) -> Rows:
            played, step = context.episode.cpu(), context.step.cpu()
            for arm, replace in enumerate(arms.values(), start=1):
                own = played // count == arm
                rows[own] = replace(rows[own], played[own] % count, step[own])
            return rows

        divergence = Divergence.in_play(
            team[listener], self.play.env, self.play.seed, self.play.max_steps, None
        )

        def between(*outputs: Output) -> Tensor:
            return divergence(*(team.output_of(listener, output) for output in outputs))

        edited, cost = team.edited(self.channel.edit(team, overhear)), Cost(team, between)
        played = play_arms(
            edited, self.play, 1 + len(arms), count, measure=outcome, at="end", cost=cost
        )
        settings = played.settings | {
            "channel": str(self.channel),
            "edits": list(map(repr, team.edits)),
        }
        outcomes = None if outcome is None else played.measured
        return MessageEffect(
            ["intact", *arms],
            *(played.returns, played.cut, played.cost, outcomes, meant, swapped_in),
            settings=settings | {"kl": divergence.description},
        )
