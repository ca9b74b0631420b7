"""What the bundled Pong agent knows: each RAM concept at each layer, beside the controls."""

from pathlib import Path

import mechrl

agent = mechrl.load("pong")
rollout = mechrl.record(agent, steps=20_000, max_steps=1250)
concepts = ["ball_x", "ball_y", "ball_vx", "ball_vy", "player_y", "enemy_y", "player_score"]
scores = mechrl.probes.fit(rollout, concepts, max_features=1024)

scores.save(Path(__file__).with_suffix(".png"))
columns = [
    "concept",
    "site",
    "score",
    "low",
    "high",
    "untrained",
    "observation",
    "shuffled",
    "learned",
]
print(scores.to_frame()[columns].round(2).to_string(index=False))
