import numpy as np
import pytest
import torch
from captum.attr import FeatureAblation, Occlusion
from scipy.ndimage import gaussian_filter
from scipy.special import softmax
from scipy.stats import entropy
from torch import nn

import mechrl
from mechrl import targets
from mechrl.core.errors import NotApplicableError
from mechrl.saliency.perturbation.objects import object_masking
from mechrl.saliency.perturbation.random_masks import rise
from mechrl.saliency.perturbation.spots import blur, sarfa
from mechrl.saliency.perturbation.windows import occlusion
from tests.saliency.support import assert_agrees, linear_agent, picture_agent
from tests.support.data import noise
from tests.support.networks import NETWORKS, agent_of, observations


@pytest.mark.parametrize(
    ("window", "stride", "fill"), [(4, 4, 0.0), (5, 3, 0.5), ((3, 16), (2, 16), -1.0)]
)
@pytest.mark.parametrize("by_channel", [False, True])
def test_occlusion_agrees_with_captum(window, stride, fill, by_channel):
    net = NETWORKS["cnn"]().eval()
    obs = observations(net, 3)
    options = {"window": window, "stride": stride, "fill": fill, "by_channel": by_channel}

    found = occlusion(agent_of(net), obs, target=targets.value, **options)

    depth = 1 if by_channel else 2
    shape, strides = ((depth, *np.broadcast_to(x, 2).tolist()) for x in (window, stride))
    peer = Occlusion(lambda x: net(x)[1][:, 0])
    assert_agrees(found.values, peer.attribute(obs, shape, strides, baselines=fill))


def test_occlusion_of_a_linear_agent_is_weight_times_change():
    agent, weight = linear_agent((5,))
    obs, fill = noise(4, 5), noise(5, seed=1)

    found = occlusion(agent, obs, target=targets.value, fill=fill)

    torch.testing.assert_close(found.values, weight * (obs - fill))


def test_the_default_target_stays_with_the_real_action():
    agent = mechrl.wrap(nn.Identity(), example=torch.zeros(1, 2))

    found = occlusion(agent, torch.tensor([[3.0, 1.0]]))

    logits = torch.tensor([[3.0, 1], [0, 1], [3, 0]]).log_softmax(1)[:, 0]
    torch.testing.assert_close(found.values[0], logits[0] - logits[1:])


def test_object_masking_agrees_with_captum_and_marks_absent_objects():
    net = NETWORKS["cnn"]().eval()
    obs = observations(net, 2)
    ball = torch.tensor([[9.0, 9, 12, 14], [torch.nan] * 4])
    objects = {"bat": (0, 2, 6, 4), "ball": ball}

    found = object_masking(agent_of(net), obs, target=targets.value, objects=objects, fill=0.0)

    groups = torch.zeros(obs.shape, dtype=torch.long)
    groups[:, :, :6, 2:4], groups[0, :, 9:12, 9:14] = 1, 2
    expected = FeatureAblation(lambda x: net(x)[1][:, 0]).attribute(obs, feature_mask=groups)
    assert_agrees(found.values, expected * (groups > 0))
    assert_agrees(found.objects["bat"], expected[:, 0, 0, 2])
    assert found.objects["ball"].isnan().tolist() == [False, True]


def test_the_background_fill_hides_an_object_and_nothing_else():
    agent, weight = linear_agent((2, 32, 32))
    obs = torch.full((1, 2, 32, 32), 87.0)
    obs[0, :, 1, 1] = 200
    objects = {"ball": (0, 0, 3, 3), "court": (4, 4, 8, 8)}

    found = object_masking(agent, obs, target=targets.value, objects=objects).objects

    assert_agrees(found["ball"][0], 113 * weight[:, 1, 1].sum())
    assert found["court"] == 0


def spots_by_hand(net, frame, radius, stride):
    """The outputs under each of the paper's masks, made with SciPy."""
    blurred = gaussian_filter(frame, (0, 0.6 * radius, 0.6 * radius))
    ys, xs = np.indices(frame.shape[1:])
    for y in range(0, frame.shape[1], stride):
        for x in range(0, frame.shape[2], stride):
            mask = gaussian_filter(((ys - y) ** 2 + (xs - x) ** 2 <= 1).astype(float), radius)
            mask /= mask.max()
            with torch.no_grad():
                yield net(torch.tensor(frame * (1 - mask) + blurred * mask).float()[None])


@pytest.mark.parametrize("radius", [1, 5])
def test_blur_equals_the_papers_recipe_for_actor_and_critic(radius):
    net = NETWORKS["residual"]()
    agent, obs = agent_of(net), observations(net, 2)

    actor = blur(agent, obs, radius=radius, stride=3)
    critic = blur(agent, obs, target=targets.value, radius=radius, stride=3)

    outputs = list(spots_by_hand(net, obs[1].numpy(), radius, 3))
    for head, found in enumerate((actor, critic)):
        changes = torch.cat([each[head] for each in outputs]) - net(obs[1:])[head].detach()
        assert_agrees(found.maps()[1, ::3, ::3].flatten(), changes.square().sum(1) / 2)


