import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import Clamp, Direction, Project, Site, Steer, Write
from tests.support.data import noise
from tests.support.networks import NETWORKS, agent_of
from tests.support.planted import pointer_agent

PICTURES = noise(5, 2, 5, 5)


@pytest.fixture
def conv():
    """Its map "0" has as many channels as rows and columns, so a wrong axis would still fit."""
    net = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten(), nn.Linear(27, 2))
    return mechrl.wrap(net, example=PICTURES)


def read(agent, obs, *edits):
    return agent.edited(*edits).run_with_cache(obs, sites="0")[1]["0"]


@given(st.integers(0, 1000), st.integers(1, 7), st.booleans())
def test_projecting_out_leaves_the_least_squares_residual(seed, rank, to_mean):
    both = torch.randn(20 + rank, 8, generator=torch.Generator().manual_seed(seed)) + 1
    x, vectors = both[:20], both[20:]
    centred = x - x.mean(0) * to_mean
    fitted = torch.linalg.lstsq(vectors.T.double(), centred.T.double()).solution.T.float() @ vectors
    edit = Project(Direction("0", vectors), x if to_mean else None)
    assert_close(read(pointer_agent(), x, edit), x - fitted, atol=1e-4, rtol=0)


def test_clamps_set_one_coordinate_and_compose_in_order():
    agent, x = pointer_agent(), noise(6, 8)
    along = Direction.along("0", torch.eye(8)[2] * 7, spread=3.0)
    held, added = x.clone(), x.clone()
    held[:, 2], added[:, 2] = 1.5, 4.5
    assert_close(read(agent, x, Clamp(along, 1.5)), held)
    assert_close(read(agent, x, Clamp(Site("0")[2], 1.5)), held)
    assert_close(read(agent, x, Steer(along), Clamp(along, 1.5)), held)
    assert_close(read(agent, x, Clamp(along, 1.5), Steer(along)), added)
    sometimes = Clamp(along, 1.5, when=lambda obs: obs[:, 0] > 0)
    assert_close(read(agent, x, sometimes), torch.where(x[:, :1] > 0, held, x))


def test_a_direction_over_channels_is_held_at_every_position(conv):
    plain, channel = read(conv, PICTURES), Direction.along("0", torch.eye(3)[1])
    for mean, held in [
        (None, 0.0),
        (plain, plain[:, 1].mean(0)),
        (plain.mean((2, 3)), plain[:, 1].mean()),
    ]:
        expected = plain.clone()
        expected[:, 1] = held
        assert_close(read(conv, PICTURES, Project(channel, mean)), expected)


def test_a_write_changes_one_position(conv):
    one, every, added = (read(conv, PICTURES) for _ in range(3))
    one[:, 1, 0, 2], every[:, :, 0, 2] = 5.5, torch.arange(3.0)
    added[:, 1, 0, 2] += 2
    assert_close(read(conv, PICTURES, Write("0", 5.5, at=(0, 2), channel=1)), one)
    assert_close(read(conv, PICTURES, Write("0", torch.arange(3.0), at=(0, 2))), every)
    channel = Direction.along("0", torch.eye(3)[1], spread=2.0)
    assert_close(read(conv, PICTURES, Steer(Site("0")[:, 0, 2], channel)), added)


@pytest.mark.parametrize("make", [Project, lambda along, carry: Clamp(along, 2.0, carry=carry)])
def test_memory_is_changed_only_with_carry(make):
    agent, obs = agent_of(NETWORKS["lstm"]()), noise(3, 4)
    along, plain = Direction.along("memory", noise(6)), agent(obs)
    passing, carried = (agent.edited(make(along, carry=carry))(obs) for carry in (False, True))
    assert_close(passing.state, plain.state, rtol=0, atol=0)
    assert_close(passing.logits, carried.logits)
    assert not torch.allclose(carried.state[0], plain.state[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Project(Direction.along("0", noise(4))), r"needs the shape \(3, 3, 3\)"),
        (lambda: Project(Direction.along("0", noise(3)), noise(9)), "needs mean= to be a row"),
        (lambda: Project(noise(3)), "takes a Direction"),
        (lambda: Clamp(Direction.along("0", noise(3)), noise(3)), "needs one number"),
        (lambda: Write("0", 1.0, at=2), "an index in at= for each axis"),
        (lambda: Write("0", 1.0, at=(0, 3)), "does not fit a site of shape"),
    ],
)
def test_an_edit_that_does_not_fit_is_refused_at_once(conv, make, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        conv.edited(make())
