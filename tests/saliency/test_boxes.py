"""Object boxes against the pixels that the agent is given."""

import gymnasium as gym
import pytest
import torch
from minigrid.wrappers import ImgObsWrapper
from torch import nn

import mechrl
from mechrl.core.errors import NotApplicableError
from mechrl.core.layout import box_masks
from mechrl.saliency.boxes import object_boxes, screen_to_picture
from tests.support import a3c, dueling_dqn


def test_pongs_boxes_hold_all_that_moves_in_the_stack_and_little_else():
    rollout = mechrl.record(mechrl.load("pong"), steps=300, sites=[], envs=1)[24:]
    boxes = object_boxes(rollout)
    masks = {name: box_masks(box, (84, 84))[:, 14:77] for name, box in boxes.items()}
    lit, inside = (rollout.obs[:, :, 14:77] > 100).any(1), torch.stack([*masks.values()]).any(0)
    assert (lit & inside).sum() / lit.sum() > 0.99
    assert inside.float().mean() < 0.05
    for name in ("ball", "player", "enemy"):
        seen = masks[name].any((1, 2))
        assert (lit & masks[name])[seen].any((1, 2)).float().mean() > 0.97


def test_breakouts_boxes_follow_another_crop(agents):
    rollout = mechrl.record(a3c.load_a3c(agents, "breakout"), steps=150, sites=[], envs=1)[1:]
    boxes = object_boxes(rollout)
    assert boxes["score"].isnan().all()
    inside = torch.stack([box_masks(box, (80, 80)) for box in boxes.values()]).any(0)
    lit = rollout.obs[:, 0, :, 5:75] > 0.3
    assert (lit & inside[..., 5:75])[:, 30:].sum() / lit[:, 30:].sum() > 0.97
    assert inside[:, 30:].float().mean() < 0.02


def test_the_crop_is_measured_and_a_scrambled_screen_is_refused():
    env = a3c.make_env("Pong-v4")
    env.reset(seed=0)
    scale, offset = screen_to_picture(env)
    assert [*scale, *offset] == pytest.approx([0.5, 0.5, -17.5, 0], abs=0.05)
    env = dueling_dqn.make_env("ALE/Pong-v5")  # It reshapes 80 by 64 pixels to 64 by 80.
    env.reset(seed=0)
    with pytest.raises(NotApplicableError, match="not a crop and resize"):
        screen_to_picture(env)


def test_grid_boxes_are_the_objects_own_tiles():
    rollout = mechrl.record(mechrl.load("maze"), steps=40, sites=[])[::3]
    boxes = object_boxes(rollout)
    for plane, name in enumerate(("mouse", "cheese", "gem", "trail"), 1):
        assert torch.equal(box_masks(boxes[name], (9, 9)), rollout.obs[:, plane].bool())
    with pytest.raises(NotApplicableError, match="does not repeat"):
        object_boxes(rollout, mechrl.zoo.maze.env(cheese=False))

    def make():
        game = ImgObsWrapper(mechrl.make_env("MiniGrid-DoorKey-5x5-v0"))
        return gym.wrappers.DtypeObservation(game, "float32")

    net = nn.Sequential(nn.Flatten(), nn.Linear(147, 7))
    agent = mechrl.wrap(net, torch.zeros(1, 7, 7, 3), env=make, act="sample")
    rollout = mechrl.record(agent, steps=40, max_steps=10, sites=[])
    doors = box_masks(object_boxes(rollout)["door"], (7, 7))
    assert doors.any()
    assert torch.equal(doors, rollout.obs[..., 0] == 4)


def test_a_vectors_entries_are_its_objects():
    agent = mechrl.wrap(nn.Linear(4, 2), torch.zeros(1, 4), env="CartPole-v1")
    boxes = object_boxes(mechrl.record(agent, steps=3, sites=[]))
    assert boxes["pole_angle"].tolist() == [[0, 2, 1, 3]] * 3
