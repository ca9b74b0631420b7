import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mechrl
from mechrl import Ablate, Direction, Edit, Patch, Site, Steer
from tests.support.networks import Cnn, Mlp, agent_of, observations


def site_after(agent, obs, site, *edits):
    return agent.edited(*edits).run_with_cache(obs, sites=site)[1][site]


@pytest.fixture
def cnn():
    net = Cnn()
    return agent_of(net), observations(net, 4)


@pytest.fixture
def mlp():
    net = Mlp()
    return agent_of(net), observations(net, 6)


def test_a_bare_vector_is_added_as_it_is_and_a_direction_in_spreads(mlp):
    vector, plain = torch.randn(8), site_after(*mlp, "fc1")
    assert_close(site_after(*mlp, "fc1", Steer("fc1", vector, strength=2.0)), plain + 2 * vector)
    direction = Direction.along("fc1", vector, spread=3.0)
    for edit in (Steer(direction, strength=2.0), Steer("fc1", direction, 2.0)):
        assert_close(site_after(*mlp, "fc1", edit), plain + 6 * vector / vector.norm())


def test_a_value_per_channel_goes_along_channels_even_when_a_map_is_as_wide():
    net = torch.nn.Sequential(torch.nn.Conv2d(1, 3, 1), torch.nn.Flatten())
    obs, values = torch.zeros(2, 1, 3, 3), torch.tensor([1.0, 2.0, 3.0])
    held = site_after(mechrl.wrap(net, example=obs), obs, "0", Ablate("0", values))
    assert_close(held, values.view(3, 1, 1).expand(2, 3, 3, 3))


@pytest.mark.parametrize(
    "index", [2, [0, 3], slice(1, 3), (slice(None), 1, 2), ([0, 1], 0, [2, 3])]
)
def test_a_narrowed_site_changes_only_its_part(cnn, index):
    plain = site_after(*cnn, "conv2")
    source = torch.randn(plain.shape)
    expected = plain.clone()
    for row in range(len(plain)):
        expected[row][index] = source[row][index]
    site = Site("conv2")[index]
    assert_close(site_after(*cnn, "conv2", Patch(site, source)), expected)
    assert_close(site_after(*cnn, "conv2", Patch(site, site.select(source))), expected)
    assert_close(site_after(*cnn, "conv2", Patch(site, source[:1]))[0], expected[0])


def test_patching_a_whole_layer_gives_the_other_runs_output(cnn):
    agent, obs = cnn
    other, cache = agent.run_with_cache(obs.flip(0))
    assert_close(agent.edited(Patch("conv2", cache))(obs).logits, other.logits)


def test_a_patch_with_rows_refuses_a_batch_of_another_size(mlp):
    agent, obs = mlp
    with pytest.raises(ValueError, match="holds 3 rows"):
        agent.edited(Patch("fc1", torch.zeros(3, 8)))(obs)


def test_edits_at_one_site_apply_in_order_and_leave_the_agent_alone(mlp):
    agent, _ = mlp
    assert (site_after(*mlp, "fc1", Ablate("fc1", 2.0), Edit("fc1", lambda x: x * 3)) == 6).all()
    assert agent.edits == ()


def test_a_default_argument_is_not_mistaken_for_the_context(mlp):
    assert (site_after(*mlp, "fc1", Edit("fc1", lambda x, level=5: x * 0 + level)) == 5).all()


def test_the_context_gives_each_rows_unedited_output(mlp):
    agent, obs = mlp
    restore = Edit("actor", lambda x, context: context.baseline.logits)
    assert_close(agent.edited(Ablate("fc1"), restore)(obs).logits, agent(obs).logits)


def test_steering_pixels_keeps_fractions():
    class Pixels(Mlp):
        def forward(self, x):
            return super().forward(x / 255)

    obs = torch.full((2, 4), 255, dtype=torch.uint8)
    agent = mechrl.wrap(Pixels(), example=obs, outputs=("logits", "value"))
    assert (site_after(agent, obs, "obs", Steer("obs", torch.ones(4), 0.5)) == 255.5).all()
    assert (site_after(agent, obs, "obs", Ablate("obs", 87.5)) == 87.5).all()


def test_when_picks_rows_by_step_by_observation_and_by_activation(mlp):
    agent, obs = mlp
    inputs = mechrl.Inputs(obs, step=torch.arange(6))
    later = site_after(agent, obs, "act2")[:, 0]
    cases = [
        (range(2, 4), torch.tensor([0, 0, 1, 1, 0, 0]).bool()),
        (lambda obs: obs[:, 0] > 0, obs[:, 0] > 0),
        (mechrl.Condition(Site("act2")[0], lambda x: x > later.median()), later > later.median()),
    ]
    for when, expected in cases:
        ablated = (site_after(agent, inputs, "fc1", Ablate("fc1", when=when)) == 0).all(1)
        assert torch.equal(ablated, expected)
        assert 0 < expected.sum() < 6


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda: Ablate("fc_1"), "Did you mean 'fc1'"),
        (lambda: Ablate(Site("fc1")[8]), r"does not fit a site of shape \(8,\)"),
        (lambda: Steer("fc1", torch.zeros(7)), r"needs values of shape \(8,\)"),
        (lambda: Edit("fc1", lambda x: x.mean(0)), r"must return a tensor of shape \(6, 8\)"),
        (lambda: Ablate("fc1", when=range(3)), "bare observations do not have"),
        (lambda: Ablate("fc1", when=lambda obs: obs[:, 0]), "one boolean for each"),
        (lambda: Direction.along("fc1", torch.zeros(8)), "non-zero"),
    ],
)
def test_a_bad_edit_names_its_cause(mlp, edit, message):
    agent, obs = mlp
    with pytest.raises((ValueError, IndexError), match=message):
        agent.edited(edit())(obs)


@given(rank=st.integers(1, 4), seed=st.integers(0, 1000))
def test_a_direction_is_orthonormal_and_keeps_its_first_vectors_heading(rank, seed):
    vectors = torch.randn(rank, 2, 5, generator=torch.Generator().manual_seed(seed))
    direction = Direction("site", vectors)
    assert_close(direction.coordinates(direction.basis), torch.eye(rank))
    assert_close(direction.basis[0], vectors[0] / vectors[0].norm())
    assert_close(direction.coordinates(vectors).norm(dim=1), vectors.flatten(1).norm(dim=1))
