"""How few of a Pong agent's channels can play the game on their own.

python -m patching.pong_circuit            the bundled agent
python -m patching.pong_circuit AGENTS     a3c-pong, from the folder of trained agents
"""

import sys
from dataclasses import replace
from pathlib import Path

import altair as alt
import pandas as pd
import torch

import mechrl
from mechrl import patching
from mechrl.core.charts import CONTROL, FINDING
from tests.support.a3c import load_a3c

if len(sys.argv) > 1:
    agent, games, searches = load_a3c(Path(sys.argv[1])), 6, 1
    shown = slice(2, -1)  # A quarter of the channels, and more.
else:
    agent, games, searches = mechrl.load("pong"), 20, 3
    shown = slice(1, -2)
stem = Path(__file__).with_name(f"pong_circuit_{agent.name.replace('-', '_')}")

rollout = mechrl.record(agent, steps=12_000, max_steps=750, sites=[])
trials = []
for seed in reversed(range(searches)):  # The figures show seed 0.
    circuit = patching.learn_circuit(agent, rollout, size=0.25, seed=seed)
    trial = patching.play_circuit(agent, circuit, episodes=games, seed=seed + 1)
    counts = {site: len(nodes) for site, nodes in circuit.nodes.items()}
    print(circuit.summary(), counts, trial, sep="\n", flush=True)
    trials.append(trial)
circuit.save(f"{stem}.png")
together = {name: torch.cat([getattr(x, name) for x in trials], 1) for name in ("returns", "cut")}
print("All searches:", replace(trial, **together), sep="\n", flush=True)


def returns(size):
    """The circuit's games and the random circuits'. Away from the chosen size, six of each."""
    if size == circuit.size:
        return trial.returns[1:3]
    arms = torch.tensor([[0] * 6, [1, 2, 3] * 2])
    played = (agent.edited(*circuit.at(size).edits_for(agent, each)) for each in arms)
    return [mechrl.evaluate(each, episodes=6, seed=1).returns for each in played]


frame = pd.DataFrame(
    {"channels": size, "arm": arm, "return": float(game)}
    for size in circuit.sizes[shown]
    for arm, scores in zip(trial.arms[1:3], returns(size), strict=True)
    for game in scores
)
print(frame.pivot_table("return", "channels", "arm"))

colour = alt.Color("arm:N", title=None, scale=alt.Scale(range=[FINDING, CONTROL]))
base = alt.Chart(frame).encode(
    alt.X("channels:Q", title=f"Channels kept, of {circuit.sizes[-1]}"), color=colour
)
levels = alt.Chart(trial.to_frame().iloc[[0, 3]][["arm", "return"]]).encode(y="return:Q")
chart = (
    base.mark_line().encode(alt.Y("mean(return):Q", title="Return in a whole game"))
    + base.mark_point(opacity=0.5).encode(y="return:Q")
    + levels.mark_rule(strokeDash=[4, 4])
    + levels.mark_text(align="left", dy=-7).encode(x=alt.value(4), text="arm:N")
)
chart.properties(width=420, title=agent.name).save(f"{stem}_play.png", scale_factor=2)
