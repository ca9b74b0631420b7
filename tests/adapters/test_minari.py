import json

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from torch import nn
from torch.testing import assert_close

import mechrl
from tests.support.lstm_cartpole import LstmActorCritic

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


@pytest.fixture
def played():
    """Three episodes in the dataset "cartpole-v0", and a plain log of their steps."""
    env, log, episodes = gym.make("CartPole-v1", max_episode_steps=15), [], []
    for episode in range(3):
        seen, rows, ended = [env.reset(seed=episode)[0]], [], False
        while not ended:
            action = len(rows) % 2 if episode else 1
            obs, reward, terminated, truncated, _ = env.step(action)
            log.append((episode, len(rows), seen[-1], action, terminated, truncated))
            rows.append((action, reward, terminated, truncated))
            seen.append(obs)
            ended = terminated or truncated
        names = ("actions", "rewards", "terminations", "truncations")
        columns = dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
        episodes.append(EpisodeBuffer(observations=seen, **columns))
    minari.create_dataset_from_buffers("cartpole-v0", episodes, env=env)
    names = ("episode", "step", "obs", "actions", "terminated", "truncated")
    return {
        n: torch.tensor(np.array(x)) for n, x in zip(names, zip(*log, strict=True), strict=True)
    }


def two_steps(observation_space, observations, action_space=None, infos=None, **options):
    endings = {"terminations": [False, True], "truncations": [False, False]}
    episode = EpisodeBuffer(
        observations=observations, actions=[1, 2], rewards=[0.5, 2.0], infos=infos, **endings
    )
    return minari.create_dataset_from_buffers(
        "steps-v0",
        [episode],
        observation_space=observation_space,
        action_space=action_space or spaces.Discrete(3),
        **options,
    )


@pytest.mark.parametrize("on_disk", [False, True])
def test_each_action_sits_beside_the_observation_it_answered(played, tmp_path, on_disk):
    rollout = mechrl.from_minari("cartpole-v0", path=tmp_path / "run" if on_disk else None)

    assert_close({name: getattr(rollout, name) for name in played}, played)
    assert (rollout.terminated.sum(), rollout.truncated.sum()) == (1, 2)
    assert_close(rollout.concepts["pole_angle"], played["obs"][:, 2])
    assert rollout.concepts["return_to_go"][-15] == 15
    if on_disk:
        assert_close(mechrl.open_rollout(tmp_path / "run").obs, played["obs"])


def test_replay_adds_activations_and_memory_to_a_filtered_dataset(played):
    rollout = mechrl.from_minari(
        minari.load_dataset("cartpole-v0").filter_episodes(lambda e: e.id > 0)
    )
    net, lstm, obs = nn.Sequential(nn.Linear(4, 8), nn.ReLU()), LstmActorCritic(), rollout.obs
    state = (torch.zeros(1, 64), torch.zeros(1, 64))
    recurrent = mechrl.wrap(lstm, obs, outputs=("logits", "value", "state"), state=state)

    assert rollout.episode.tolist() == [1] * 15 + [2] * 15
    assert_close(mechrl.replay(mechrl.wrap(net, obs), rollout)["1"], net(obs))
    memory = lstm.recurrent_layer(obs.view(2, 15, 4))[0].flatten(0, 1)
    assert_close(mechrl.replay(recurrent, rollout)["recurrent_layer"], memory)


def test_dict_observations_masks_and_offset_actions():
    space = spaces.Dict(place=spaces.Discrete(9), mission=spaces.Text(5))
    observations = {"place": [4, 5, 6], "mission": ["go"] * 3}
    infos = {"action_mask": np.int8([[1, 0], [0, 1], [1, 1]])}
    rollout = mechrl.from_minari(two_steps(space, observations, spaces.Discrete(2, start=1), infos))

    assert_close(rollout.obs, {"place": torch.tensor([4, 5])})
    assert rollout.actions.tolist() == [0, 1]
    assert rollout.mask.tolist() == [[True, False], [False, True]]
    assert rollout.rewards.tolist() == [0.5, 2.0]


def test_lossy_frames_bring_a_warning():
    space = spaces.Box(0, 255, (32, 32), np.uint8)
    dataset = two_steps(space, np.zeros((3, 32, 32), np.uint8))
    with pytest.warns(UserWarning, match="JPEG"):
        assert mechrl.from_minari(dataset).obs.shape == (2, 32, 32)


def test_an_episode_without_its_last_observation_is_refused():
    with pytest.raises(ValueError, match="one more observation"):
        mechrl.from_minari(two_steps(spaces.Discrete(9), [4, 5]))


def test_a_missing_dataset_is_not_downloaded(monkeypatch):
    monkeypatch.setattr(minari.storage.hosting, "download_dataset", pytest.fail)
    with pytest.raises(FileNotFoundError, match=r"minari\.download_dataset"):
        mechrl.from_minari("absent-v0")


@pytest.mark.usefixtures("played")
def test_a_dataset_that_would_have_its_environment_built_is_refused(datasets):
    path = datasets / "cartpole-v0" / "data" / "metadata.json"
    metadata = json.loads(path.read_text())
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match="run the code"):
        mechrl.from_minari("cartpole-v0")


@pytest.mark.usefixtures("played")
def test_a_dataset_too_large_for_memory_points_to_path(monkeypatch):
    monkeypatch.setattr("mechrl.core.errors.USABLE_MEMORY_SHARE", 0)
    with pytest.raises(MemoryError, match="path="):
        mechrl.from_minari("cartpole-v0")
