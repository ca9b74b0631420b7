import pytest
import torch
from captum import attr
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mechrl
from mechrl import targets
from mechrl.core.errors import NotApplicableError
from mechrl.engine import kinks, paths
from mechrl.engine.gradients import value_and_gradient
from mechrl.saliency.gradients import gradient, input_x_gradient, integrated_gradients, smoothgrad
from mechrl.saliency.question import Question
from tests.saliency.support import assert_agrees, linear_agent, picture_agent
from tests.support.data import noise
from tests.support.networks import NETWORKS, agent_of, observations, situations

METHODS = [gradient, input_x_gradient, integrated_gradients, smoothgrad]
MIDPOINT = {"method": "riemann_middle", "n_steps": 7}
pytestmark = pytest.mark.filterwarnings("ignore:Input Tensor . did not already require")


@pytest.fixture
def hooked_points(monkeypatch):
    """Counts the points that took a full pass."""
    counts, at = [], Question.at
    monkeypatch.setattr(Question, "at", lambda *args: counts.append(len(args[2])) or at(*args))
    return counts


@pytest.mark.parametrize("kind", ["mlp", "cnn", "residual", "time_major_encoder"])
@pytest.mark.parametrize("rows", [1, 3])
def test_agreement_with_captum(kind, rows, hooked_points):
    net = NETWORKS[kind]().eval()
    agent, obs = agent_of(net), observations(net, rows)
    start, actions = observations(net, 1, seed=1), net(obs)[0].argmax(1)

    def policy(x):
        return net(x)[0].log_softmax(1)

    expected = attr.Saliency(policy).attribute(obs.clone(), actions, abs=False)
    assert_agrees(gradient(agent, obs).values, expected)
    expected = attr.InputXGradient(policy).attribute(obs.clone(), actions)
    assert_agrees(input_x_gradient(agent, obs).values, expected)
    found = integrated_gradients(agent, obs, baseline=start[0], steps=7)
    expected, error = attr.IntegratedGradients(policy).attribute(
        obs, start, actions, return_convergence_delta=True, **MIDPOINT
    )
    assert_agrees(found.values, expected)
    torch.testing.assert_close(found.error, error.float())
    assert rows == 1 or sum(hooked_points) < 7


def test_smoothgrad_agrees_with_captum_on_the_same_noise():
    net = NETWORKS["cnn"]().eval()
    obs = observations(net, 1)

    found = smoothgrad(agent_of(net), obs, target=targets.value, samples=8, std=0.4, seed=3)

    torch.manual_seed(3)
    peer = attr.NoiseTunnel(attr.Saliency(lambda x: net(x)[1][:, 0]))
    assert_agrees(found.values, peer.attribute(obs, nt_samples=8, stdevs=0.4, abs=False))


@pytest.mark.parametrize("options", [{"noise": 0.2}, {"std": noise(2, 16, 16).abs()}])
def test_smoothgrad_of_several_rows_takes_a_shortcut_to_the_same_maps(options, hooked_points):
    net = NETWORKS["cnn"]()
    agent, obs = agent_of(net), observations(net, 3)

    found = smoothgrad(agent, obs, samples=9, **options).values

    assert sum(hooked_points) < 9
    alone = [smoothgrad(agent, row, samples=9, **options).values for row in obs.split(1)]
    assert_agrees(found, torch.cat(alone))


def test_smoothgrad_of_a_kink_is_the_normal_distribution_at_the_rows_own_scale():
    agent = picture_agent(lambda x: x[:, 0, 0, 0].relu())
    obs = torch.zeros(2, 1, 32, 32)
    obs[:, 0, 0, 0], obs[:, 0, 1, 1] = 1.0, torch.tensor([10.0, 20.0])

    found = smoothgrad(agent, obs, target=targets.value, samples=2000, noise=0.1).values

    assert_agrees(found[:, 0, 0, 0], torch.special.ndtr(torch.tensor([1, 0.5])), tolerance=0.03)
    assert not found[:, 0, 1:].any()


@pytest.mark.parametrize("kind", ["gru_cell", "lstm"])
def test_integrated_gradients_split_between_observation_and_memory(kind, hooked_points):
    agent = agent_of(NETWORKS[kind]())
    inputs = situations(agent, 3)

    found = integrated_gradients(agent, inputs, target=targets.value, state_baseline="initial")

    blank = agent(torch.zeros(3, 4)).value
    torch.testing.assert_close(found.total, agent(inputs).value - blank, atol=1e-4, rtol=0)
    assert found.relative_error < 1e-3 < found.total.sub(found.values.sum(1)).abs().max()
    assert sum(hooked_points) < 50


def test_integrated_gradients_at_a_site_agree_with_captum():
    net = NETWORKS["residual"]()
    obs = observations(net, 3)

    found = integrated_gradients(agent_of(net), obs, target=targets.value, site="block1", steps=7)

    peer = attr.LayerIntegratedGradients(lambda x: net(x)[1][:, 0], net.block1)
    assert_agrees(found.values, peer.attribute(obs, **MIDPOINT))


@pytest.mark.parametrize("site", ["obs", "fc1"])
def test_a_path_goes_through_the_agents_own_edits(site):
    agent = agent_of(NETWORKS["mlp"]()).edited(mechrl.Edit(site, lambda x: (3 * x).sin()))
    obs = noise(3, 4)

    found = integrated_gradients(agent, obs, target=targets.value, steps=7)

    peer = attr.IntegratedGradients(lambda x: agent(x).value)
    assert_agrees(found.values, peer.attribute(obs, **MIDPOINT))


