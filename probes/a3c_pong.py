"""What training gave `a3c-pong`: the ball's position and velocity, and what erasing each one costs.

Run it from the repository's root: python -m probes.a3c_pong AGENTS_FOLDER
"""

import sys
from pathlib import Path

import mechrl
from tests.support.a3c import load_a3c

BALL, SITES = ["ball_x", "ball_y", "ball_vx", "ball_vy"], ["elu@3", "gru"]
COLUMNS = [
    "concept",
    "site",
    "score",
    "untrained",
    "observation",
    "gain_low",
    "gain_high",
    "learned",
]

early, late = (load_a3c(Path(sys.argv[1]), "pong", checkpoint) for checkpoint in ("40M", "80M"))
rollout = mechrl.record(late, steps=16_000, max_steps=1000, sites=SITES)

# The ball's labels are missing while it is out of play, so only in-play frames are probed.
for name, activations in {
    "80M": rollout,
    "40M": mechrl.replay(early, rollout, sites=SITES),
}.items():
    scores = mechrl.probes.fit(activations, BALL, max_features=1024)
    scores.save(Path(__file__).with_name(f"a3c_pong_{name}.png"))
    print(name, scores.to_frame()[COLUMNS].round(2).to_string(index=False), sep="\n")

for concept in BALL:
    trial = mechrl.probes.amnesic(
        late, rollout, "gru", concept, episodes=12, max_steps=1000, seed=1
    )
    print(f"{concept} erased from gru; used: {trial.matters}", trial, sep="\n")
