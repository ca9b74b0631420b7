"""Credit from the environment: what the team loses when a teammate sits out one step."""

from collections.abc import Iterator
from typing import Any

import torch

from mechrl.core import tree
from mechrl.core.actions import Act
from mechrl.core.errors import NotApplicableError, require_positive
from mechrl.rollouts.branching import LocalPool, Saved
from mechrl.rollouts.environments import EnvSource, env_name
from mechrl.rollouts.play import progress_bar
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.totals import play_settings
from mechrl.teams.absence import StandIn, flags
from mechrl.teams.credit.benching import Benching
from mechrl.teams.credit.result import Credit, played_as
from mechrl.teams.team import Team, require_team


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
    envs: int | None = None,
    progress: bool = True,
) -> Credit:
    """What the team loses when one teammate sits out one recorded step (Mahjoub et al. 2023).

    The step is played again from a copy of the environment. With a `horizon` above 1 the whole team
    then plays on, with the same luck, and the rewards of that many steps count. One step misses
    whatever pays off later.

    `absent` and `noop` are as in `return_shares`. The team plays on by `act`: by default as it was
    recorded if that is "greedy" or "sample", and otherwise in its usual way.
    """
    require_positive(horizon=horizon, envs=envs)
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
        LocalPool(team, env, envs) as pool,
        progress_bar(len(rollout), "step", "Playing", progress) as bar,
    ):
        player = Benching(stand_in, pool, seed, act)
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


def _moments(player: Benching, rows: Rollout) -> Iterator[tuple[list[int], list[Saved]]]:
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
