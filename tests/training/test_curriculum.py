"""The curriculum on planted concepts, and the environment that applies it."""

from collections import Counter
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import probes, training

HOSTILE = "=1+1</script><b>"
TASKS = {"seen": {"entry": 0}, "unseen": {"entry": 1}}


class Signs(gym.Env):
    """Shows three random numbers at each step. The concept is the one that the task names."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (3,)), gym.spaces.Discrete(2)

    def __init__(self, entry=0, name="number"):
        self.entry, self.name = entry, name

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.entry, self.clock = (options or {}).get("entry", self.entry), 0
        return self.step(0)[0], {}

    def step(self, action):
        self.obs, self.clock = self.np_random.normal(size=3).astype(np.float32), self.clock + 1
        return self.obs, float(action), self.clock > 5, False, {}

    def concept_labels(self):
        return {self.name: self.obs[self.entry]}


def half_blind(device="cpu"):
    """Its site "0" holds the first entry and nothing else."""
    net = nn.Sequential(nn.Linear(3, 1), nn.Linear(1, 2))
    net[0].weight.data = torch.tensor([[1.0, 0, 0]])
    return mechrl.wrap(net.to(device), torch.zeros(1, 3))


def by_task(**options):
    concepts = {
        name: lambda env, n=n: env.unwrapped.obs[n] if env.unwrapped.entry == n else None
        for n, name in enumerate(["first", "second"])
    }
    return training.Curriculum(TASKS, "0", concepts, Signs, **{"steps": 200} | options)


def noisy(*noises, episodes=60):
    """A site that holds a number exactly, and labels with each task's own noise on top."""
    task = torch.arange(len(noises)).repeat_interleave(20 * episodes)
    x = torch.randn(len(task), 1)
    rollout = mechrl.Rollout.from_tensors({"x": x}, torch.arange(len(task)) // 20)
    return rollout, x[:, 0] + torch.tensor(noises)[task] * torch.randn(len(task)), task


def test_scores_and_weights_follow_their_closed_form():
    rollout, labels, task = noisy(0.0, 0.5, 1.0)
    found = training.concept_gaps(rollout, "x", {"y": labels}, task)

    gaps = torch.tensor([0, 0.25, 1]).double() / (1 + 1.25 / 3)
    assert_close(found.values[:, 0], 1 - gaps, atol=0.06, rtol=0)
    assert_close(found.weights, (0.1 + gaps) / (0.1 + gaps).sum(), atol=0.03, rtol=0)
    frame = found.to_frame()
    assert (frame["shuffled"].abs() < 0.35).all()
    # The mean of 1,200 squared normal errors has a relative standard error of sqrt(2 / 1200).
    margin = 1.96 * (2 / 1200) ** 0.5 * float(gaps[2])
    assert frame["score"][2] - frame["low"][2] == pytest.approx(margin, rel=0.3)


@pytest.mark.parametrize("classes", [False, True])
def test_one_task_has_the_score_of_an_ordinary_probe(classes):
    rollout, labels, task = noisy(0.7, episodes=20)
    concepts = {"y": torch.bucketize(labels, torch.tensor([0.0, 1.5])) if classes else labels}
    ours = training.concept_gaps(rollout, "x", concepts, task).to_frame().iloc[0]
    theirs = probes.fit(rollout, concepts).to_frame().iloc[0]
    assert (ours["score"], ours["shuffled"]) == pytest.approx((theirs["score"], theirs["shuffled"]))


@pytest.mark.parametrize("noise", [0.0, 100.0], ids=["all held", "none held"])
def test_tasks_that_are_held_alike_get_equal_weights(noise):
    rollout, labels, task = noisy(noise, noise, noise)
    weights = training.concept_gaps(rollout, "x", {"y": labels}, task).weights
    assert_close(weights, torch.full_like(weights, 1 / 3), atol=0.02, rtol=0)


def test_missing_labels_leave_a_concept_or_a_task_out():
    rollout, labels, task = noisy(0.0, 0.0, 1.0)
    concepts = {"y": labels.where(task > 0, torch.nan), "never": labels * torch.nan}
    found = training.concept_gaps(rollout, "x", concepts, task)
    assert list(found.skipped) == ["never"]
    assert list(found.to_frame()["task"]) == ["1", "2"]
    assert found.gaps[1] < 0.02 < 0.5 < found.gaps[2]
    assert found.gaps[0] == found.gaps[1:].mean()


def test_the_task_whose_concept_is_not_held_is_played_most():
    curriculum = by_task()
    env = curriculum.make_env()
    env.reset(seed=0)
    assert curriculum.weights == {"seen": 0.5, "unseen": 0.5}

    curriculum.update(half_blind())

    assert curriculum.weights["unseen"] == pytest.approx(1.1 / 1.2, abs=0.01)
    played = Counter((env.reset()[1]["task"], env.unwrapped.entry) for _ in range(2000))
    assert played.keys() == {("seen", 0), ("unseen", 1)}
    assert played["unseen", 1] / 2000 == pytest.approx(1.1 / 1.2, abs=0.03)


def test_tasks_may_be_environments_with_concepts_of_their_own(tmp_path, monkeypatch):
    # Imported here, since that builds a result of every other kind.
    from tests import test_results as contract

    tasks = {HOSTILE: partial(Signs, 0, HOSTILE), "other": partial(Signs, 1, "second")}
    curriculum = training.Curriculum(tasks, "0", [HOSTILE, "second"], steps=200)
    found = curriculum.update(half_blind())
    held = torch.tensor([[1, torch.nan], [torch.nan, 0]]).double()
    assert_close(found.values, held, atol=0.1, rtol=0, equal_nan=True)
    assert found.to_frame()["untrained"][0] < 0.95
    monkeypatch.setitem(contract.RESULTS, "found", found)
    contract.test_a_result_comes_back_whole_from_its_file("found", tmp_path)
    contract.test_a_users_names_stay_text_in_pages_and_spreadsheets("found", tmp_path)


def test_the_control_deals_the_same_weights_to_either_task():
    curriculum, agent, favourites = by_task(steps=50, shuffled=True), half_blind(), set()
    for _ in range(8):
        found = curriculum.update(agent)
        assert sorted(curriculum.weights.values()) == sorted(found.weights.tolist())
        favourites.add(max(curriculum.weights, key=curriculum.weights.get))
    assert favourites == set(TASKS)


def test_a_seed_fixes_its_level_and_not_the_tasks_that_follow():
    curriculum = training.Curriculum({"level": 7, "free": {}}, "0", "number", Signs)

    def starts(seed):
        env = curriculum.make_env()
        resets = [env.reset(seed=seed), *(env.reset() for _ in range(60))]
        return [(info["task"], float(obs[0])) for obs, info in resets]

    found = starts(0)
    assert found == starts(0) != starts(1)
    assert {x for task, x in found if task == "level"} == {float(Signs().reset(seed=7)[0][0])}
    free = [x for task, x in found if task == "free"]
    assert len(set(free)) == len(free) > 15


def test_fixed_levels_are_not_scored_on_copies_of_the_fitted_steps():
    """A wide site can memorise any label of 18 states."""
    net = nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 2))
    concepts = {"hash": lambda env: np.sin(1e4 * env.unwrapped.obs[0])}
    curriculum = training.Curriculum([1, 2, 3], "1", concepts, Signs, steps=100)
    frame = curriculum.update(mechrl.wrap(net, torch.zeros(1, 3))).to_frame()
    assert frame["score"].mean() < 0.4
    assert list(frame["episodes"]) == [1, 1, 1]
    assert frame["low"].isna().all()


