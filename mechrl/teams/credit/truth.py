"""Credit from the environment: what the team loses when teammates do not play."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechrl.core import tree
from mechrl.core.actions import Act, Generators
from mechrl.core.errors import NotApplicableError, require_positive
from mechrl.core.inputs import as_tensor
from mechrl.core.output import Output
from mechrl.engine import coalitions
from mechrl.rollouts.branching import Brancher, LocalPool, Saved
from mechrl.rollouts.environments import EnvPool, EnvSource, env_name
from mechrl.rollouts.play import Episode, Tick, chooser, progress_bar
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.totals import play_out, play_settings
from mechrl.teams.absence import StandIn, flags
from mechrl.teams.credit.result import Credit, InteractionMap, played_as
from mechrl.teams.team import Team, require_team

ENVS_AT_ONCE, ORDERS, MOST_EPISODES = 64, 4, 1_000_000


def return_shares(
    team: Team,
    env: EnvSource = None,
    episodes: int = 30,
    *,
    absent: str = "idle",
    noop: Any = None,
    method: coalitions.Method = "auto",
    samples: int = ORDERS,
    interactions: bool = False,
    seed: int = 0,
    max_steps: int | None = None,
    act: Act | None = None,
    progress: bool = True,
) -> Credit:
    """Shapley values of each episode's return (after Heuillet et al. 2022), with a row per episode.

    Each coalition plays the episodes that `record` and `evaluate` play with this `seed` and `act`.
    The others were never trained beside an absent teammate, so their confusion counts toward its
    share.

    An `absent` teammate is "idle" or acts at "random"; opponents always play. `noop` is the idle
    action, or a dict of them: by default action 0, or zeros. `method` is "exact", "sampled"
    (`samples` random orders for each episode, each with its reverse), or "auto" for whichever plays
    fewer episodes. `interactions` adds each pair's Shapley interaction index.
    """
    require_positive(episodes=episodes, max_steps=max_steps)
    stand_in, names = StandIn(require_team(team), absent, noop), team.scored
    is_sampled = coalitions.plan(len(names), method, samples)
    if not is_sampled and episodes * 2 ** len(names) > MOST_EPISODES:
        raise ValueError(
            f"Exact shares of {len(names)} teammates would play {episodes * 2 ** len(names):,} "
            f"episodes, and the limit is {MOST_EPISODES:,}. Use method='sampled'."
        )
    options: dict[str, Any] = {"method": method, "samples": samples, "seed": seed}
    with LocalPool(team, env, ENVS_AT_ONCE) as pool:
        game = _Returns(_Benching(stand_in, pool, seed, act), max_steps, progress)
        shares = coalitions.shapley(game, episodes, len(names), **options)
        solve = coalitions.interactions
        pairs = solve(game, episodes, len(names), **options).values if interactions else None
        settings = play_settings(team, pool, seed, act, max_steps)
    settings |= {"method": "sampled" if is_sampled else "exact", "of": "the return"}
    settings |= {"baseline": stand_in.name, "played": played_as(settings), "cut": game.cut}
    ids, named = torch.arange(episodes), settings | {"method": "Shapley interaction in the return"}
    by_pair = None
    if pairs is not None:
        by_pair = InteractionMap(list(names), pairs.float(), ids, settings=named)
    return Credit(
        list(names),
        *(x.float() for x in (shares.values, shares.full, shares.empty)),
        errors=shares.errors.float(),
        samples=shares.samples,
        episode=ids,
        lengths=torch.tensor([game.lengths[key] for key in range(episodes)]),
        interactions=by_pair,
        settings=settings,
    )


def importance(
    team: Team,
    rollout: Rollout,
    env: EnvSource = None,
    *,
    absent: str = "idle",
    noop: Any = None,
    horizon: int = 1,
    discount: float = 1.0,
    act: Act | None = None,
    progress: bool = True,
) -> Credit:
    """What the team loses when one teammate sits out one recorded step (Mahjoub et al. 2023).

    The step is played again from a copy of the environment. With a `horizon` above 1 the whole team
    then plays on, with the same luck, and the rewards of that many steps count. One step misses
    whatever pays off later.

    `absent` and `noop` are as in `return_shares`. The team plays on by `act`: by default as it was
    recorded if that is "greedy" or "sample", and otherwise in its usual way.
    """
    require_positive(horizon=horizon)
    if not 0 <= discount <= 1:
        raise ValueError(f"discount must be between 0 and 1, but got {discount}.")
    stand_in, names = StandIn(require_team(team), absent, noop), team.scored
    if not isinstance(rollout, Rollout) or "seed" not in rollout.settings or not len(rollout):
        raise NotApplicableError("Importance needs rows from mechrl.record, to play them again.")
    arms = torch.stack([flags(team, ()), *(flags(team, [name]) for name in names)])
    totals = torch.zeros(len(rollout), len(arms), dtype=torch.double)
    seed, recorded = rollout.settings["seed"], rollout.settings.get("act")
    act = act or (recorded if recorded in ("greedy", "sample") else None)
    with (
        LocalPool(team, env, ENVS_AT_ONCE) as pool,
        progress_bar(len(rollout), "step", "Playing", progress) as bar,
    ):
        player = _Benching(stand_in, pool, seed, act)
        for rows, saved in _moments(player, rollout):
            actions = rollout.actions[rows]
            totals[rows] = player.branch(saved, actions, arms, horizon, discount)
            bar.update(len(rows))
        settings = play_settings(team, pool, seed, act, None)
    rewards = "the step's reward" if horizon == 1 else f"the next {horizon} rewards"
    settings |= {"method": "importance", "of": rewards, "baseline": stand_in.name}
    settings |= {"played": played_as(rollout.settings), "horizon": horizon, "discount": discount}
    values, intact = (totals[:, :1] - totals[:, 1:]).float(), totals[:, 0].float()
    place: dict[str, Any] = {"episode": rollout.episode, "step": rollout.step}
    return Credit(list(names), values, intact, errors=values * 0, **place, settings=settings)


class _Benching(Brancher):
    """A player that overrules the teammates in `absent`, which goes by an episode's index."""

    def __init__(self, stand_in: StandIn, pool: EnvPool, seed: int, act: Act | None) -> None:
        super().__init__(stand_in.team, pool, seed, self._act)
        self.stand_in, self._usual = stand_in, chooser(stand_in.team, act or stand_in.team.act)
        self.absent: Bool[Tensor, "episode teammate"] | None = None
        self._recorded: Tensor | None = None
        self._luck: dict[int, np.random.Generator] = {}
        self._deciding: Sequence[Episode] = ()

    def start(self, index: int, key: int | None = None) -> Episode:
        episode = super().start(index, key)
        # Stand-ins have their own numbers, so that the intact team plays its usual episode.
        self._luck[episode.slot] = episode.generator.spawn(1)[0]
        return episode

    def _begin_step(
        self, episodes: Sequence[Episode], forced: Tensor | None = None
    ) -> Callable[[], Tick]:
        self._deciding = episodes
        return super()._begin_step(episodes, forced)

    def _act(self, output: Output, generators: Generators) -> Tensor:
        chosen = as_tensor(self._usual(output, generators)).cpu()
        if self.absent is None:
            return chosen
        indices = [episode.index for episode in self._deciding]
        chosen = chosen if self._recorded is None else self._recorded[indices]
        luck = [self._luck[episode.slot] for episode in self._deciding]
        return self.stand_in.overrule(chosen, output, self.absent[indices], luck)

    def branch(
        self, moments: Sequence[Saved], actions: Tensor, arms: Tensor, horizon: int, discount: float
    ) -> Float[Tensor, "moment arm"]:
        """The discounted rewards after each moment, with each arm's teammates absent for a step."""
        waiting = list(enumerate(saved for saved in moments for _ in arms))
        totals = np.zeros(len(waiting))
        absent, recorded = arms.repeat(len(moments), 1), actions.repeat_interleave(len(arms), 0)
        while waiting:
            while waiting and self.has_room:
                index, saved = waiting.pop()
                episode = self.resume(saved)
                episode.index = index
                self._luck[episode.slot] = np.random.default_rng(
                    [self.seed, saved.episode, saved.step]
                )
            self.absent, self._recorded = absent, recorded
            for ahead in range(horizon):
                if not self.running:
                    break
                tick = self.advance(list(self.running))
                self.absent = self._recorded = None
                totals[np.asarray(tick.inputs.episode)] += discount**ahead * tick.rewards
                for episode in tick.episodes:
                    if episode.ended or ahead == horizon - 1:
                        self.stop(episode)
        return torch.from_numpy(totals).view(len(moments), len(arms))


