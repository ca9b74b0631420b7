import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from torch import nn

import mechrl
from mechrl import steering
from tests.support.environments import Countdown


class Walk(gym.Env):
    """A dot that starts at a random place and walks right, by 1 or by 2, to the end of a line."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = int(self.np_random.integers(100))
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.x += 1 + action
        return np.ones(1, np.float32), 1.0, self.x >= 148, False, {}

    def render(self):
        picture = np.zeros((10, 150, 3), np.uint8)
        picture[:, self.x, 0] = 255
        return picture


@pytest.fixture
def pair():
    net = nn.Sequential(nn.Linear(1, 2, bias=False))
    net[0].weight.data = torch.tensor([[1.0], [0.0]])
    agent = mechrl.wrap(net, torch.zeros(1, 1), env=Walk)
    return agent, agent.edited(mechrl.Steer("0", torch.tensor([0.0, 2.0])))


def dots(video):
    frames = ImageSequence.Iterator(Image.open(io.BytesIO(video.gif)))
    rows = np.array([np.asarray(frame.convert("RGB"))[-1] for frame in frames])
    is_dot = (rows[..., 0] > 200) & (rows[..., 1] < 50)
    return is_dot[:, :150].argmax(1), is_dot[:, -150:].argmax(1)


@pytest.mark.parametrize("max_frames", [200, 10, 2])
def test_both_sides_show_the_same_steps_of_the_episode_that_compare_plays(pair, max_frames):
    video = steering.side_by_side(*pair, seed=2, episode=1, max_frames=max_frames)
    both = mechrl.compare(*pair, episodes=2, seed=2)
    slow, quick = video.steps
    assert video.returns == [both.first.returns[1], both.second.returns[1]] == [slow, quick]
    steps, (left, right) = np.array([*range(0, slow, video.stride), slow]), dots(video)
    assert max_frames >= len(steps) > min(max_frames / 2, slow)
    assert left.tolist() == (148 - slow + steps).tolist()
    assert right.tolist() == (148 - slow + 2 * steps.clip(max=quick)).tolist()


def test_a_video_keeps_to_its_size_and_says_how_each_side_ended(pair, tmp_path):
    broken = pair[0].edited(mechrl.Ablate("0", torch.nan, when=range(7, 9)))
    video = steering.preview(pair[0], broken, max_steps=40, max_bytes=6000)
    assert (video.endings, video.steps) == (["cut", "diverged"], [40, 7])
    video.save(tmp_path / "pair.gif")
    assert (tmp_path / "pair.gif").stat().st_size <= 6000
    assert video.stride > 1
    assert video.data_uri.startswith("data:image/gif;base64,R0lG")
    with pytest.raises(ValueError, match="Two frames take over max_bytes=10"):
        steering.side_by_side(*pair, max_bytes=10)
    with pytest.raises(ValueError, match=r"saved as a \.gif"):
        video.save(tmp_path / "pair.mp4")
    with pytest.raises(ValueError, match="Countdown does not render"):
        steering.side_by_side(*pair, Countdown)
