"""Changing the bundled maze agent's goal, curing its shortcut, and rewriting single decisions.

Every edit is fitted, and every strength chosen, in the training mazes. Scores are from unseen ones.
"""

from pathlib import Path

import altair as alt
import pandas as pd
import torch
from scipy.stats import binomtest

import mechrl
from mechrl import steering
from mechrl.core.charts import CONTROL, SECOND, THIRD
from mechrl.zoo import maze

EPISODES, CONTROLS, SITE = 500, 5, "embed"
ENDINGS = {"cheese": 1.0, "gem": 0.5, "neither": 0.0}

agent = mechrl.load("maze")


def endings(player, episodes=EPISODES, **options):
    env = maze.env(**options)
    returns = mechrl.evaluate(player, env, episodes, seed=1, envs=250, progress=False).returns
    return {name: int((returns == reward).sum()) for name, reward in ENDINGS.items()}


def show(figure, title, arms):
    print(title)
    for arm, counts in arms.items():
        low, high = binomtest(counts["cheese"], EPISODES).proportion_ci()
        shares = ", ".join(f"{name} {count / EPISODES:.1%}" for name, count in counts.items())
        print(f"  {arm:<34}{shares} (cheese: {low:.1%} to {high:.1%})")
    table = (pd.DataFrame(arms).T / EPISODES).reset_index(names="arm").melt("arm", var_name="end")
    alt.Chart(table, title=title, width=380).mark_bar().encode(
        alt.X("value:Q", title=f"Share of {EPISODES} unseen mazes", axis={"format": "%"}),
        alt.Y("arm:N", title=None, sort=None),
        alt.Color("end:N", title="Ends at", scale={"range": [SECOND, THIRD, CONTROL]}),
        alt.Order("end:N"),
    ).save(Path(__file__).with_name(f"maze_goals_{figure}.png"), scale_factor=2)


def record(steps, seed=0, sites=(), **options):
    env = maze.env(**options)
    return mechrl.record(agent, env, steps=steps, sites=sites, seed=seed, progress=False)


def cheese_vector():
    obs = record(4000, unseen=False).obs
    best = {}
    for site in (SITE, *agent.sites.layers):
        direction = steering.paired(agent, site, obs, maze.without(obs, "cheese"))
        gems = {
            strength: endings(steered(direction, strength), 100, unseen=False)["gem"]
            for strength in (-0.5, -1, -2, -4, -8)
        }
        best[site] = direction, max(gems, key=gems.get)
        print(f"{site}: at best {max(gems.values())} of 100 reach the gem, at {best[site][1]}")
    direction, strength = best[SITE]
    arms = {"intact": endings(agent), "cheese vector": endings(steered(direction, strength))}
    for seed in range(CONTROLS):
        arms[f"random vector {seed}"] = endings(steered(direction.random(seed), strength))
    show("vector", f"One vector at {SITE}, strength {strength}", arms)


def steered(direction, strength):
    return agent.edited(mechrl.Steer(direction, strength=strength))


def shortcut():
    sites = [SITE, "rooms", "block2", "hidden"]
    rollout = record(8000, sites=sites, unseen=False, trail="sometimes")
    has_trail = rollout.concepts["has_trail"].bool()
    clean, cued = rollout[~has_trail], rollout[has_trail]
    trail = {site: mechrl.probes.cav(rollout, site, "has_trail") for site in sites}
    cured = {f"P-ClArC at {site}": steering.p_clarc(agent, trail[site], clean) for site in sites}
    cured["P-ClArC, folded"] = steering.fold(cured[f"P-ClArC at {SITE}"], rollout)
    cured["P-ClArC by spatial maximum"] = steering.p_clarc(agent, trail[SITE], clean, over="max")
    for name, direction in {"": trail[SITE], ", random": trail[SITE].random(0)}.items():
        cured[f"A-ClArC{name}"] = steering.a_clarc(agent, direction, clean, cued)
        cured[f"RR-ClArC{name}"] = steering.rr_clarc(agent, direction, clean)
    for seed in range(CONTROLS):
        cured[f"P-ClArC, random {seed}"] = steering.p_clarc(agent, trail[SITE].random(seed), clean)
    arms = {"intact, helpful trail": endings(agent, trail="helpful")}
    arms |= {name: endings(x, trail="misleading") for name, x in {"intact": agent, **cured}.items()}
    show("trail", "A misleading trail", arms)
    for name in (f"P-ClArC at {SITE}", "A-ClArC", "RR-ClArC"):
        print(f"  {name} with no trail: {endings(cured[name])}")


def single_decisions(trials=20):
    reference, held_out = record(8000, unseen=False), record(4000, seed=1)
    rows = torch.randperm(len(reference), generator=torch.Generator().manual_seed(0))
    for count, at_once in ((1, 1), (5, 5), (5, 1)):
        taken, kept = [], []
        for trial in range(trials):
            action, edited = trial % 4, agent
            opposed = rows[reference.actions[rows] == (action + 2) % 4]
            chosen = opposed[trial * count : (trial + 1) * count]
            for part in chosen.split(at_once):
                edited = steering.rank_one(edited, "actor", reference[part], action, reference)
            taken.append((edited(reference[chosen]).action == action).float().mean())
            kept.append(1 - steering.changes(agent, edited, held_out).share().mean)
        print(
            f"Reversing {count} unrelated state(s), {at_once} to a rank-one edit: "
            f"{sum(taken) / trials:.0%} reversed; others kept {sum(kept) / trials:.1%} on average, "
            f"{min(kept):.1%} at worst"
        )


cheese_vector()
shortcut()
single_decisions()
