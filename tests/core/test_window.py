import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import Site, Window

STEPS, WIDTH = 4, 6


class Mixer(nn.Module):
    """A small attention policy. `meddle` stands in for an edit in the hand-written loops."""

    def __init__(self, inputs=4, tokens=STEPS):
        super().__init__()
        self.embed, self.positions = nn.Linear(inputs, WIDTH), nn.Parameter(torch.randn(tokens, 1))
        self.attn = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, tokens, meddle=lambda x: x):
        x = meddle(self.embed(tokens)) + self.positions
        return self.head(self.attn(x, x, x)[0][:, -1])


def wrap(net, **options):
    return mechrl.wrap(net, torch.zeros(1, 4), window=Window(STEPS, **options), env="CartPole-v1")


def padded(items, padding):
    return torch.stack([torch.as_tensor(x) for x in [padding] * STEPS + list(items)][-STEPS:])


def play(agent, observations):
    """The logits at each step, for observations of shape [step, batch, ...]."""
    state, logits = None, []
    for obs in observations:
        output = agent(obs, state)
        state = output.state
        logits.append(output.logits)
    return torch.stack(logits)


def by_hand(net, observations, meddle):
    windows = [padded(observations[: t + 1], 0 * observations[0]) for t in range(len(observations))]
    return torch.stack(
        [
            net(window.transpose(0, 1), lambda x, t=t: meddle(x, t))
            for t, window in enumerate(windows)
        ]
    )


@pytest.mark.parametrize("pad_obs", [0, -1.5, torch.arange(4.0), "first"])
def test_a_recording_equals_a_plain_loop_across_resets(pad_obs):
    net = Mixer()
    agent = wrap(net, pad_obs=pad_obs)
    rollout = mechrl.record(agent, steps=120, sites=["embed", "head"], envs=3, act="sample")
    assert len(rollout.episode.unique()) > 3

    windows = []
    for obs, step in zip(rollout.obs, rollout.step, strict=True):
        if step == 0:
            seen, padding = [], obs if isinstance(pad_obs, str) else torch.zeros(4) + pad_obs
        seen.append(obs)
        windows.append(padded(seen, padding))

    assert_close(rollout["embed"], net.embed(torch.stack(windows)))
    assert_close(rollout["head"], net(torch.stack(windows)))
    assert_close(mechrl.replay(agent, rollout, sites="head")["head"], rollout["head"])
    assert_close(agent(rollout[40:60]).logits, rollout["head"][40:60])


def test_history_holds_executed_actions_rewards_and_the_return_to_go():
    net, seen = Mixer(), []

    def step(history):
        seen.append(history)
        return net(history.obs)

    def make_env():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: 0.5 * len(seen))

    window = Window(STEPS, pad_action=9, pad_reward=-1, target_return=50, pad_return=7)
    agent = mechrl.wrap(net, torch.zeros(1, 4), window=window, step=step)
    seen.clear()
    rollout = mechrl.record(agent, make_env, steps=7, sites=[], envs=1, act="sample")
    actions, rewards = rollout.actions.tolist(), rollout.rewards.float()
    assert actions != agent(rollout).action.tolist()

    for t in range(7):
        agent(rollout[t : t + 1])
        history, to_go = seen[-1], [50 - rewards[:until].sum() for until in range(t + 1)]
        assert_close(history.actions[0], padded([*actions[:t], 9], 9))
        assert_close(history.rewards[0], padded([*rewards[:t], -1.0], -1.0))
        assert_close(history.returns_to_go[0], padded(to_go, 7.0))
        assert_close(history.timesteps[0], padded(range(t + 1), 0))
        assert_close(history.mask[0], padded([True] * (t + 1), False))


def test_dict_observations_survive_a_network_that_scales_them_in_place():
    net, observations = Mixer(), torch.randn(6, 2, 4)
    agent = mechrl.wrap(
        net,
        {"x": torch.zeros(1, 4)},
        window=Window(STEPS),
        step=lambda history: net(history.obs["x"].mul_(2)),
    )
    logits = play(agent, [{"x": obs} for obs in observations])
    assert_close(logits, by_hand(net, 2 * observations, lambda x, t: x))


@pytest.mark.parametrize("carry", [False, True])
def test_an_edit_is_forgotten_unless_carried(carry):
    net, observations, vector = Mixer(), torch.randn(9, 2, 4), torch.randn(WIDTH)
    active = range(2, 4)

    def meddle(x, t):
        slot_steps = range(t - STEPS + 1, t + 1)
        chosen = [t in active or (carry and step in active) for step in slot_steps]
        return x + torch.tensor(chosen)[:, None] * vector

    steered = wrap(net).edited(mechrl.Steer("embed", vector, carry=carry, when=active))
    logits = play(steered, observations)

    assert_close(logits, by_hand(net, observations, meddle))
    changed = (logits != play(wrap(net), observations)).flatten(1).any(1).nonzero().flatten()
    assert changed.tolist() == ([2, 3, 4, 5, 6] if carry else [2, 3])


@pytest.mark.parametrize("as_function", [False, True])
def test_a_carried_edit_of_the_newest_token_follows_it_row_by_row(as_function):
    net, observations, vector = Mixer(), torch.randn(8, 5, 4), torch.randn(WIDTH)

    def add_to_newest(x):
        x[:, -1] += vector

    def meddle(x, t):
        chosen = padded(observations[: t + 1, :, 0] > 0, torch.zeros(5, dtype=torch.bool))
        return x + chosen.T[..., None] * vector

    options = {"carry": True, "when": lambda obs: obs[:, 0] > 0}
    edit = (
        mechrl.Edit("embed", add_to_newest, **options)
        if as_function
        else mechrl.Steer(Site("embed")[-1], vector, **options)
    )
    assert_close(play(wrap(net).edited(edit), observations), by_hand(net, observations, meddle))


