"""Features of the bundled Pong agent that follow its RAM, and one that moves its paddle.

python -m sae.pong_features
"""

from pathlib import Path

import mechrl
from sae.common import dictionary, recording

HERE = Path(__file__).parent
ACTIONS = ["NOOP", "FIRE", "UP", "DOWN", "UP+FIRE", "DOWN+FIRE"]
RAM = [
    "ball_x",
    "ball_y",
    "ball_vx",
    "ball_vy",
    "player_y",
    "enemy_y",
    "player_score",
    "enemy_score",
]

rollout = recording("pong")
sae = dictionary(rollout, "hidden")
matches = mechrl.sae.match(sae, rollout, RAM)
matches.save(HERE / "pong_features_concepts.png")
print(matches)

# The feature is picked from its card alone, and then tested on new episodes.
tracker = int(matches.to_frame().nlargest(1, "lead")["feature"].iloc[0])
mechrl.sae.cards(sae, rollout, [tracker], concepts=RAM, actions=ACTIONS)[tracker].save(
    HERE / "pong_features_tracker.png"
)
cards = mechrl.sae.cards(sae, rollout, 48, concepts=RAM, actions=ACTIONS)
upward = cards.values[:, [2, 4]].sum(1) - cards.values[:, [3, 5]].sum(1)
card = cards.cards[upward.argmax()]
card.save(HERE / "pong_features_mover.png")
print(f"Feature {card.feature} adds {upward.max():.2f} to P(up) - P(down).", card, sep="\n")

curve = mechrl.steering.sweep(
    rollout.agent,
    sae.direction(card.feature),
    strengths=[-0.5, -0.25, 0.25, 0.5],
    measure="player_y",
    episodes=10,
    max_steps=300,
    seed=1,
)
curve.save(HERE / "pong_features_steering.png")
print(curve, f"Slope over that of random directions: {curve.slope_over_control()}", sep="\n")
