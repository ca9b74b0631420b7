"""An LSTM that sees no velocities works them out: `lstm-cartpole-masked`.

Run it from the repository's root: python -m probes.lstm_cartpole AGENTS_FOLDER
"""

import sys
from pathlib import Path

import mechrl
from tests.support.lstm_cartpole import load_lstm_cartpole

agent = load_lstm_cartpole(Path(sys.argv[1]))
hidden = {
    "cart_velocity": lambda env: env.unwrapped.state[1],
    "pole_angular_velocity": lambda env: env.unwrapped.state[3],
}
rollout = mechrl.record(agent, steps=20_000, sites="recurrent_layer", concepts=hidden, act="sample")
scores = mechrl.probes.fit(rollout, list(hidden))

scores.save(Path(__file__).with_suffix(".png"))
print(scores.to_frame()[["concept", "score", "low", "high", "untrained", "observation", "learned"]])
for concept in hidden:
    trial = mechrl.probes.amnesic(agent, rollout, "recurrent_layer", concept, episodes=50, seed=1)
    print(f"{concept} erased; used: {trial.matters}", trial, sep="\n")