def test_an_autoencoders_feature_is_a_target():
    net, obs = NETWORKS["mlp"](), noise(3, 4)
    hidden = net.act1(net.fc1(noise(64, 4))).detach()
    sae = mechrl.sae.train(hidden, features=16, k=8, samples=128, batch_size=32).at("act1")
    feature = int(sae.encode(net.act1(net.fc1(obs))).sum(0).argmax())
    agent, target = agent_of(net).edited(sae.splice()), targets.unit(sae.feature(feature))

    found = integrated_gradients(agent, obs, target=target, steps=7)
    occluded = mechrl.saliency.occlusion(agent, obs, target=target)

    def activation(x):
        return sae.encode(net.act1(net.fc1(x)))[:, feature]

    assert_agrees(found.values, attr.IntegratedGradients(activation).attribute(obs, **MIDPOINT))
    assert_agrees(occluded.values, attr.FeatureAblation(activation).attribute(obs))


def test_a_wrong_shortcut_gives_way_to_the_hooks(monkeypatch):
    agent, obs = agent_of(NETWORKS["mlp"]()), noise(3, 4)
    expected = integrated_gradients(agent, obs).values
    monkeypatch.setattr(paths, "LINEAR_IN_ALL", paths.LINEAR_IN_ALL | {"relu", "tanh"})

    assert_agrees(integrated_gradients(agent, obs).values, expected)


@given(steps=st.integers(1, 9), at_once=st.integers(1, 20))
def test_the_mean_gradient_does_not_depend_on_chunks(steps, at_once):
    start, end, weights = noise(3, 2), noise(3, 2, seed=1), noise(3, seed=2)

    found = paths.mean_gradient(
        lambda x, rows: weights[rows] * x.square().sum(1), start, end, steps, at_once
    )

    torch.testing.assert_close(found, weights[:, None] * (start + end))


@given(
    kernel=st.tuples(st.integers(1, 6), st.integers(1, 6)),
    stride=st.tuples(st.integers(2, 4), st.integers(2, 4)),
    padding=st.tuples(st.integers(0, 3), st.integers(0, 3)),
)
def test_the_faster_gradient_of_a_strided_convolution_is_torchs(kernel, stride, padding):
    conv, x = nn.Conv2d(3, 5, kernel, stride, padding), noise(2, 3, 11, 14).requires_grad_()

    def fn(x):
        return conv(x).view(2, -1).sin().sum(1)

    torch.testing.assert_close(value_and_gradient(fn, x)[1], torch.autograd.grad(fn(x).sum(), x)[0])


@given(
    kernel=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    stride=st.integers(1, 3),
    padding=st.integers(0, 2),
    steps=st.sampled_from([12, 50, 131]),
)
def test_a_path_through_a_relus_kinks_is_captums(kernel, stride, padding, steps):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(2, 3, 2), nn.ReLU(), nn.Conv2d(3, 4, kernel, stride, padding))
    obs, start = noise(3, 2, 7, 9).double(), noise(3, 2, 7, 9, seed=1).double()
    head = nn.Linear(body.double()(obs)[0].numel(), 2).double()
    net, along = (
        nn.Sequential(body, nn.Tanh(), nn.Flatten(), head),
        kinks.RectifiedConvolution.along,
    )
    agent, points = mechrl.wrap(net, obs), []

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            kinks.RectifiedConvolution,
            "along",
            lambda *args: points.append(len(args[1]) * len(args[3])) or along(*args),
        )
        found = integrated_gradients(
            agent, obs, target=lambda out: out.logits[:, 0], baseline=start, steps=steps
        )

    peer = attr.IntegratedGradients(net)
    expected = peer.attribute(obs, start, 0, method="riemann_middle", n_steps=steps)
    assert_agrees(found.values, expected, 1e-5)
    assert sum(points) >= 3 * steps


def test_a_named_baseline_is_the_same_as_a_fill():
    agent, weight = linear_agent((2, 8, 8))
    obs = torch.full((2, 2, 8, 8), 87.0)
    obs[:, :, 3, 3] = 200

    found = integrated_gradients(agent, obs, target=targets.value, baseline="background")

    assert_agrees(found.values, weight * (obs - 87))
    assert found.settings["baseline"] == "background"


def test_the_real_output_is_a_constant_to_a_target():
    agent, obs = agent_of(NETWORKS["mlp"]()), noise(3, 4)

    found = gradient(agent, obs, target=lambda out, context: out.value - context.baseline.value)

    assert_agrees(found.values, gradient(agent, obs, target=targets.value).values)


@pytest.mark.parametrize("method", METHODS)
def test_a_target_without_a_gradient_is_refused_and_an_unrelated_one_gets_zero(method):
    net = NETWORKS["mlp"]()
    agent, obs = agent_of(net), noise(3, 4)

    with pytest.raises(NotApplicableError, match="no gradient gets there"):
        method(agent, obs, target=lambda out: out.value.mul(1e3).long().float())
    assert not method(agent, obs, target=targets.value, site="actor").values.any()
    assert all(weight.grad is None for weight in net.parameters())


@pytest.mark.parametrize("method", METHODS)
def test_codes_are_explained_at_their_embedding(method):
    net = nn.Sequential(nn.Embedding(5, 3), nn.Flatten(), nn.Linear(12, 2))
    obs = torch.randint(1, 5, (3, 4))
    agent = mechrl.wrap(net, example=obs)

    with pytest.raises(NotApplicableError, match="site="):
        method(agent, obs)
    assert method(agent, obs, site="0").values.ne(0).all()
