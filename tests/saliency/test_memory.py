"""The temporal methods, on planted memories and on trained agents."""

from functools import cache, partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import typer
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from typer.testing import CliRunner

import mechrl
from mechrl.cli.memory import memory
from mechrl.core.errors import NotApplicableError
from mechrl.saliency.memory import attention_rollout, drop_frames, gate_analysis, state_gradients
from tests.support.dt import load_dt
from tests.support.environments import Countdown, Echo
from tests.support.lstm_cartpole import load_lstm_cartpole
from tests.support.networks import RECURRENT, Mlp, agent_of

NUMBER = gym.spaces.Box(-1, 1, (1,))


def noise_env(space=NUMBER):
    return Echo(space, gym.spaces.Discrete(2), [])


def first_q(output):
    return output.q[:, 0]


@cache
def at_the_turn(name):
    agent = mechrl.load(name)
    rollout = mechrl.record(agent, steps=180, sites=[])
    return agent, rollout[rollout.step == 4]


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *(("memory-gru", x) for x in (drop_frames, state_gradients, gate_analysis)),
        *(("memory-transformer", x) for x in (drop_frames, state_gradients, attention_rollout)),
    ],
)
def test_the_cue_step_is_found_in_the_bundled_agents(name, method):
    found = method(*at_the_turn(name))
    assert found.strongest_lag == found.reach() == 4
    assert found.strongest_step.mode().values == 0


def test_the_control_is_the_curve_of_an_untrained_copy():
    agent = agent_of(RECURRENT["gru_cell"](), env=Countdown)
    rollout, fresh = mechrl.record(agent, steps=12, sites=[]), agent.untrained(seed=3)

    found = drop_frames(agent, rollout, fill=0.0, seed=3)

    expected = drop_frames(fresh, mechrl.replay(fresh, rollout), fill=0.0).values
    assert_close(found.control, expected, equal_nan=True)
    assert not torch.allclose(found.control, found.values, equal_nan=True)


def test_others_agents_use_their_past(agents):
    transformer = load_dt(agents)
    rollout = mechrl.record(transformer, steps=60, sites=[])
    for method in (drop_frames, partial(state_gradients, steps=2)):
        assert method(transformer, rollout[rollout.step == 4], draws=2).strongest_lag == 4
    lstm = load_lstm_cartpole(agents)
    rows = mechrl.record(lstm, steps=60, sites=[])[20::4]
    found = drop_frames(lstm, rows)
    assert found.reach() > 4  # It sees no velocities.
    assert "not examined" in found.summary()


def leaky_gru(keep):
    """h' = keep h + (1 - keep) tanh(x), and the first Q-value is h."""
    cell = nn.GRUCell(1, 1).requires_grad_(False)
    for weight in cell.parameters():
        weight.zero_()
    cell.weight_ih[2], cell.bias_ih[1] = 1.0, torch.tensor(keep).logit()
    net = nn.ModuleDict({"cell": cell})

    def step(x, h):
        h = cell(x, h)
        return F.pad(h, (0, 1)), h

    options = {"outputs": ("q", "state"), "state": torch.zeros(1), "env": noise_env}
    return mechrl.wrap(net, torch.zeros(1, 1), step=step, **options)


def by_lag(rollout):
    """Each five-step episode's observations, last first."""
    return rollout.obs.view(-1, 5).flip(1)


@pytest.mark.parametrize("keep", [0.0, 0.5])
@pytest.mark.parametrize(
    "method",
    [drop_frames, partial(drop_frames, with_older=True), state_gradients, gate_analysis],
)
def test_a_leaky_memory_has_its_closed_form(method, keep):
    agent = leaky_gru(keep)
    rollout = mechrl.record(agent, steps=20, sites=[])
    found = method(agent, rollout[rollout.step == 4], target=first_q, fill=0.0)
    expected = (1 - keep) * keep ** torch.arange(5) * by_lag(rollout).tanh().abs()
    assert_close(found.values, expected, rtol=2e-3, atol=1e-6)
    assert found.strongest_lag == (1 if keep else None)
    assert keep or (found.strongest_step == -1).all()


def test_the_plain_gradient_and_the_half_life_have_theirs():
    agent = leaky_gru(0.5**0.25)
    rollout = mechrl.record(agent, steps=20, sites=[])
    found = state_gradients(agent, rollout[4::5], target=first_q, steps=None)
    slope = 1 - by_lag(rollout).tanh() ** 2
    assert_close(found.values, (1 - 0.5**0.25) * 0.5 ** (torch.arange(5) / 4) * slope)
    half_lives = gate_analysis(agent, rollout, target=first_q).half_lives
    assert_close(half_lives, {"cell.update_gate": torch.tensor([4.0])})


