"""Small networks that are called as CleanRL's are, checked against their own methods."""

import threading

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Beta, Categorical, Normal
from torch.testing import assert_close

import mechrl
from tests.support.environments import Echo


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs))


def draw(policy, action):
    action = policy.sample() if action is None else action
    return action, policy.log_prob(action), policy.entropy()


class Ppo(nn.Module):
    def __init__(self, width=2):
        super().__init__()
        self.actor, self.critic = mlp(4, width), mlp(4, 1)

    def get_action_and_value(self, x, action=None):
        return *draw(Categorical(logits=self.actor(x)), action), self.critic(x)


class PpoPixels(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten())
        self.actor, self.critic = nn.Linear(36, 3), nn.Linear(36, 1)

    def get_action_and_value(self, x, action=None):
        hidden = self.network(x / 255.0)
        return *draw(Categorical(logits=self.actor(hidden)), action), self.critic(hidden)


class PpoContinuous(Ppo):
    def __init__(self):
        super().__init__()
        self.actor_logstd = nn.Parameter(torch.tensor([[-1.0, 0.5]]))

    def get_action_and_value(self, x, action=None):
        mean = self.actor(x)
        action, log_prob, entropy = draw(
            Normal(mean, self.actor_logstd.expand_as(mean).exp()), action
        )
        return action, log_prob.sum(1), entropy.sum(1), self.critic(x)


class PpoMultiDiscrete(Ppo):
    def get_action_and_value(self, x, action=None):
        parts = [Categorical(logits=part) for part in self.actor(x).split([2, 4, 3], dim=1)]
        action = torch.stack([part.sample() for part in parts]) if action is None else action
        log_prob = torch.stack([part.log_prob(a) for a, part in zip(action, parts, strict=True)])
        entropy = torch.stack([part.entropy() for part in parts])
        return action.T, log_prob.sum(0), entropy.sum(0), self.critic(x)


