import pytest
import torch
from captum.attr import LayerAttribution, LayerGradCam
from torch import nn
from torch.nn import functional as F

import mechrl
from mechrl import targets
from mechrl.core.errors import NotApplicableError
from mechrl.saliency import grad_cam, grad_cam_plus_plus, minimal_mask, score_cam
from tests.saliency.support import Valued, assert_agrees, linear_agent, picture_agent
from tests.support.data import noise
from tests.support.networks import NETWORKS, agent_of, observations


def stretched(coarse, size):
    return F.interpolate(coarse, size, mode="bilinear")


@pytest.mark.parametrize("signed", [False, True])
def test_grad_cam_agrees_with_captum_at_the_last_map(signed):
    net = NETWORKS["residual"]()
    obs = observations(net, 3)

    found = grad_cam(agent_of(net), obs, target=targets.value, signed=signed, stretch=True)

    peer = LayerGradCam(lambda x: net(x)[1][:, 0], net.block2)
    coarse = peer.attribute(obs, relu_attributions=not signed)
    assert_agrees(found.maps(), LayerAttribution.interpolate(coarse, (16, 16), "bilinear")[:, 0])
    assert found.settings["layer"] == "block2"


def small_cnn():
    net = nn.Sequential(nn.Conv2d(2, 3, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(27, 1))
    obs = noise(1, 2, 7, 7)
    return net, mechrl.wrap(net, example=obs, outputs=("value",)), obs


def test_grad_cam_plus_plus_equals_the_papers_higher_derivatives():
    net, agent, obs = small_cnn()

    found = grad_cam_plus_plus(agent, obs, target=targets.value, stretch=True)

    maps = net[:2](obs).detach()
    entries, score = maps.flatten().requires_grad_(), torch.zeros(3, 27)
    for entry in range(27):
        derivative = net[3](entries)[0].exp()
        for order in range(3):
            derivative = torch.autograd.grad(derivative, entries, create_graph=True)[0][entry]
            score[order, entry] = derivative.detach()
    first, second, third = score.view(3, 3, 9)
    alpha = second / (2 * second + maps.sum((0, 2, 3))[:, None] * third)
    weights = (alpha * first.relu()).sum(1) / net(obs).detach().exp()
    expected = (weights[..., None, None] * maps).sum(1, keepdim=True).relu()
    assert_agrees(found.maps(), stretched(expected, (7, 7))[:, 0])


def test_score_cam_equals_a_pass_per_channel():
    net, agent, obs = small_cnn()

    found = score_cam(agent, obs, target=targets.value, signed=True, stretch=True)

    with torch.no_grad():
        maps = net[:2](obs).transpose(0, 1)
        shown = torch.stack([(x - x.min()) / (x.max() - x.min()) for x in maps])
        gains = net(obs * stretched(shown, (7, 7))) - net(0 * obs)
    assert_agrees(found.maps(), stretched((gains[..., None, None] * maps).sum(0)[None], (7, 7))[0])


class Spotter(nn.Module):
    """Adds up what is bright, through layers that leave a margin."""

    def __init__(self, arrange):
        super().__init__()
        self.arrange, self.conv1 = arrange, nn.Conv2d(1, 1, 9, stride=2, bias=False)
        self.conv2 = nn.Conv2d(1, 1, 5, padding=1, bias=False)
        for conv in (self.conv1, self.conv2):
            nn.init.zeros_(conv.weight)
            conv.weight.data[0, 0, conv.kernel_size[0] // 2, conv.kernel_size[0] // 2] = 1

    def forward(self, x):
        return self.conv2(self.conv1(self.arrange(x)).relu()).sum((1, 2, 3))


@pytest.mark.parametrize("method", [grad_cam, grad_cam_plus_plus, score_cam])
@pytest.mark.parametrize(
    "arrange", [lambda x: x.permute(0, 3, 1, 2), lambda x: x.transpose(1, 3)], ids=["yx", "xy"]
)
def test_a_cell_is_drawn_where_it_looks(method, arrange):
    obs = torch.zeros(1, 41, 45, 1)
    obs[0, 8, 34] = 1
    agent = mechrl.wrap(Spotter(arrange), example=obs, outputs=("value",))

    def peak(**options):
        return divmod(int(method(agent, obs, target=targets.value, **options).maps().argmax()), 45)

    assert peak() == (8, 34)
    assert peak(stretch=True) != (8, 34)


@pytest.mark.parametrize("method", [grad_cam, grad_cam_plus_plus, score_cam])
def test_a_site_that_is_no_feature_map_is_refused(method):
    with pytest.raises(NotApplicableError, match="feature map"):
        method(agent_of(NETWORKS["cnn"]()), noise(2, 2, 16, 16), site="fc")


@pytest.mark.parametrize("game", ["delete", "keep"])
def test_the_minimal_mask_covers_what_is_read_and_beats_its_shifted_copies(game):
    agent = picture_agent(lambda x: x[:, 0, 4:8, 20:24].mean((1, 2)))
    obs = 1 + noise(2, 1, 32, 32).abs()

    found = minimal_mask(agent, obs, target=targets.value, game=game, fill=0)

    maps = found.maps()
    assert maps[:, 4:8, 20:24].mean() > 0.9
    assert not maps[:, 12:].any()
    assert (found.checks["accounted_for"] > 0.9).all()
    assert (found.checks["shifted"] < 0.2).all()
    assert (found.checks["area"] < 0.06).all()


def test_keeping_needs_one_of_two_backups_and_deleting_needs_both():
    net = Valued(lambda x: 1 - (1 - x[:, 0]) * (1 - 0.9 * x[:, 1]))
    agent = mechrl.wrap(net, example=torch.ones(1, 10), outputs=("logits", "value"))

    keep, delete = (
        minimal_mask(agent, torch.ones(1, 10), target=targets.value, game=game).values[0]
        for game in ("keep", "delete")
    )

    assert (keep > 0.5).nonzero().tolist() == [[0]]
    assert (delete > 0.5).nonzero().tolist() == [[0], [1]]


def test_there_is_no_mask_where_the_fill_changes_nothing():
    agent, _ = linear_agent((5,))
    obs = noise(2, 5)

    found = minimal_mask(agent, obs, target=targets.value, fill=obs[0], steps=5)

    assert found.values.any(1).tolist() == [False, True]
    assert found.checks["accounted_for"].isnan().tolist() == [True, False]