def test_sarfa_equals_the_papers_formula():
    net = nn.Sequential(nn.Conv2d(2, 3, 5, stride=3), nn.Tanh(), nn.Flatten(), nn.Linear(300, 4))
    net[3].weight.data *= 20
    obs = noise(1, 2, 32, 32)

    found = sarfa(mechrl.wrap(net, example=obs), obs, radius=2, stride=3)

    before, expected = net(obs)[0].detach().numpy(), []
    chosen = before.argmax()
    for logits in spots_by_hand(net, obs[0].numpy(), 2, 3):
        after = logits[0].numpy()
        drop = max(softmax(before)[chosen] - softmax(after)[chosen], 0)
        k = 1 / (1 + entropy(*(softmax(np.delete(x, chosen)) for x in (after, before))))
        expected.append(2 * k * drop / (k + drop))
    assert 0 == min(expected) < max(expected)
    assert_agrees(found.maps()[0, ::3, ::3].flatten(), torch.tensor(expected))


def test_rise_of_a_linear_agent_tends_to_weight_times_input():
    agent, weight = linear_agent((6,))
    obs = noise(3, 6)

    found = rise(agent, obs, target=lambda out: out.value + 100, masks=20_000, keep=0.3)

    assert_agrees(found.values, weight * obs, tolerance=0.05)


def test_rise_finds_two_places_that_back_each_other_up_and_occlusion_does_not():
    agent = picture_agent(lambda x: torch.maximum(x[:, 0, 6, 6], x[:, 0, 25, 20]))
    obs = torch.ones(1, 1, 32, 32)

    found = rise(agent, obs, target=targets.value, fill=0).maps()[0]

    assert min(found[6, 6], found[25, 20]) > 5 * found[:12, 18:].abs().max()
    assert not occlusion(agent, obs, target=targets.value, window=4).values.any()


@pytest.mark.parametrize("method", [occlusion, blur, rise])
def test_a_target_that_ignores_the_picture_gets_nothing(method):
    agent = picture_agent(lambda x: 0 * x.sum((1, 2, 3)) + 3)

    assert not method(agent, noise(2, 1, 32, 32), target=targets.value).values.any()


def test_rise_depends_on_its_seed_alone():
    agent, obs = agent_of(NETWORKS["cnn"]()), noise(3, 2, 16, 16)
    state = torch.get_rng_state()

    first, other = (rise(agent, obs, masks=50, seed=seed).values for seed in (0, 1))

    torch.testing.assert_close(rise(agent, obs[2:], masks=50).values, first[2:])
    assert not torch.allclose(first, other)
    assert torch.equal(state, torch.get_rng_state())


class Coded(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.table = read, nn.Embedding(4, 2)

    def forward(self, x):
        return self.table(self.read(x)).sum((1, 2))


@pytest.mark.parametrize(
    ("read", "dtype"),
    [(lambda x: x, torch.long), (torch.Tensor.long, torch.uint8), (torch.Tensor.long, torch.float)],
)
def test_codes_are_swapped_whole_and_never_blended(read, dtype):
    net = Coded(read)
    obs = torch.randint(4, (2, 20, 20)).to(dtype)
    agent = mechrl.wrap(net, example=obs)

    found = occlusion(agent, obs, target=lambda out: out.logits[:, 0], fill=1)

    table = net.table.weight.detach()[:, 0]
    assert_agrees(found.values, table[obs.long()] - table[1])
    assert rise(agent, obs, masks=10).values.any()
    for refused in (lambda: blur(agent, obs), lambda: occlusion(agent, obs, fill=0.5)):
        with pytest.raises(NotApplicableError, match="codes"):
            refused()


def test_pixels_are_not_taken_for_codes_where_the_network_is_flat():
    agent = picture_agent(lambda x: (x.float() - 100).relu().sum((1, 2, 3)), torch.uint8)
    dark = torch.zeros(1, 1, 32, 32, dtype=torch.uint8)

    assert not blur(agent, dark).values.any()
    assert blur(agent, torch.randint_like(dark, 255)).values.any()


def test_a_network_that_scales_only_integers_is_never_given_floats():
    agent = picture_agent(
        lambda x: (x / 255 if x.dtype == torch.uint8 else x).sum((1, 2, 3)), torch.uint8
    )
    obs = torch.full((1, 1, 32, 32), 51, dtype=torch.uint8)

    found = occlusion(agent, obs, target=targets.value, window=2)

    assert_agrees(found.values, torch.full(obs.shape, 0.8))


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (occlusion, {"window": 17}, "must fit"),
        (occlusion, {"window": 2, "stride": 3}, "no gaps"),
        (occlusion, {"window": (2, 4, 4)}, "a height and a width"),
        (occlusion, {"window": 0}, "at least 1"),
        (occlusion, {"fill": "blurr"}, "Did you mean 'blur'"),
        (occlusion, {"fill": torch.zeros(3)}, "fill= must be"),
        (occlusion, {"fill": float("nan")}, "NaN"),
        (occlusion, {"part": "image"}, "No part is named"),
        (occlusion, {"axes": (1, 3)}, "two axes"),
        (blur, {"radius": -1}, "above 0"),
        (rise, {"keep": 1}, "keep"),
        (sarfa, {"target": targets.value}, "chosen action"),
        (object_masking, {}, "where the objects are"),
        (object_masking, {"objects": {"ball": (100, 50, 104, 52)}}, "covers no pixel"),
        (object_masking, {"objects": {"ball": (1, 2)}}, "4 numbers"),
    ],
)
def test_bad_options_are_named(method, options, message):
    with pytest.raises(ValueError, match=message):
        method(agent_of(NETWORKS["cnn"]()), noise(2, 2, 16, 16), **options)
