"""Priorities against closed forms and Captum, in TorchRL's buffers."""

import numpy as np
import pytest
import torch
from captum.attr import InputXGradient
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer

import mechrl
from mechrl import saliency, teams, training
from mechrl.training import priority
from mechrl.training.sampler import _Blocks
from tests.support.networks import Cnn, Recurrent, agent_of, observations

WEIGHTS = torch.tensor([1.0, -2.0, 0.0, 3.0])


def linear_agent(device="cpu"):
    net = nn.Linear(4, 1, bias=False)
    net.weight.data = WEIGHTS[None].clone()
    return mechrl.wrap(net.to(device), torch.zeros(1, 4), outputs="q")


def expected(obs):
    sizes = (obs * WEIGHTS).abs().sum(-1)
    return 0.1 + 0.9 * sizes / sizes.mean()


def buffer_of(data, alpha=1.0, beta=1.0, ndim=1, **options):
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(data.numel(), ndim=ndim),
        sampler=training.PortableSampler(data.numel(), alpha, beta),
        generator=torch.Generator().manual_seed(0),
        **options,
    )
    return buffer, buffer.extend(data)


def rows(*shape):
    return TensorDict(observation=torch.randn(*shape, 4), batch_size=shape)


def held(buffer, count):
    return buffer.sampler._sum_tree[torch.arange(count)]


def test_the_buffer_draws_and_weights_rows_by_their_attribution():
    data = rows(20)
    buffer, _ = buffer_of(data, alpha=0.6, beta=0.4)
    training.Priorities(linear_agent()).update(buffer)

    batch, mass = buffer.sample(40_000), expected(data["observation"]) ** 0.6
    assert_close(batch["index"].bincount() / 40_000, mass / mass.sum(), atol=0.005, rtol=0)
    assert_close(batch["priority_weight"], (mass / mass.min())[batch["index"]] ** -0.4)


def test_sizes_match_captum_on_pictures():
    net = Cnn()
    agent, obs = agent_of(net), observations(net, 5)
    theirs = InputXGradient(lambda x: agent(x).value).attribute(obs.float().requires_grad_())
    assert_close(training.Priorities(agent).sizes(obs), theirs.detach().abs().flatten(1).sum(1))


def test_a_sampled_batch_changes_only_its_own_rows():
    buffer, _ = buffer_of(data := rows(50))
    batch = buffer.sample(10)
    training.Priorities(linear_agent()).update(buffer, batch)

    wanted, drawn = torch.ones(50), batch["index"].unique()
    wanted[drawn] = expected(data["observation"][drawn])
    assert_close(held(buffer, 50), wanted)


def test_a_large_buffer_is_read_in_parts_with_one_mean(monkeypatch):
    monkeypatch.setattr(priority, "ENTRIES_AT_ONCE", 64)
    buffer, _ = buffer_of(data := rows(50))
    training.Priorities(linear_agent()).update(buffer)
    assert_close(held(buffer, 50), expected(data["observation"]))


@pytest.mark.parametrize("given_rows", ["none", "indices", "batch"])
def test_a_storage_with_two_axes_gets_each_priority_in_its_place(given_rows):
    buffer, index = buffer_of(data := rows(3, 5), ndim=2)
    chosen = {"none": None, "indices": index, "batch": buffer.sample(500)}[given_rows]
    training.Priorities(linear_agent()).update(buffer, chosen)

    batch, everything = buffer.sample(100), (data["observation"] * WEIGHTS).abs().sum(-1)
    own = 0.1 + 0.9 * (batch["observation"] * WEIGHTS).abs().sum(-1) / everything.mean()
    assert_close(batch["priority_weight"], expected(data["observation"]).min() / own)


def test_a_trajectory_gets_the_mean_of_its_steps_after_the_buffers_transform():
    def doubled_first_entry(batch):
        return batch.set("observation", batch["observation"] * torch.tensor([2, 1, 1, 1]))

    buffer, _ = buffer_of(data := rows(6, 5), transform=doubled_first_entry)
    training.Priorities(linear_agent()).update(buffer, buffer.sample(200))
    assert_close(held(buffer, 6), expected(doubled_first_entry(data)["observation"]).mean(1))


