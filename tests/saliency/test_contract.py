"""What every method in METHODS promises, on every kind of agent."""

from functools import cache

import gymnasium as gym
import pytest
import torch
from torch import nn

import mechrl
from mechrl import targets
from mechrl.core import tree
from mechrl.core.errors import NotApplicableError
from mechrl.core.layout import picture_axes
from mechrl.saliency import METHODS, Saliency
from tests.support import a3c
from tests.support.data import noise
from tests.support.dt import load_dt
from tests.support.dueling_dqn import load_dueling_dqn
from tests.support.lstm_cartpole import load_lstm_cartpole
from tests.support.networks import NETWORKS, Cnn, Mlp, agent_of, situations

# What an agent must offer. One that lacks it must be refused, and every other one explained.
NEEDS = {
    "blur": {"picture"},
    "sarfa": {"one choice"},
    "grad_cam": {"feature map"},
    "grad_cam_plus_plus": {"feature map"},
    "score_cam": {"feature map"},
}
VECTOR, CNN = {"one choice"}, {"one choice", "picture", "feature map"}


def quick_options(method, obs):
    shape = max(tree.leaves(obs), key=torch.numel).shape[1:]
    is_large = shape.numel() > 2000
    return {
        "integrated_gradients": {"steps": 3},
        "smoothgrad": {"samples": 3},
        "occlusion": {"window": 40} if is_large else {"window": 4} if shape == (2, 16, 16) else {},
        "blur": {"stride": 30 if is_large else 4},
        "sarfa": {"stride": 20} if is_large else {},
        "object_masking": {"objects": {"corner": (0, 0, 50, 50 if picture_axes(shape) else 2)}},
        "rise": {"masks": 8},
        "minimal_mask": {"steps": 3},
        "grad_cam": {"signed": True},
        "score_cam": {"signed": True},
    }.get(method, {})


class Both(nn.Module):
    """A dictionary of a picture of integers, a vector and a code."""

    def __init__(self):
        super().__init__()
        self.eye, self.ear, self.table = Cnn(), Mlp(actions=3), nn.Embedding(3, 3)

    def forward(self, obs):
        seen, heard = self.eye(obs["image"] / 50), self.ear(obs["speed"])
        return seen[0] + heard[0] + self.table(obs["goal"]), seen[1] + heard[1]


class Windowed(Mlp):
    def forward(self, steps):
        return super().forward(steps.flatten(1))


def plain(kind, offers, *edits):
    agent = agent_of(NETWORKS[kind]())
    return agent.edited(*edits), situations(agent, 3), offers


def dictionary():
    image = (noise(3, 2, 16, 16).sigmoid() * 255).byte()
    obs = {"image": image, "speed": noise(3, 4), "goal": torch.tensor([0, 1, 2])}
    return mechrl.wrap(Both(), example=obs, outputs=("logits", "value")), mechrl.Inputs(obs), CNN


def acting(space, outputs, offers, actions, mask=None):
    obs = noise(3, 4)
    agent = mechrl.wrap(Mlp(actions=actions), example=obs, outputs=outputs, action_space=space)
    return agent, mechrl.Inputs(obs, mask=mask), offers


def windowed():
    net, obs = Windowed(inputs=12), noise(3, 4)
    agent = mechrl.wrap(net, example=obs, outputs=("logits", "value"), window=mechrl.Window(3))
    return agent, mechrl.Inputs(obs, agent(noise(3, 4, seed=1)).state), VECTOR


MADE = {
    "mlp": lambda: plain("mlp", VECTOR),
    "cnn": lambda: plain("cnn", CNN),
    "residual": lambda: plain("residual", CNN),
    "transformer": lambda: plain("last_token", VECTOR),
    "gru": lambda: plain("gru_cell", VECTOR),
    "lstm": lambda: plain("stacked_lstm", VECTOR),
    "edited": lambda: plain("residual", CNN, mechrl.Steer("block1", torch.ones(4))),
    "edited gru": lambda: plain("gru", VECTOR, mechrl.Steer("fc", torch.ones(5))),
    "dictionary": dictionary,
    "window": windowed,
    "continuous": lambda: acting(gym.spaces.Box(-5, 5, (2,)), ("mean", "value"), set(), 2),
    "multi-discrete": lambda: acting(
        gym.spaces.MultiDiscrete([2, 3]), ("logits", "value"), set(), 5
    ),
    "masked": lambda: acting(None, ("q", None), VECTOR, 4, ~torch.eye(3, 4, dtype=torch.bool)),
}


def sb3(name, offers):
    env = name.split("-", 2)[2]
    return lambda agents: mechrl.load(agents / name / f"{env}.zip", env=env), offers


