"""Credit from the environment: Shapley values of the return, from play with teammates absent."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch

from mechrl.core.actions import Act
from mechrl.core.errors import require_positive
from mechrl.engine import coalitions
from mechrl.rollouts.branching import LocalPool
from mechrl.rollouts.elsewhere import portable
from mechrl.rollouts.environments import EnvPool, EnvSource
from mechrl.rollouts.play import Play, counted
from mechrl.rollouts.totals import play_out, play_settings
from mechrl.rollouts.workers import Workers
from mechrl.teams.absence import StandIn, flags
from mechrl.teams.credit.benching import Benching
from mechrl.teams.credit.result import Credit, InteractionMap, played_as
from mechrl.teams.team import Team, require_team

ORDERS, MOST_EPISODES, BATCHES_IN_A_PART = 4, 1_000_000, 4

# An episode's number, and then whether each teammate plays.
Trial: TypeAlias = tuple[int, ...]


class _Ending(NamedTuple):
    total: float
    length: int
    is_cut: bool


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
    envs: int | None = None,
    n_jobs: int = 1,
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
    require_positive(episodes=episodes)
    stand_in, names = StandIn(require_team(team), absent, noop), team.scored
    is_sampled = coalitions.plan(len(names), method, samples)
    if not is_sampled and episodes * 2 ** len(names) > MOST_EPISODES:
        raise ValueError(
            f"Exact shares of {len(names)} teammates would play {episodes * 2 ** len(names):,} "
            f"episodes, and the limit is {MOST_EPISODES:,}. Use method='sampled'."
        )
    options: dict[str, Any] = {"method": method, "samples": samples, "seed": seed}
    play = Play(env, seed, max_steps, act, envs, n_jobs, progress)
    with LocalPool(team, env, envs) as pool, Workers(n_jobs) as workers:
        game = _Returns(stand_in, play, pool, workers)
        shares = coalitions.shapley(game, episodes, len(names), **options)
        solve = coalitions.interactions
        pairs = solve(game, episodes, len(names), **options).values if interactions else None
        settings = play_settings(team, pool, seed, act, max_steps)
    settings |= {"method": "sampled" if is_sampled else "exact", "of": "the return"}
    settings |= {"baseline": stand_in.name, "played": played_as(settings)}
    settings["cut"] = any(ending.is_cut for ending in game.known.values())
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
        lengths=torch.tensor(
            [game.known[key, *[True] * len(names)].length for key in range(episodes)]
        ),
        interactions=by_pair,
        settings=settings,
    )


class _Returns:
    """The game whose worth is an episode's return. No coalition plays an episode twice."""

    def __init__(self, stand_in: StandIn, play: Play, pool: EnvPool, workers: Workers) -> None:
        self.stand_in, self.play, self.pool, self.workers = stand_in, play, pool, workers
        self.known: dict[Trial, _Ending] = {}

    def __call__(self, episodes: slice, present: coalitions.Present) -> coalitions.Worths:
        keys = range(episodes.start, episodes.stop)
        coalitions_of = zip(keys, present.expand(len(keys), -1, -1).tolist(), strict=True)
        wanted = [(key, *coalition) for key, each in coalitions_of for coalition in each]
        new = [trial for trial in dict.fromkeys(wanted) if trial not in self.known]
        self.known |= zip(new, self._endings(new), strict=True)
        returns = torch.tensor([self.known[trial].total for trial in wanted], dtype=torch.double)
        return returns.view(len(keys), -1)

    def _endings(self, trials: list[Trial]) -> Iterator[_Ending]:
        play, pool = self.play, self.pool
        parts = [trials[x] for x in coalitions.blocks(len(trials), BATCHES_IN_A_PART * pool.size)]
        work: Callable[..., Iterator[list[_Ending]]] = partial(
            _play, self.stand_in, replace(play, progress=play.progress and len(parts) < 2)
        )
        played: Iterator[list[_Ending]]
        if self.workers.take(parts):
            played = self.workers.map(portable(work, self.stand_in.team, play, pool), parts)
        else:
            played = work(pool, parts)
        for part in counted(
            played, len(parts), "batch", "Batches", play.progress and len(parts) > 1
        ):
            yield from part


def _play(
    stand_in: StandIn, play: Play, pool: EnvPool, parts: Sequence[list[Trial]]
) -> Iterator[list[_Ending]]:
    team, player = stand_in.team, Benching(stand_in, pool, play.seed, play.act)
    for trials in parts:
        player.absent = torch.zeros(len(trials), len(team.names), dtype=torch.bool)
        player.absent[:, flags(team, team.scored)] = ~torch.tensor([x[1:] for x in trials])
        played = play_out(player, [x[0] for x in trials], play.max_steps, play.progress)
        yield list(
            map(_Ending, *(x.tolist() for x in (played.returns, played.lengths, played.cut)))
        )