def test_priorities_keep_their_scale_while_values_grow():
    agent, obs = linear_agent(), torch.randn(2048, 4)
    priorities = training.Priorities(agent)
    first = priorities(obs)
    agent.module.weight.data *= 1000
    later = [priorities(obs) for _ in range(8)]
    assert_close(later[-1], first, atol=0, rtol=0.01)
    assert_close(priorities(obs[:1]), first[:1], atol=0, rtol=0.01)


def test_the_control_deals_the_same_priorities_to_other_rows():
    obs = torch.randn(2000, 4)
    shuffled = training.Priorities(linear_agent(), shuffled=True)(obs)
    assert_close(shuffled.sort().values, expected(obs).sort().values)
    assert abs(np.corrcoef(shuffled, expected(obs))[0, 1]) < 0.07


def test_the_control_is_one_when_rows_come_one_at_a_time():
    obs, control = torch.randn(200, 4), training.Priorities(linear_agent(), shuffled=True)
    dealt = torch.cat([control(row[None]) for row in obs])
    assert abs(np.corrcoef(dealt, expected(obs))[0, 1]) < 0.3
    assert float(dealt.std() / expected(obs).std()) == pytest.approx(1, rel=0.4)


def test_a_plain_buffers_rows_are_found_by_its_info():
    buffer = ReplayBuffer(storage=LazyTensorStorage(9), sampler=training.PortableSampler(9, 1, 1))
    buffer.extend(data := rows(9))
    (batch, info), priorities = buffer.sample(4, True), training.Priorities(linear_agent())
    with pytest.raises(ValueError, match="return_info=True"):
        priorities.update(buffer, batch)
    priorities.update(buffer, info)
    index = info["index"].unique()
    assert_close(held(buffer, 9)[index], expected(data["observation"][index]))


def test_entries_and_methods_can_be_chosen():
    obs, agent = torch.randn(5, 4), linear_agent()
    some = training.Priorities(agent, of=mechrl.Site("obs")[:2])
    assert_close(some.sizes(obs), (obs * WEIGHTS)[:, :2].abs().sum(1))
    assert_close(
        training.Priorities(agent, method=saliency.gradient).sizes(obs), torch.full((5,), 6.0)
    )


def test_an_input_that_is_never_read_gives_equal_priorities_and_says_so():
    unread = training.Priorities(linear_agent(), of=mechrl.Site("obs")[2])
    with pytest.warns(UserWarning, match="zero in every row"):
        assert unread(torch.randn(5, 4)).tolist() == [1] * 5


def test_each_teammate_counts_with_its_own_inputs():
    judge, actor, game = nn.Linear(54, 1), nn.Linear(18, 5), "mpe/simple_spread-v4"
    seen = torch.randn(8, 3, 18)
    shares = (seen * judge.weight.detach().view(3, 18)).abs().sum(-1)
    obs = {f"agent_{n}": seen[:, n] for n in range(3)}
    team = teams.wrap(actor, teams.Value(judge), env=game)
    buffer, _ = buffer_of(TensorDict({("agents", "observation"): seen}, batch_size=8))

    training.Priorities(team, of=["agent_0", "agent_2"]).update(buffer)

    two = shares[:, 0] + shares[:, 2]
    assert_close(held(buffer, 8), 0.1 + 0.9 * two / two.mean())
    critic = team.critic()
    assert_close(training.Priorities(critic, of="agent_1").sizes(critic.tree(obs)), shares[:, 1])
    shows = {"agent_1": {"state": range(18, 36)}}
    central = teams.wrap(actor, teams.Value(judge, reads=["state"]), env=game, shows=shows)
    found = training.Priorities(central, of="agent_1").sizes(obs | {"state": seen.flatten(1)})
    assert_close(found, shares[:, 1])
    alone = training.Priorities(teams.wrap(actor, env=game, outputs="q")).sizes(obs)
    assert_close(alone, (seen * actor.weight.detach()[actor(seen).argmax(-1)]).abs().sum((1, 2)))