def test_a_carried_patch_stands_in_for_another_observation():
    agent, observations, other = wrap(Mixer()), torch.randn(7, 1, 4), torch.randn(1, 4)
    _, cache = agent.run_with_cache(other)
    patched = agent.edited(mechrl.Patch("embed", cache, carry=True, when=range(1)))
    replaced = agent.edited(mechrl.Patch("obs", other, when=range(1)))

    expected = play(agent, [other, *observations[1:]])
    assert_close(play(patched, observations), expected)
    assert_close(play(replaced, observations), expected)


def test_an_active_patch_holds_the_whole_site_even_where_it_changes_nothing():
    agent, observations = wrap(Mixer()), torch.randn(2, 1, 4)
    output, cache = agent.run_with_cache(observations[1], agent(observations[0]).state)
    patched = agent.edited(mechrl.Patch("embed", cache, carry=True))
    assert_close(play(patched, observations)[1], output.logits)


def test_carry_maps_several_tokens_to_a_step_and_tells_each_edit_its_own_step():
    net, observations = Mixer(inputs=2, tokens=2 * STEPS - 1), torch.randn(6, 1, 4)
    agent = mechrl.wrap(
        net,
        torch.zeros(1, 4),
        window=Window(STEPS, tokens_per_step=2),
        step=lambda history: net(history.obs.reshape(-1, 2 * STEPS, 2)[:, :-1]),
    )
    edited = agent.edited(
        mechrl.Edit(
            "embed", lambda x, at: x + at.step[:, None, None], carry=True, when=range(1, 3)
        ),
        mechrl.Steer("embed", torch.tensor(10.0), carry=True, when=range(3, 4)),
    )
    state = None
    for obs in observations[:4]:
        state = edited(obs, state).state

    plain, changed = (
        each.run_with_cache(observations[4], state)[1]["embed"] for each in (agent, edited)
    )
    assert_close((changed - plain)[0, :, 0], torch.tensor([1.0, 0, 2, 0, 10, 0, 0]))


def test_rows_pass_between_plain_and_carrying_agents(tmp_path):
    agent = wrap(Mixer())
    edited = agent.edited(mechrl.Steer("embed", torch.ones(WIDTH), carry=True, when=range(1, 2)))
    rollout = mechrl.record(edited, steps=40, sites="head", path=tmp_path / "run")
    plain = mechrl.replay(agent, rollout, sites="head")

    assert_close(edited(rollout[:]).logits, rollout["head"])
    assert_close(agent(rollout[:]).logits, plain["head"])
    assert_close(mechrl.replay(edited, plain, sites="head")["head"], rollout["head"])
    differs = ~torch.isclose(edited(plain[:]).logits, plain["head"], atol=1e-6).all(1)
    assert torch.equal(differs, rollout.step == 1)


def test_gradients_reach_earlier_steps_through_a_carried_edit():
    net, observations = Mixer(), torch.randn(3, 1, 4, requires_grad=True)
    edited = wrap(net).edited(mechrl.Edit("embed", lambda x: 2 * x, carry=True, when=range(1)))

    def meddle(x, t):
        return x * torch.tensor([2.0 if t == 0 or s == 3 - t else 1 for s in range(4)])[:, None]

    ours, theirs = play(edited, observations), by_hand(net, observations, meddle)
    assert_close(*(torch.autograd.grad(y[-1].sum(), observations) for y in (ours, theirs)))


@pytest.mark.parametrize("site", ["head", "attn.pattern"])
def test_carry_refuses_a_site_without_one_token_axis(site):
    with pytest.raises(ValueError, match="which axis"):
        wrap(Mixer()).edited(mechrl.Ablate(site, carry=True))


def test_a_state_that_lacks_the_last_action_is_refused():
    agent, obs = wrap(Mixer(), pad_action=2), torch.zeros(1, 4)
    state = agent(obs).state
    with pytest.raises(ValueError, match="after_step"):
        agent(obs, state)
    with pytest.raises(ValueError, match="pad_action="):
        agent.after_step(state, torch.tensor([0.5]), torch.zeros(1))
    agent(obs, agent.after_step(state, torch.tensor([1]), torch.zeros(1)))


def test_mistakes_are_named():
    net, obs = Mixer(), np.zeros((1, 4))
    with pytest.raises(ValueError, match="at least 2 steps"):
        Window(1)
    with pytest.raises(ValueError, match="pad_obs must fit"):
        wrap(net, pad_obs=torch.zeros(3))
    with pytest.raises(AttributeError, match="Set pad_action="):
        mechrl.wrap(net, obs, window=Window(STEPS), step=lambda history: history.actions)
    with pytest.raises(ValueError, match="only the present step"):
        mechrl.wrap(net.embed, obs, window=Window(STEPS))
    with pytest.raises(TypeError, match="leave out state="):
        mechrl.wrap(net, obs, window=Window(STEPS), state=torch.zeros(3))
    with pytest.raises(ValueError, match="at most 63"):
        wrap(net).edited(*[mechrl.Ablate("embed", carry=True) for _ in range(64)])
