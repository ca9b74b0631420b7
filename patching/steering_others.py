"""Steering two agents that other people trained: a Pong paddle, and where a CartPole comes to rest.

Run `python -m patching.steering_others FOLDER`, where FOLDER holds a3c-pong and sb3-ppo-CartPole-v1.
"""

import sys
from pathlib import Path

import torch

import mechrl
from mechrl import steering
from tests.support.a3c import load_a3c

AGENTS, HERE = Path(sys.argv[1]), Path(__file__).parent


def study(name, agent, direction, strengths, **play):
    """Directions are found on seed 0, and tested here on seed 1."""
    curve = steering.sweep(agent, direction, None, strengths, seed=1, **play)
    curve.save(HERE / f"steering_{name}.png")
    print(f"{name}, {direction.site}\n{curve!r}\nSlope over control: {curve.slope_over_control()}")


cart = mechrl.load(AGENTS / "sb3-ppo-CartPole-v1" / "CartPole-v1.zip", env="CartPole-v1")
rollout = mechrl.record(cart, steps=5000, sites=[])
further_right = rollout.obs + torch.tensor([0.5, 0, 0, 0])
direction = steering.paired(
    cart, "mlp_extractor.policy_net.1", further_right, rollout, typical=rollout
)
study("cartpole", cart, direction, [-8, -4, -2, -1, 1, 2, 4, 8], measure="cart_position", at="end")

pong = load_a3c(AGENTS)
rollout = mechrl.record(pong, steps=3000, sites=["gru"], max_steps=300)
direction = steering.contrast(rollout, "gru", *steering.quartiles(rollout, "player_y"))
study("pong", pong, direction, [-1, -0.5, 0.5, 1], measure="player_y", episodes=8, max_steps=300)
steered = pong.edited(mechrl.Steer(direction))
steering.preview(pong, steered, seed=1).save(HERE / "steering_pong.gif")
