import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import mechrl
from tests.support.environments import Countdown, Echo
from tests.support.networks import NETWORKS, Mlp, Recurrent, agent_of


def test_rows_line_up_and_episodes_end_where_they_should():
    rollout = mechrl.record(agent_of(Mlp()), Countdown, steps=200, act="sample")
    step, length, _, last_action = rollout.obs.T
    assert len(rollout) == 200
    assert torch.equal(rollout.step, step.long())
    assert torch.equal(rollout.terminated, step == length - 1)
    assert_close(rollout.rewards.float(), step + rollout.actions)
    assert torch.equal(rollout.episode.diff().bool(), rollout.terminated[:-1])
    continues = ~rollout.terminated[:-1]
    assert torch.equal(last_action[1:][continues].long(), rollout.actions[:-1][continues])
    assert 0 < rollout.actions.sum() < 200


@pytest.mark.parametrize("kind", ["mlp", "encoder", "gru_cell", "lstm", "stacked_lstm"])
def test_activations_equal_a_plain_loop_across_resets(kind):
    net = NETWORKS[kind]().eval()
    rollout = mechrl.record(agent_of(net), Countdown, steps=60, sites=["actor"], act="sample")
    state, expected = None, []
    for obs, step in zip(rollout.obs, rollout.step, strict=True):
        if isinstance(net, Recurrent):
            logits, _, state = net(obs[None], None if step == 0 else state)
        else:
            logits, _ = net(obs[None])
        expected.append(logits[0])
    assert rollout.episode.max() > 3
    assert_close(rollout["actor"], torch.stack(expected))


def test_a_part_of_a_rollout_carries_its_recurrent_state():
    agent = agent_of(NETWORKS["lstm"]())
    rollout = mechrl.record(agent, Countdown, steps=50)
    part = rollout[rollout.step > 1][::3]
    assert_close(agent(part).logits, part.outputs.logits)
    assert not torch.allclose(agent(part.obs).logits, part.outputs.logits)


@given(steps=st.integers(1, 120), envs=st.integers(2, 9), longest=st.integers(2, 60))
def test_a_recording_does_not_depend_on_how_many_episodes_run_at_once(steps, envs, longest):
    agent = agent_of(NETWORKS["gru_cell"](), act="sample", env=lambda: Countdown((1, longest)))
    alone, together = (mechrl.record(agent, steps=steps, envs=count) for count in (1, envs))
    assert len(together) == steps
    assert_close(dict(together.columns), dict(alone.columns))


def test_wide_rows_are_put_in_order_in_place():
    agent = agent_of(Mlp(width=2000), act="sample", env=lambda: Countdown((1, 60)))
    rollout = mechrl.record(agent, steps=300, sites="fc1")
    assert_close(rollout["fc1"], agent.module.fc1(rollout.obs))


def test_neighbouring_seeds_share_no_episode_and_leave_global_generators_alone():
    agent = agent_of(Mlp(), act="sample")
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    tags = [set(mechrl.record(agent, Countdown, 300, seed=s).obs[:, 2].tolist()) for s in (0, 1, 0)]
    assert not tags[0] & tags[1]
    assert tags[0] == tags[2]
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()
    assert before[2] == random.getstate()


def test_return_to_go_and_time_to_end_are_missing_for_unfinished_episodes():
    rollout = mechrl.record(agent_of(Mlp()), Countdown, steps=103, max_steps=8)
    unfinished = 0
    for episode in rollout.episode.unique():
        part = rollout[rollout.episode == episode]
        to_go, left = part.concepts["return_to_go"], part.concepts["time_to_end"]
        if part.terminated[-1]:
            assert_close(to_go, part.rewards.flip(0).cumsum(0).flip(0).float())
            assert_close(left, part.obs[:, 1] - part.obs[:, 0] - 1)
        else:
            unfinished += 1
            assert to_go.isnan().all()
            assert left.isnan().all()
    assert 1 < unfinished < rollout.episode.max()


