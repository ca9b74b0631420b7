"""What the training studies share: every arm on the same seeds, with intervals over seeds.

The measure is the mean of the evaluations along a run, which is the area under its learning curve.
"""

from pathlib import Path

import altair as alt
import pandas as pd
import torch

from mechrl.core.charts import CONTROL, FINDING, SECOND, THIRD
from mechrl.core.intervals import mean_estimate


def run_arms(train, arms, seeds, **options):
    """`train(arm, seed)` gives its evaluations by environment step. The tested arm comes first."""
    rows = []
    for seed in seeds:
        for arm in arms:
            curve = train(arm, seed, **options)
            rows += [{"arm": arm, "seed": seed, "step": s, "score": x} for s, x in curve.items()]
            print(f"seed {seed}, {arm}:", *(f"{x:.2f}" for x in curve.values()), flush=True)
    return pd.DataFrame(rows)


def summary(curves):
    """Each arm's start, end and area, and the tested arm's lead over it, paired by seed."""
    arms = {
        arm: torch.tensor(rows.pivot(index="seed", columns="step", values="score").to_numpy())
        for arm, rows in curves.groupby("arm", sort=False)
    }
    tested = next(iter(arms.values()))
    return pd.DataFrame(
        {
            "arm": arm,
            "start": mean_estimate(scores[:, 0]),
            "end": mean_estimate(scores[:, -1]),
            "area": mean_estimate(scores[:, 1:].mean(1)),
            "lead": mean_estimate((tested - scores)[:, 1:].mean(1)),
        }
        for arm, scores in arms.items()
    )


def publish(curves, script, measure, steps="Environment steps"):
    """Print the summary, and draw the curves beside the script."""
    for row in summary(curves).to_dict("records"):
        print(row.pop("arm"), *(f"\n  {name}: {value:.3f}" for name, value in row.items()))
    bands = pd.DataFrame(
        {
            "arm": arm,
            "step": step,
            **mean_estimate(torch.tensor(rows["score"].to_numpy()))._asdict(),
        }
        for (arm, step), rows in curves.groupby(["arm", "step"], sort=False)
    )
    arms = list(curves["arm"].unique())
    colours = alt.Scale(domain=arms, range=[FINDING, CONTROL, SECOND, THIRD][: len(arms)])
    base = alt.Chart(bands).encode(alt.X("step:Q", title=steps))
    colour = alt.Color("arm:N", title=None, scale=colours, legend=alt.Legend(symbolOpacity=1))
    lines = base.mark_line().encode(alt.Y("mean:Q", title=measure), colour)
    areas = base.mark_area(opacity=0.15).encode(colour, y="low:Q", y2="high:Q")
    chart = (areas + lines).properties(width=420, height=220)
    chart.save(Path(script).with_suffix(".png"), scale_factor=2)