def test_episodes_that_differ_only_in_a_hidden_label_are_all_kept():
    coins = np.random.default_rng(0)
    hidden = training.Curriculum([1, 2], "0", {"coin": lambda _: coins.random()}, Signs, steps=60)
    assert hidden.update(half_blind()).to_frame()["episodes"].min() >= 12


def test_weights_reach_environments_in_other_processes():
    curriculum = by_task()
    envs = gym.vector.AsyncVectorEnv([curriculum.make_env] * 2, context="fork")
    curriculum.update(half_blind(), vector_env=envs)
    found = envs.get_attr("task_weights")
    envs.close()
    assert [x.tolist() for x in found] == [list(curriculum.weights.values())] * 2


def test_the_callback_changes_nothing_but_the_weights():
    """With a vast floor they stay equal, so the run must be the one without a curriculum."""

    def trained(guided):
        site = "mlp_extractor.policy_net.3"
        curriculum = training.Curriculum(TASKS, site, "number", Signs, steps=50, floor=1e30)
        envs = make_vec_env(curriculum.make_env, 2, seed=0)
        model = PPO("MlpPolicy", envs, n_steps=32, n_epochs=1, seed=0, device="cpu")
        model.learn(256, curriculum.callback(128) if guided else None)
        assert len(curriculum.history) == 2 * guided
        return model.policy.state_dict()

    assert_close(trained(True), trained(False), rtol=0, atol=0)


def test_bad_input_is_refused_with_a_remedy():
    rollout, labels, task = noisy(0.0, 0.0, episodes=5)
    make, agent = training.Curriculum, half_blind()
    for mistake, message in [
        (lambda: make([{}], "0", "number", Signs), "two or more"),
        (lambda: make([1, 2], "0", "number"), "needs env="),
        (lambda: make([0.5, 1.5], "0", "number", Signs), "is a float"),
        (lambda: make(TASKS, "0", [], Signs), "list of names"),
        (lambda: by_task(floor=0), "floor must be above 0"),
        (lambda: by_task().update(agent.module), "mechrl.wrap"),
        (lambda: make(TASKS, "0", "numbr", Signs, steps=50).update(agent), "Did you mean 'number'"),
        (
            lambda: make(TASKS, "0", {"c": lambda _: 1}, Signs, steps=50).update(agent),
            "never changes",
        ),
        (lambda: make([Signs, "CartPole-v1"], "0", "number").make_env(), "One agent plays every"),
        (lambda: PPO("MlpPolicy", Signs()).learn(1, by_task().callback(1)), "curriculum.make_env"),
        (lambda: training.concept_gaps(rollout, "x", labels, task.roll(1)), "within an episode"),
        (lambda: training.concept_gaps(rollout, "x", labels, task[1:]), "for each of 200 steps"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            mistake()


@pytest.mark.device
def test_an_agent_on_another_device_gets_the_same_weights(device):
    there, here = (by_task(steps=50).update(half_blind(x)) for x in (device, "cpu"))
    assert_close(there.weights, here.weights, atol=1e-4, rtol=0)