class _Returns:
    """The game whose worth is an episode's return. No coalition plays an episode twice."""

    def __init__(self, player: _Benching, max_steps: int | None, progress: bool) -> None:
        self.player, self.max_steps, self.progress, self.cut = player, max_steps, progress, False
        self._known: dict[tuple[int, ...], float] = {}
        self.lengths: dict[int, int] = {}

    def __call__(self, episodes: slice, present: coalitions.Present) -> coalitions.Worths:
        keys = range(episodes.start, episodes.stop)
        coalitions_of = zip(keys, present.expand(len(keys), -1, -1).tolist(), strict=True)
        wanted = [(key, *coalition) for key, each in coalitions_of for coalition in each]
        if new := [x for x in dict.fromkeys(wanted) if x not in self._known]:
            team = self.player.stand_in.team
            self.player.absent = torch.zeros(len(new), len(team.names), dtype=torch.bool)
            self.player.absent[:, flags(team, team.scored)] = ~torch.tensor([x[1:] for x in new])
            played = play_out(self.player, [x[0] for x in new], self.max_steps, self.progress)
            self._known |= zip(new, played.returns.tolist(), strict=True)
            lengths = zip(new, played.lengths.tolist(), strict=True)
            self.lengths |= {x[0]: length for x, length in lengths if all(x[1:])}
            self.cut |= bool(played.cut.any())
        return torch.tensor([self._known[x] for x in wanted], dtype=torch.double).view(
            len(keys), -1
        )