def test_a_part_of_a_rollout_keeps_its_return_to_go_when_it_leaves_the_whole(tmp_path):
    agent = agent_of(Mlp())
    part = mechrl.record(agent, Countdown, steps=100)[::2]
    expected = part.concepts["return_to_go"]
    for copy in (mechrl.replay(agent, part), mechrl.save_rollout(part, tmp_path)):
        assert_close(copy.concepts["return_to_go"], expected, equal_nan=True)
    columns = {name: part.read(name) for name in ("rewards", "terminated", "step")}
    gapped = mechrl.Rollout.from_tensors({}, part.episode, **columns).concepts["return_to_go"]
    assert torch.equal(gapped.isnan(), ~part.terminated)


def test_entries_have_their_physical_names_only_where_no_wrapper_can_have_changed_them():
    def reordered():
        return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x[::-1], None)

    plain, wrapped = (mechrl.record(agent_of(Mlp()), env, 9) for env in ("CartPole-v1", reordered))
    assert "pole_angle" in plain.concepts
    assert list(wrapped.concepts)[:2] == ["obs[0]", "obs[1]"]
    with pytest.raises(ValueError, match="make it boolean"):
        plain[(plain.step > 3).int()]


def test_labels_describe_the_moment_of_the_observation_and_keep_fractions():
    concepts = {
        "half": lambda env, info: info["half"],
        "odd_step": lambda env: env.obs[0] if env.obs[0] % 2 else None,
        "copy": lambda env: env.obs,
    }
    rollout = mechrl.record(agent_of(Mlp()), Countdown, steps=40, concepts=concepts)
    assert_close(rollout.concepts["half"], rollout.step / 2)
    assert torch.equal(rollout.concepts["odd_step"].isnan(), rollout.step % 2 == 0)
    assert_close(rollout.concepts["obs[2]"], rollout.obs[:, 2])
    assert_close(rollout.concepts["copy"], rollout.obs)


@given(ahead=st.integers(-15, 15))
def test_future_labels_stop_at_episode_ends(ahead):
    rollout = mechrl.record(agent_of(Mlp()), Countdown, steps=60)
    recorded = torch.bincount(rollout.episode)[rollout.episode]
    later = rollout.step + ahead
    expected = torch.where((later >= 0) & (later < recorded), later, torch.nan)
    assert_close(rollout.future("obs[0]", ahead), expected, equal_nan=True)
    assert_close(rollout[::4].future("obs[0]", ahead), expected[::4], equal_nan=True)


def test_an_edit_with_a_window_acts_at_those_steps_of_every_episode():
    agent = agent_of(Mlp()).edited(mechrl.Ablate("fc1", when=range(1, 3)))
    rollout = mechrl.record(agent, Countdown, steps=80, sites="fc1")
    assert torch.equal((rollout["fc1"] == 0).all(1), (rollout.step == 1) | (rollout.step == 2))


def test_pooled_and_half_precision_sites():
    net = nn.Sequential(
        nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 3, 1), nn.Flatten(), nn.Linear(12, 2)
    )
    agent = mechrl.wrap(net, example=torch.zeros(1, 4), env=Countdown)
    full = mechrl.record(agent, steps=20, sites="1")["1"]
    small = mechrl.record(agent, steps=20, sites="1", pool=True, dtype=torch.float16)["1"]
    assert_close(small, full.mean((2, 3)).half())
    with pytest.raises(OverflowError, match=r"too large for torch\.float16"):
        mechrl.record(
            agent.edited(mechrl.Ablate("1", 1e6)), steps=5, sites="1", dtype=torch.float16
        )


class AnySpace(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.fc, self.log_std = nn.Linear(inputs, outputs), nn.Parameter(torch.zeros(outputs))

    def forward(self, obs):
        leaves = mechrl.core.tree.leaves(obs)
        return self.fc(torch.cat([x.reshape(len(x), -1).float() for x in leaves], 1)), self.log_std


OBSERVATIONS = {
    "discrete": (spaces.Discrete(5), torch.zeros(1, dtype=torch.long), 1),
    "tuple": (
        spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))]),
        (np.zeros(1, int), np.zeros((1, 2))),
        3,
    ),
    "dict_with_text": (
        spaces.Dict(b=spaces.Box(0, 1, (2,)), a=spaces.Discrete(4), mission=spaces.Text(5)),
        {"a": np.zeros(1, int), "b": np.zeros((1, 2)), "mission": ("go",)},
        3,
    ),
}
ACTIONS = {
    "offset_discrete": (spaces.Discrete(3, start=-1), 3, ("logits", None)),
    "multi_discrete": (spaces.MultiDiscrete([2, 4]), 6, ("logits", None)),
    "multi_binary": (spaces.MultiBinary(3), 3, ("logits", None)),
    "box": (spaces.Box(-0.5, 0.5, (2,)), 2, ("mean", "log_std")),
}