def test_a_recurrent_agent_needs_its_state():
    net = Recurrent(nn.GRUCell)
    agent, obs = agent_of(net), observations(net, 6)
    state = agent(obs.flip(0)).state
    buffer, _ = buffer_of(TensorDict(observation=obs, row=torch.arange(6), batch_size=6))
    with pytest.raises(ValueError, match=r"recurrent state.*read="):
        training.Priorities(agent).update(buffer)

    inputs = mechrl.Inputs(obs, state)
    training.Priorities(agent, read=lambda batch: inputs[batch["row"]]).update(buffer)
    assert_close(held(buffer, 6), training.Priorities(agent)(obs, state))


def test_an_update_leaves_training_alone():
    agent, (buffer, _) = linear_agent(), buffer_of(rows(10))
    agent.module.train()
    before = torch.get_rng_state()
    with torch.no_grad():
        training.Priorities(agent, shuffled=True).update(buffer)
    assert torch.equal(torch.get_rng_state(), before)
    assert agent.module.weight.grad is None
    assert agent.module.training


def test_bad_input_is_refused_with_a_remedy():
    agent = linear_agent()
    priorities, uniform = (
        training.Priorities(agent),
        TensorDictReplayBuffer(storage=LazyTensorStorage(5)),
    )
    buffer, _ = buffer_of(TensorDict(pixels=torch.randn(5, 4), batch_size=5))
    broken, _ = buffer_of(rows(5).apply(lambda x: x * torch.nan))
    for mistake, message in [
        (lambda: priorities.update(uniform), "does not sample by priority"),
        (lambda: priorities.update(buffer), "no 'observation'.*read="),
        (lambda: priorities.update(buffer, rows(5)), "no 'index'"),
        (lambda: priorities.update(buffer, torch.rand(5)), "batch or its indices"),
        (lambda: priorities.update(broken), "NaN"),
        (lambda: training.Priorities(agent.module), "mechrl.wrap"),
        (lambda: training.Priorities(agent, floor=0), "floor must be above 0"),
        (lambda: training.Priorities(agent, of="agent_0"), "No input is named"),
        (lambda: training.Priorities(agent, method="lrp"), "is a function"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            mistake()


@given(size=st.integers(1, 3000), seed=st.integers(0, 99))
def test_the_samplers_trees_equal_plain_sums_and_minima(size, seed):
    generator = np.random.default_rng(seed)
    values = generator.integers(1, 9, size).astype(float)
    sums, minima = (
        _Blocks(size, np.add, 0, torch.float),
        _Blocks(size, np.minimum, np.inf, torch.float),
    )
    for index in (np.arange(size), generator.integers(size, size=5)):
        values[index] += 1
        sums[index] = minima[index] = values[index]
    start, stop = np.sort(generator.choice(size + 1, 2, replace=False))
    assert sums.query(start, stop) == values[start:stop].sum()
    assert minima.query(start, stop) == values[start:stop].min()
    mass = np.append(generator.integers(values.sum(), size=50), values.sum())
    assert (sums.scan_lower_bound(mass) == values.cumsum().searchsorted(mass)).all()


def test_the_sampler_is_saved_with_its_buffer(tmp_path):
    (buffer, _), (other, _) = buffer_of(rows(300)), buffer_of(rows(300))
    training.Priorities(linear_agent()).update(buffer)
    buffer.dumps(tmp_path)
    other.loads(tmp_path)
    assert_close(held(other, 300), held(buffer, 300))
    assert other.sampler._sum_tree.query(0, 300) == pytest.approx(300, rel=1e-4)


@pytest.mark.device
def test_an_agent_on_another_device_gives_the_same_priorities(device):
    buffer, _ = buffer_of(data := rows(10))
    training.Priorities(linear_agent(device)).update(buffer)
    assert_close(held(buffer, 10), expected(data["observation"]))
