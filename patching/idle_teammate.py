"""How often each method and baseline ranks an idle teammate last, in maddpg-simple-spread.

The team's folder is MECHRL_TEST_AGENTS.
"""

from pathlib import Path

import altair as alt
import pandas as pd
import torch

import mechrl
from mechrl import teams
from mechrl.core.charts import CONTROL, FINDING, SECOND
from tests.support.teams import maddpg_spread

EPISODES_EACH, LENGTH, DRAWS = 100, 25, 32
METHODS = {
    "Shapley": "shapley",
    "Leave one out": "leave_one_out",
    "Integrated gradients": "integrated_gradients",
}

team = maddpg_spread()
intact = mechrl.record(team, steps=100 * LENGTH, sites=[], seed=9)
from_intact = {"background": intact, "draws": DRAWS}
BASELINES = {
    "the idle team's own rollout": {"draws": DRAWS},
    "the intact team's rollout": from_intact,
    "the intact team's rollout, by entity": from_intact | {"mask": "entity"},
    "the intact team's actions": from_intact | {"parts": "actions"},
    "the mean": {"baseline": "mean"},
    "zeros": {"baseline": "zeros"},
    "no-op actions": {"baseline": "noop"},
    "the own policy": {"baseline": "policy"},
}
TRIALS = {
    (name, baseline): {"method": method, "steps": 8, **options}
    for name, method in METHODS.items()
    for baseline, options in BASELINES.items()
} | {("Gradient", "none"): {"method": "gradient"}, ("LRP", "none"): {"method": "lrp"}}


def ranked_last(scores, idle):
    """A tie for last place counts in part."""
    last = scores == scores.amin(1, keepdim=True)
    return last[:, idle] / last.sum(1)


rows = []
for idle, name in enumerate(team.names):
    act = teams.without(team, name)
    rollout = mechrl.record(team, steps=EPISODES_EACH * LENGTH, sites=[], act=act, seed=idle)
    for (method, baseline), options in TRIALS.items():
        credit = teams.attribute(team, rollout, **options)
        sizes = torch.stack(
            [credit.values[rollout.episode == e].abs().mean(0) for e in rollout.episode.unique()]
        )
        for by, scores in (("credit", credit.per_episode), ("size", sizes)):
            hits = ranked_last(scores, idle).tolist()
            rows += [{"method": method, "baseline": baseline, "by": by, "last": x} for x in hits]

table = pd.DataFrame(rows).groupby(["baseline", "method", "by"], sort=False)["last"].mean()
print(f"{len(rows) // len(table)} episodes")
print(
    table.unstack(["by", "method"], sort=False).to_string(float_format="{:.0%}".format, na_rep="")
)

points = alt.Chart(table.reset_index()).encode(
    alt.X("last:Q", title="Ranked last", axis=alt.Axis(format="%"), scale=alt.Scale(domain=[0, 1])),
    alt.Y("baseline:N", sort=None, title="Against", axis=alt.Axis(labelLimit=240)),
    alt.Shape("method:N", title=None, sort=None),
    alt.Color("by:N", title="Ranked by mean", scale=alt.Scale(range=[FINDING, SECOND])),
)
chance = alt.Chart(pd.DataFrame({"last": [1 / 3]})).mark_rule(color=CONTROL, strokeDash=[4, 4])
chart = chance.encode(x="last:Q") + points.mark_point(size=70)
chart.properties(width=380, height=alt.Step(28)).save(
    Path(__file__).with_suffix(".png"), scale_factor=1.5
)

# What idling costs, and whether the critic's credit is the environment's.
rollout = intact[intact.episode < 60]
shares = teams.return_shares(team, episodes=60, seed=9)
print(shares)
steps = teams.importance(team, rollout[::3], horizon=10, discount=0.95)
for baseline, options in (("noop", {"baseline": "noop"}), ("background", {})):
    credit = teams.attribute(team, rollout, **options)
    for truth in (steps, shares):
        print(baseline, truth.describe(), teams.agreement(credit, truth), sep="\n")