@pytest.mark.parametrize("actions", ACTIONS)
@pytest.mark.parametrize("observations", OBSERVATIONS)
def test_every_kind_of_space_records(observations, actions):
    (seen, example, inputs), (space, width, outputs) = OBSERVATIONS[observations], ACTIONS[actions]
    agent = mechrl.wrap(
        AnySpace(inputs, width), example=example, outputs=outputs, action_space=space
    )
    received = []
    rollout = mechrl.record(agent, Echo(seen, space, received), steps=20, sites="fc", act="sample")
    assert_close(agent.run_with_cache(rollout, sites="fc")[1]["fc"], rollout["fc"])
    assert np.allclose(rollout.actions.numpy() + getattr(space, "start", 0), np.array(received))
    assert len(rollout.actions.unique(dim=0)) > 1
    assert rollout.truncated.sum() == 4


def test_a_masked_agent_takes_only_legal_actions_and_its_masks_are_kept():
    net = nn.Embedding(500, 6)
    agent = mechrl.wrap(net, example=torch.zeros(1, dtype=torch.long), masked=True)
    taxi = next(name for name in gym.registry if name.startswith("Taxi-"))
    for act in ("sample", mechrl.epsilon_greedy(0.5)):
        rollout = mechrl.record(agent, taxi, steps=300, act=act)
        assert rollout.mask.gather(1, rollout.actions[:, None]).all()
        assert not rollout.mask.all()
    assert_close(agent(rollout).logits, rollout.outputs.logits)
    with pytest.raises(ValueError, match="action mask"):
        agent.inputs(rollout.obs)


def test_a_run_that_diverges_names_the_step():
    agent = agent_of(NETWORKS["gru_cell"]())
    broken = agent.edited(mechrl.Ablate("memory", torch.nan, when=range(2, 3)))
    with pytest.raises(mechrl.DivergedError, match="at step 2 of episode 0"):
        mechrl.record(broken, Countdown, steps=50)


def test_a_recording_that_cannot_fit_in_memory_is_refused_at_once():
    with pytest.raises(MemoryError, match="path="):
        mechrl.record(agent_of(Mlp()), Countdown, steps=10**12)


def test_interleaved_episodes_from_elsewhere_get_their_own_steps():
    rollout = mechrl.Rollout.from_tensors(
        {"h": np.zeros((5, 2))},
        episode=["b", "a", "b", "b", "a"],
        rewards=[1.0, 10.0, 2.0, 3.0, 20.0],
        terminated=[False, False, False, True, False],
    )
    assert rollout.step.tolist() == [0, 0, 1, 2, 1]
    assert rollout.concepts["return_to_go"].nan_to_num(-1).tolist() == [6, -1, 5, 3, -1]
    with pytest.raises(
        ValueError, match=r"'h' has shape \(4, 2\), but needs one row for each of the 5"
    ):
        mechrl.Rollout.from_tensors({"h": np.zeros((4, 2))}, episode=[0] * 5)
    with pytest.raises(KeyError, match="No recorded site is named 'g'"):
        rollout["g"]


@pytest.mark.parametrize(
    ("shape", "axis"), [((4, 84, 84), 0), ((84, 96, 3), 2), ((7, 7, 20), 2), ((20, 7, 7), 0)]
)
def test_a_pictures_channels_are_told_by_its_shape(shape, axis):
    rollout = mechrl.Rollout.from_tensors({}, [0], obs=torch.zeros(1, *shape))
    assert rollout.channel_axis("obs") == axis


def test_an_input_that_is_recorded_as_a_site_shows_its_edit():
    rollout = mechrl.record(agent_of(Mlp()).edited(mechrl.Ablate("obs")), Countdown, 9, sites="obs")
    assert not rollout["obs"].any()
    assert rollout.obs.any()
