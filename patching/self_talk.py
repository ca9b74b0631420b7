"""Five ways to train a message on the ducks task, and whether each agent obeys it.

python -m patching.self_talk FOLDER

FOLDER keeps the trained weights, so a run that is stopped goes on from there.
"""

import sys
from pathlib import Path

import altair as alt
import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file, save_file

from mechrl import selftalk
from mechrl.core.charts import CONTROL, FINDING
from mechrl.core.intervals import mean_estimate
from mechrl.selftalk.variants import VARIANTS
from mechrl.zoo import ducks
from mechrl.zoo.ducks.environment import HALL, NO_TAG, ROOMS, STEPS, Houses
from mechrl.zoo.ducks.network import ONE_HOT, SENTENCES, build
from mechrl.zoo.ducks.train import train

# The settings were tuned on seeds 100 to 107.
SEEDS, EPISODES = range(5), 200
AGENTS = {title: (name, ONE_HOT) for name, title in VARIANTS.items()}
AGENTS["CST-PD, sentences"] = ("pd", SENTENCES)
BASELINE, RELATIVE = VARIANTS["decoder"], "return / plain decoder's"


def trained(name, vocabulary, seed):
    path = Path(sys.argv[1]) / f"{name}-{'-'.join(vocabulary.slots)}-{seed}.safetensors"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(train(name, vocabulary, seed=seed).state_dict(), path)
    talk = build(vocabulary, hears=name != "decoder")
    talk.load_state_dict(load_file(path))
    return ducks.wrap(talk)


def measured(title, seed):
    result = selftalk.faithfulness(trained(*AGENTS[title], seed), episodes=EPISODES)
    frame = result.to_frame().set_index("measure")
    scores = frame["score"].to_dict() | frame["control"].add_prefix("control: ").to_dict()
    return {"agent": title, "seed": seed, "return": float(result.returns.mean()), **scores}


def scripted_return(remembers, episodes=4000):
    """A searcher that forgets between trials, or else only when a tag is not where it was."""
    rng = np.random.default_rng(0)
    houses, rows, total = Houses(episodes, rng), np.arange(episodes), 0.0
    known = np.full((episodes, len(ROOMS)), NO_TAG)
    for _ in range(STEPS):
        inside, room, seen = houses.place != HALL, houses.place % HALL, houses.in_sight
        was = known[rows, room]
        moved = inside & (was != seen) & ((was != NO_TAG) | (known == seen[:, None]).any(1))
        known[moved | (houses.shut & (not remembers))] = NO_TAG
        known[rows[inside], room[inside]] = seen[inside]
        best = (2 * (known == houses.wanted[:, None]) + (known == NO_TAG)).argmax(1)
        onward = np.where(seen == houses.wanted, room, (room + 2) % HALL)
        total += houses.step(np.where(inside, onward, best), rng).mean()
    return total


def chart(runs):
    measures = ["correctness", "correlational", "causal", "causal, memory kept", RELATIVE]
    long = runs.melt(["agent", "seed"], measures, "measure")
    controls = runs.assign(**{f"control: {RELATIVE}": None})
    long["control"] = controls.melt([], [f"control: {name}" for name in measures])["value"]
    base = alt.Chart(long).encode(alt.Y("agent:N", sort=list(AGENTS), title=None))
    share = alt.X("value:Q", title=None).axis(format="%", values=[0, 0.25, 0.5, 0.75, 1])
    layers = base.mark_tick(color=CONTROL, thickness=2).encode(x="mean(control):Q")
    layers += base.mark_point(color=FINDING).encode(share.scale(domain=[0, 1.1], nice=False))
    return layers.properties(width=150, height=alt.Step(26)).facet(
        column=alt.Column("measure:N", sort=measures, title="Each seed, and the control in grey")
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    runs = pd.DataFrame(measured(title, seed) for seed in SEEDS for title in AGENTS)
    baseline = runs[runs["agent"] == BASELINE].set_index("seed")["return"]
    runs[RELATIVE] = runs["return"] / runs["seed"].map(baseline)
    print(runs.to_string(index=False, float_format="{:.3f}".format))
    for title, group in runs.drop(columns="seed").groupby("agent", sort=False):
        print(title)
        for name, column in group.drop(columns="agent").items():
            estimate = mean_estimate(torch.tensor(column.to_numpy()))
            print(f"  {name}: {estimate}, from {column.min():.3f} to {column.max():.3f}")
    print(
        f"Scripted: {scripted_return(True):.2f} with memory, {scripted_return(False):.2f} without"
    )
    chart(runs).save(Path(__file__).with_suffix(".png"), scale_factor=1.5)