class PpoLstm(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.network, self.lstm = mlp(4, 8), nn.LSTM(8, 6, layers)
        self.actor, self.critic = nn.Linear(6, 2), nn.Linear(6, 1)

    def get_action_and_value(self, x, lstm_state, done, action=None):
        envs, outputs = lstm_state[0].shape[1], []
        inputs = self.network(x / 2).reshape(-1, envs, 8)
        for now, ended in zip(inputs, done.reshape(-1, envs), strict=True):
            kept = tuple((1.0 - ended).view(1, -1, 1) * part for part in lstm_state)
            output, lstm_state = self.lstm(now[None], kept)
            outputs.append(output)
        hidden = torch.cat(outputs).flatten(0, 1)
        return (
            *draw(Categorical(logits=self.actor(hidden)), action),
            self.critic(hidden),
            lstm_state,
        )


class Sac(nn.Module):
    def __init__(self, scale_name="action_scale"):
        super().__init__()
        self.body, self.scale_name = mlp(4, 4), scale_name
        self.register_buffer(scale_name, torch.tensor([2.0, 3.0]))
        self.register_buffer("action_bias", torch.tensor([0.0, 1.0]))

    def get_action(self, x):
        mean, log_std = self.body(x).chunk(2, dim=1)
        policy, scale = Normal(mean, log_std.exp()), getattr(self, self.scale_name)
        raw = policy.rsample()
        log_prob = policy.log_prob(raw)
        log_prob -= torch.log(scale * (1 - raw.tanh() ** 2) + 1e-6)
        greedy = mean.tanh() * scale + self.action_bias
        return raw.tanh() * scale + self.action_bias, log_prob.sum(1, keepdim=True), greedy


class C51(nn.Module):
    def __init__(self):
        super().__init__()
        self.n, self.network = np.int64(3), mlp(4, 33)
        self.register_buffer("atoms", torch.linspace(-10, 10, 11))

    def get_action(self, x, action=None):
        pmfs = self.network(x / 255.0).view(len(x), self.n, 11).softmax(2)
        action = (pmfs * self.atoms).sum(2).argmax(1) if action is None else action
        return action, pmfs[torch.arange(len(x)), action]


@pytest.fixture
def obs():
    return 3 * torch.randn(20, 4)


def test_pixels_are_scaled_by_the_agents_own_method():
    net, frames = PpoPixels(), torch.randint(256, (5, 2, 5, 5), dtype=torch.uint8)
    agent = mechrl.wrap(net, frames)
    hidden = net.network(frames / 255)

    assert_close(agent(frames).logits, net.actor(hidden))
    assert_close(agent(frames).value, net.critic(hidden)[:, 0])
    assert list(agent.sites) == [
        "obs",
        *(f"network.{n}" for n in range(3)),
        "network",
        "actor",
        "critic",
    ]


def test_an_edit_reaches_the_policy_and_not_the_critic(obs):
    net = Ppo()
    agent = mechrl.wrap(net, obs)
    output = agent.edited(mechrl.Edit("actor.1", torch.zeros_like))(obs)

    assert_close(output.logits, net.actor[2].bias.expand(20, 2))
    assert_close(output.value, agent(obs).value)
    assert len(mechrl.evaluate(agent, "CartPole-v1", episodes=2).returns) == 2


def test_continuous_policy_has_the_agents_own_density(obs):
    net, actions = PpoContinuous(), torch.randn(20, 2)
    output = mechrl.wrap(net, obs, action_space=spaces.Box(-0.1, 0.1, (2,)))(obs)

    density = Normal(output.mean, output.std).log_prob(actions).sum(1)
    assert_close(density, net.get_action_and_value(obs, actions)[1])
    assert_close(output.action, net.actor(obs).clamp(-0.1, 0.1))


def test_multi_discrete_parts_are_found(obs):
    net, space, sent = PpoMultiDiscrete(9), spaces.MultiDiscrete([2, 4, 3]), []
    agent = mechrl.wrap(net, obs)
    output = agent(obs)

    chosen = output.logits.log_softmax(-1).max(-1).values.sum(1)
    assert_close(chosen, net.get_action_and_value(obs, output.action.T)[1])
    assert agent.actions.space == space
    mechrl.evaluate(agent, Echo(spaces.Box(-1, 1, (4,)), space, sent), episodes=1, act="sample")
    assert len(sent) == 5


@pytest.mark.parametrize("layers", [1, 3])
def test_lstm_recording_equals_the_agents_own_pass_over_the_episodes(obs, layers):
    net = PpoLstm(layers)
    agent = mechrl.wrap(net, obs)
    rollout = mechrl.record(agent, "CartPole-v1", steps=60, act="sample", sites=["lstm"])

    state, starts = (torch.zeros(layers, 1, 6),) * 2, (rollout.step == 0).float()
    _, log_prob, _, value, _ = net.get_action_and_value(rollout.obs, state, starts, rollout.actions)
    assert agent.network.batched
    assert starts.sum() > 1
    assert_close(Categorical(logits=rollout.outputs.logits).log_prob(rollout.actions), log_prob)
    assert_close(rollout.outputs.value, value[:, 0])


def test_sac_samples_are_squashed_as_the_agents_own_are(obs):
    net = Sac()
    agent, same = mechrl.wrap(net, obs), obs[:1].expand(4000, 4)
    samples = agent.actions.sample(agent(same), np.random.default_rng(0).spawn(4000))

    assert_close(agent(obs).action, net.get_action(obs)[2])
    own = net.get_action(same)[0]
    assert_close(torch.std_mean(samples, 0), torch.std_mean(own, 0), atol=0.15, rtol=0)


def test_an_unknown_squash_leaves_the_greedy_action_only(obs):
    net = Sac(scale_name="limit")
    output = mechrl.wrap(net, obs)(obs)

    assert_close(output.action, net.get_action(obs)[2])
    assert output.std is None


def test_an_actor_that_also_has_a_forward_can_be_read_by_its_method(obs):
    class DiscreteSac(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor = mlp(4, 2)

        def forward(self, x):
            return self.actor(x)

        def get_action(self, x):
            return draw(Categorical(logits=self(x / 255.0)), None)

    net = DiscreteSac()
    assert_close(mechrl.wrap(net, obs)(obs).logits, net.actor(obs / 255))


def test_c51_gives_expected_returns(obs):
    net, obs = C51(), 255 * obs
    output = mechrl.wrap(net, obs)(obs)
    action, pmf = net.get_action(obs)

    assert_close(output.action, action)
    assert_close(output.q.max(1).values, pmf @ net.atoms)


def test_the_step_can_be_exported(obs):
    class Traced(nn.Module):
        def __init__(self, step):
            super().__init__()
            self.net, self.call = step.module, step.call

        def forward(self, x):
            return self.call(x).logits

    net = Ppo()
    program = torch.export.export(Traced(mechrl.wrap(net, obs).network.step), (obs,))
    assert_close(program.module()(-obs), net.actor(-obs))


def test_torch_is_left_as_it_was_and_other_threads_still_sample(obs):
    drawn = []

    def sample():
        drawn.append(Normal(torch.zeros(3), 1.0).sample())

    def interrupt(rows):
        other = threading.Thread(target=sample)
        other.start()
        other.join()
        raise KeyError("stop")

    net = Ppo()
    before = Categorical.__init__, Normal.__init__, torch.get_rng_state()
    agent = mechrl.wrap(net, obs)
    assert torch.equal(torch.get_rng_state(), before[2])
    with pytest.raises(KeyError, match="stop"):
        agent.edited(mechrl.Edit("actor.1", interrupt))(obs)
    assert (Categorical.__init__, Normal.__init__) == before[:2]
    assert drawn[0].all()


def test_options_override_the_defaults(obs):
    state = (torch.ones(1, 6), torch.zeros(1, 6))
    agent = mechrl.wrap(PpoLstm(1), obs, state=state, name="mine")
    assert agent.name == "mine"
    assert agent.initial_state(1)[0].all()


def categorical(net, x):
    return draw(Categorical(logits=net.actor(x)), None)


@pytest.mark.parametrize(
    ("method", "fault"),
    [
        (property(), "has no forward"),
        (lambda net, x, mask: None, r"neither \(x\) nor"),
        (lambda net, x: categorical(net, x), "does not return"),
        (lambda net, x: (categorical(net, x)[0], net.critic(x), 0, 0.0), "fourth item"),
        (lambda net, x: ((c := categorical(net, x))[0], net.critic(x), *c[1:]), "fourth item"),
        (lambda net, x: (categorical(net, x)[0] + 1, 0, 0, net.critic(x)), "changes its action"),
        (lambda net, x: (*draw(Beta(net.actor(x).exp(), 1.0), None), net.critic(x)), "one Normal"),
    ],
)
def test_anything_else_is_refused_with_the_remedy(obs, method, fault):
    net = type("Odd", (Ppo,), {"get_action_and_value": method})()
    with pytest.raises(TypeError, match=f"{fault}.*step="):
        mechrl.wrap(net, obs)