def test_a_cue_that_is_shown_twice_is_found_only_with_older_frames_dropped():
    def step(x, seen):
        seen = torch.maximum(seen, (x[:, :1] < 2) * x[:, 1:2])  # The length, at steps 0 and 1.
        return F.pad(seen, (0, 1)), seen

    options = {"outputs": ("q", "state"), "state": torch.zeros(1), "env": Countdown}
    agent = mechrl.wrap(nn.Identity(), torch.zeros(1, 4), step=step, **options)
    rollout = mechrl.record(agent, steps=60, sites=[])
    rows = rollout[rollout.step == 3]
    assert drop_frames(agent, rows, fill=0).strongest_lag is None
    assert (drop_frames(agent, rows, fill=0, with_older=True).strongest_step == 1).all()


class Corridor(gym.Env):
    """A cue at step 0, and then nothing but faint noise."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (2,)), gym.spaces.Discrete(2)

    def __init__(self, chance=1.0):
        self.chance = chance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([1 + self.chance * self.np_random.normal(), 0]), {}

    def step(self, action):
        return np.float32([0, self.chance * self.np_random.normal() / 50]), 0.0, False, False, {}


def in_the_corridor(length, chance=1.0):
    def step(x, cue):
        cue = cue + x[:, :1]
        return F.pad(cue + x[:, 1:], (0, 1)), cue

    options = {"outputs": ("q", "state"), "state": torch.zeros(1)}
    agent = mechrl.wrap(nn.Identity(), torch.zeros(1, 2), step=step, **options)
    env = partial(Corridor, chance)
    rollout = mechrl.record(agent, env, steps=6 * length, max_steps=length, sites=[])
    return agent, rollout[rollout.step == length - 1]


@pytest.mark.parametrize("fill", [None, 0.0])
def test_a_cue_beyond_the_usual_lags_is_not_taken_for_no_memory(fill):
    agent, rows = in_the_corridor(25)
    assert drop_frames(agent, rows, target=first_q, fill=fill).reach() == 24
    short = drop_frames(agent, rows, target=first_q, fill=fill, lags=8)
    assert short.older > 0.9
    with pytest.raises(ValueError, match="mostly on steps more than 8 back"):
        short.reach()


def test_episodes_that_are_all_alike_lend_frames_from_other_steps():
    assert drop_frames(*in_the_corridor(6, chance=0.0), target=first_q).strongest_lag == 5


class LooksBack(nn.Module):
    """One head, which attends to the token `lag` steps before each, or else to the first."""

    def __init__(self, lag):
        super().__init__()
        self.attention = nn.MultiheadAttention(1, 1, batch_first=True)
        self.mask = torch.arange(4) != (torch.arange(4)[:, None] - lag).clamp(min=0)

    def forward(self, x):
        return F.pad((x + self.attention(x, x, x, attn_mask=self.mask)[0])[:, -1], (0, 1))


@pytest.mark.parametrize("lag", [0, 2])
def test_attention_that_looks_a_fixed_way_back_is_followed(lag):
    options = {"window": mechrl.Window(4), "outputs": "q", "env": noise_env}
    agent = mechrl.wrap(LooksBack(lag), torch.zeros(1, 1), **options)
    rollout = mechrl.record(agent, steps=20, sites=[])
    rows, expected = rollout[rollout.step >= 3], torch.eye(4).double()[[0, lag]].mean(0)
    assert_close(attention_rollout(agent, rows).curve, expected)
    for method in (drop_frames, state_gradients):
        assert torch.equal(method(agent, rows).curve > 1e-6, expected > 0)


@pytest.mark.parametrize("newest_last", [True, False])
def test_a_stack_of_frames_is_recognised_either_way_round(newest_last):
    def stacked():
        env = gym.wrappers.FrameStackObservation(
            noise_env(gym.spaces.Box(0, 255, (2, 2), np.uint8)), 3
        )
        order = slice(None, None, 1 if newest_last else -1)
        return gym.wrappers.TransformObservation(env, lambda x: x[order], env.observation_space)

    oldest = 0 if newest_last else 2
    example = torch.zeros(1, 3, 2, 2, dtype=torch.uint8)
    agent = mechrl.wrap(nn.Identity(), example, step=lambda x: x[:, oldest, 0] / 255, outputs="q")
    rollout = mechrl.record(agent, stacked, steps=20, sites=[])
    for method in (drop_frames, state_gradients):
        assert method(agent, rollout).curve.tolist() == [0, 0, 1]
    assert drop_frames(agent, rollout).strongest_step[:5].tolist() == [0, 0, 0, 1, 2]
    assert drop_frames(agent, rollout, lags=1).older == 1
    assert not state_gradients(agent, rollout, lags=1).values.any()


@pytest.mark.parametrize("kind", RECURRENT)
def test_neither_other_rows_nor_blocks_change_a_row(kind, monkeypatch):
    agent = agent_of(RECURRENT[kind](), env=Countdown)
    rollout = mechrl.record(agent, steps=24, sites=[])
    for method in (drop_frames, partial(state_gradients, steps=1), gate_analysis):
        whole = method(agent, rollout, fill=0.0, lags=3).values
        assert torch.equal(whole.isnan(), torch.arange(4) > rollout.step[:, None])
        with monkeypatch.context() as patch:
            patch.setattr("mechrl.engine.blocks.BLOCK_ENTRIES", 1)
            some = method(agent, rollout[::5], fill=0.0, lags=3).values
        assert_close(some, whole[::5, : some.shape[1]], equal_nan=True)


def test_a_dictionary_with_codes_and_past_actions_is_rerun_as_it_was_played():
    space = gym.spaces.Dict(code=gym.spaces.Discrete(3), level=NUMBER)
    table = nn.Embedding(3, 1)

    def policy(past):
        level, code = past.obs["level"][:, -2], table(past.obs["code"][:, -3])
        return F.pad(level * (1 + past.actions[:, -2:-1]) + code, (0, 1))

    example = {"code": torch.zeros(1, dtype=torch.long), "level": torch.zeros(1, 1)}
    window = mechrl.Window(3, pad_action=0)
    agent = mechrl.wrap(table, example, step=policy, window=window, outputs="q")
    rollout = mechrl.record(agent, lambda: noise_env(space), steps=20, sites=[])
    expected = (rollout.obs["level"][3::5, 0] * (1 + rollout.actions[3::5])).abs()
    for method in (drop_frames, state_gradients):
        found = method(agent, rollout[4::5], target=first_q, fill=0)
        assert_close(found.values[:, 1], expected)
        assert found.values[:, 2].any() == (method is drop_frames)


def test_what_does_not_apply_is_refused():
    plain = agent_of(Mlp(), env=Countdown)
    rollout = mechrl.record(plain, steps=20, sites=[])
    for method in (drop_frames, state_gradients, gate_analysis, attention_rollout):
        with pytest.raises(NotApplicableError):
            method(plain, rollout)
    agent, rows = at_the_turn("memory-gru")
    with pytest.raises(TypeError, match="needs a rollout"):
        drop_frames(agent, rows.obs)
    with pytest.raises(ValueError, match="lacks some of the steps"):
        drop_frames(agent, rows.apart())
    with pytest.raises(NotApplicableError, match="first steps"):
        drop_frames(agent, rows.whole[:1])
    with pytest.raises(ValueError, match="other weights"):
        drop_frames(agent.untrained(), rows)


@pytest.mark.device
@pytest.mark.parametrize("method", [drop_frames, state_gradients, gate_analysis])
def test_a_gpu_gives_the_cpus_horizon(method, device):
    net = RECURRENT["gru_cell"]()
    rollout = mechrl.record(agent_of(net), Countdown, steps=24, sites=[])
    on_cpu = method(agent_of(net), rollout).values
    on_gpu = method(agent_of(net.to(device)), rollout).values
    assert_close(on_gpu, on_cpu, rtol=1e-3, atol=1e-5, equal_nan=True)


def test_the_command_prints_and_saves_the_horizon(tmp_path):
    command, path = typer.Typer(), tmp_path / "horizon.safetensors"
    command.command()(memory)
    arguments = ["memory-gru", "--steps", "120", "--at-step"]
    done = CliRunner().invoke(command, [*arguments, "4", "-o", str(path)])
    assert "the one 4 back counts most" in done.output
    assert mechrl.load_result(path).strongest_lag == 4
    assert "No episode reaches" in str(CliRunner().invoke(command, [*arguments, "9"]).exception)