TRAINED = {
    "pong": (lambda _: mechrl.load("pong"), CNN),
    "maze": (lambda _: mechrl.load("maze"), CNN),
    "memory-gru": (lambda _: mechrl.load("memory-gru"), {"one choice", "picture"}),
    "memory-transformer": (lambda _: mechrl.load("memory-transformer"), {"one choice", "picture"}),
    "a3c-pong": (a3c.load_a3c, CNN),
    "a3c-breakout": (lambda agents: a3c.load_a3c(agents, "breakout"), CNN),
    "dt-minigrid-memory": (load_dt, {"one choice", "picture"}),
    "dueling-dqn-pong": (load_dueling_dqn, CNN),
    "lstm-cartpole-masked": (load_lstm_cartpole, VECTOR),
    **{
        f"sb3-{x}-CartPole-v1": sb3(f"sb3-{x}-CartPole-v1", VECTOR) for x in ("dqn", "ppo", "qrdqn")
    },
    **{f"sb3-{x}-Pendulum-v1": sb3(f"sb3-{x}-Pendulum-v1", set()) for x in ("ppo", "sac")},
    "sb3-ppo-Acrobot-v1": sb3("sb3-ppo-Acrobot-v1", VECTOR),
}


@cache
def made(kind):
    torch.manual_seed(0)
    return MADE[kind]()


@cache
def trained(name, agents):
    load, offers = TRAINED[name]
    agent = load(agents)
    # By then a ball is in play, or a pendulum is up and its torque is off its limit.
    steps = 100 if "Pendulum" in name else 30 if name.endswith(("pong", "breakout")) else 5
    return agent, mechrl.record(agent, steps=steps, max_steps=steps, sites=[])[-3:], offers


def explain(method, agent, inputs, **options):
    return METHODS[method](agent, inputs, **quick_options(method, inputs.obs), **options)


def keeps_the_contract(method, agent, inputs, offers):
    if not NEEDS.get(method, set()) <= offers:
        with pytest.raises(NotApplicableError, match=r"(?i)use "):
            explain(method, agent, inputs)
        return
    obs, random_state = tree.map_leaves(torch.clone, inputs.obs), torch.get_rng_state()

    found = explain(method, agent, inputs)

    assert isinstance(found, Saliency)
    assert found.settings["method"] == method
    assert len(found) == len(found.to_frame()) == len(found.maps()) == 3
    for name, values in found.parts.items():
        assert values.shape == tree.named_leaves("obs", obs)[name].shape
        assert values.isfinite().all()
        assert not values.requires_grad
    assert any(values.any() for values in found.parts.values())
    torch.testing.assert_close(inputs.obs, obs, rtol=0, atol=0)
    assert torch.equal(random_state, torch.get_rng_state())
    assert all(weight.grad is None for weight in agent.module.parameters())
    alone, among = explain(method, agent, inputs[2:]).maps()[0], found.maps()[2]
    assert (alone - among).norm() <= 2e-3 * among.norm() + 1e-5


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", MADE)
def test_every_kind_of_agent(kind, method):
    keeps_the_contract(method, *made(kind))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", TRAINED)
def test_every_trained_agent(name, method, agents):
    keeps_the_contract(method, *trained(name, agents))


def test_no_single_agent_folder_is_left_out(agents):
    folders = {path.name for path in agents.iterdir() if path.is_dir()}
    assert {name for name in folders if not name.startswith(("maddpg", "mappo", "qmix"))} <= {
        *TRAINED
    }


@pytest.mark.parametrize("method", [x for x in METHODS if x != "sarfa"])
def test_every_kind_of_target(method):
    agent, inputs, _ = made("cnn")
    output, cache = agent.run_with_cache(inputs, sites=["fc"])
    along = mechrl.Direction.along("fc", noise(7))
    expected = {
        targets.value: output.value,
        targets.unit("fc", 2): cache["fc"][:, 2],
        targets.direction(along): cache["fc"] @ along.vector,
        (lambda out: out.logits[:, 1]): output.logits[:, 1],
    }
    maps = []
    for target, value in expected.items():
        found = explain(method, agent, inputs, target=target)
        torch.testing.assert_close(found.target, value)
        assert not any(torch.equal(found.values, other) for other in maps)
        maps.append(found.values)


@pytest.mark.parametrize("method", METHODS)
def test_what_the_agent_never_reads_gets_nothing(method):
    net = Cnn()
    net.conv1.weight.data.zero_()
    net.conv1.bias.data.fill_(1)
    net.fc.weight.data.zero_()
    agent = agent_of(net)

    assert explain(method, agent, situations(agent, 2)).values.abs().max() < 1e-6


@pytest.mark.parametrize("method", METHODS)
def test_memory_is_never_assumed(method):
    agent, inputs, _ = made("gru")

    with pytest.raises(ValueError, match="recurrent"):
        METHODS[method](agent, inputs.obs)


@pytest.mark.parametrize("method", METHODS)
def test_a_nan_is_an_error(method):
    agent, inputs, _ = made("residual")
    obs = inputs.obs.clone()
    obs[1, 0, 3, 3] = torch.nan

    with pytest.raises(ValueError, match="NaN"):
        explain(method, agent, mechrl.Inputs(obs))


@pytest.mark.parametrize("method", METHODS)
def test_the_callers_gradient_mode_makes_no_difference(method):
    agent, inputs, _ = made("cnn")
    expected = explain(method, agent, inputs).values

    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            found = explain(method, agent, mechrl.Inputs(inputs.obs.clone()))
        torch.testing.assert_close(found.values, expected)