def _moments(player: _Benching, rows: Rollout) -> Iterator[tuple[list[int], list[Saved]]]:
    """Some of the rows at a time, each with its episode as it was just before that step."""
    whole, wanted = rows.whole, _rows_by_place(rows)
    recorded, last = _rows_by_place(whole), dict(sorted(wanted))
    for indices in rows.episode.unique().split(player.pool.size):
        playing = [player.start(index) for index in indices.tolist()]
        found: dict[int, Saved] = {}
        while playing:
            places = [(episode.index, episode.step) for episode in playing]
            for episode, place in zip(playing, places, strict=True):
                if place in wanted:
                    found |= dict.fromkeys(wanted[place], player.save(episode, verify=not found))
            then = whole[torch.tensor([recorded[place][0] for place in places])]
            seen = player.advance(playing, forced=then.actions).inputs.obs
            if not all(tree.leaves(tree.map_leaves(torch.equal, seen, then.obs))):
                raise NotApplicableError(
                    f"{env_name(player.pool.first)} does not repeat step {places[0][1]} of the "
                    "recorded episodes. Pass env=, the environment that they were recorded in."
                )
            for episode in playing:
                if episode.step > last[episode.index]:
                    player.stop(episode)
            playing = list(player.running)
        yield list(found), list(found.values())


def _rows_by_place(rollout: Rollout) -> dict[tuple[int, int], list[int]]:
    found: dict[tuple[int, int], list[int]] = {}
    for row, (episode, step) in enumerate(
        zip(rollout.episode.tolist(), rollout.step.tolist(), strict=True)
    ):
        found.setdefault((episode, step), []).append(row)
    return found
