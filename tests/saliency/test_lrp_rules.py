"""The propagation engine against closed forms, Captum and lxt."""

import copy

import pytest
import torch
from captum.attr import LRP
from captum.attr._utils.lrp_rules import Alpha1_Beta0_Rule, EpsilonRule, GammaRule
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from mechrl.engine.relevance import NoRuleError, Rules, propagate
from tests.support.data import noise


def relative(found, expected):
    return float((found - expected).norm() / expected.norm())


def conserved(result):
    total = result.relevance.flatten(1).sum(1)
    return relative(total, result.value) < 1e-4


class Flat(nn.Module):
    """Captum has no rule for nn.Flatten."""

    def __init__(self):
        super().__init__()
        self.maps = nn.Sequential(
            *(nn.Conv2d(2, 6, 3), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(6, 8, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2)),
        )
        self.head = nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, x):
        return self.head(self.maps(x).flatten(1))


def captum_lrp(net, x, rule):
    net = copy.deepcopy(net)
    for layer in net.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.rule = rule()
    return LRP(net).attribute(x.clone().requires_grad_(), target=0).detach()


@pytest.mark.parametrize("epsilon", [1e-9, 0.1])
@pytest.mark.parametrize("kind", ["cnn", "tanh"])
def test_the_epsilon_rule_is_captums(kind, epsilon):
    tanh = nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 1))
    net, x = (Flat(), noise(8, 2, 10, 10)) if kind == "cnn" else (tanh, 2 * noise(8, 5))
    ours = propagate(lambda x: net(x)[:, 0], x, Rules(epsilon=epsilon))
    assert relative(ours.relevance, captum_lrp(net, x, lambda: EpsilonRule(epsilon))) < 1e-4


@pytest.mark.parametrize(
    ("rule", "theirs", "bias_sign"), [("gamma", GammaRule, -1), ("z+", Alpha1_Beta0_Rule, 1)]
)
def test_gamma_and_z_plus_are_captums_where_all_is_positive(rule, theirs, bias_sign):
    """Captum leaves biases as they are, which is right for those of one sign."""
    net, x = Flat(), noise(8, 2, 10, 10).abs()
    with torch.no_grad():
        for name, bias in net.named_parameters():
            if name.endswith("bias"):
                bias.copy_(0.1 * bias_sign * bias.abs())
        net.head[-1].weight += 0.15
    ours = propagate(lambda x: net(x)[:, 0], x, Rules(rule))
    assert (ours.value > 0).all()
    assert relative(ours.relevance, captum_lrp(net, x, theirs)) < 1e-4


def by_hand(x, layer, relevance, weigh):
    contributions = F.pad(x, (0, 1), value=1.0)[:, None] * torch.cat(
        [layer.weight, layer.bias[:, None]], 1
    )
    weights = weigh(contributions, contributions * contributions.sum(-1, keepdim=True) > 0)
    return (weights / weights.sum(-1, keepdim=True) * relevance[..., None]).sum(1)[:, :-1]


@pytest.mark.parametrize(
    ("rule", "weigh"),
    [("gamma", lambda c, agrees: c * (1 + 0.25 * agrees)), ("z+", lambda c, agrees: c * agrees)],
)
def test_signed_inputs_and_outputs_favour_contributions_of_the_sums_sign(rule, weigh):
    first, second, x = nn.Linear(5, 7), nn.Linear(7, 1), noise(16, 5)
    ours = propagate(lambda x: second(first(x).tanh())[:, 0], x, Rules(rule))
    hidden = by_hand(first(x).tanh(), second, ours.value[:, None], weigh)
    assert_close(ours.relevance, by_hand(x, first, hidden, weigh).detach())


def test_the_box_rule_is_its_formula_behind_the_networks_own_preprocessing():
    layer, pixels = nn.Linear(6, 9), (noise(8, 6).sigmoid() * 255).round()
    pixels[:, 0] = 0
    box = torch.zeros_like(pixels), torch.full_like(pixels, 255)
    ours = propagate(lambda x: layer((x - 87) / 64).relu().sum(1), pixels, box=box)
    x, low, high = ((each[:, None] - 87) / 64 for each in (pixels, *box))
    w = layer.weight
    terms = x * w - low * w.clamp(min=0) - high * w.clamp(max=0)
    expected = (terms / terms.sum(-1, keepdim=True) * layer(x[:, 0]).relu()[..., None]).sum(1)
    assert_close(ours.relevance, expected.detach())
    assert (ours.relevance[:, 0] > 0).all()


def test_a_normalised_input_is_explained_as_the_network_sees_it():
    x, weight, mean = torch.tensor([[0.0, 3.0, 5.0]]), torch.tensor([1.0, 2.0, 4.0]), 3.0
    ours = propagate(lambda x: ((x - mean) / 2).clamp(-10, 10) @ weight, x)
    assert_close(ours.relevance, torch.tensor([[-1.5, 0.0, 4.0]]))


def test_a_gate_gets_nothing_and_signals_share_equally():
    x = torch.tensor([[2.0, -3.0]])
    gated = propagate(lambda x: (1 - x[:, 0].sigmoid()) * x[:, 1], x)
    assert_close(gated.relevance, torch.stack([torch.zeros(1), gated.value], 1))
    assert_close(propagate(lambda x: x[:, 0] * x[:, 1], x).relevance, torch.full((1, 2), -3.0))


def test_a_sum_that_cancels_loses_nothing():
    ours = propagate(lambda x: x[:, 0] + x[:, 1], torch.tensor([[2.0, -2.0]]))
    assert_close(ours.relevance, torch.tensor([[2.0, -2.0]]))


def test_a_sigmoid_is_a_tanh_with_a_bias():
    layer, x = nn.Linear(4, 5), noise(6, 4)
    sigmoid = propagate(lambda x: layer(x).sigmoid().sum(1), x)
    tanh = propagate(lambda x: (0.5 + 0.5 * (layer(x) / 2).tanh()).sum(1), x)
    assert_close(sigmoid.relevance, tanh.relevance)


def written_gelu(x):
    return 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * torch.pow(x, 3.0))))


def written_layer_norm(x):
    x = x - x.mean(-1, keepdim=True)
    return x / (x.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()


def into_a_buffer(x):
    buffer = torch.zeros(len(x), 6, dtype=x.dtype)
    buffer[:, :3] = x[:, :3]
    buffer[:, 3:].copy_(x[:, 3:].tanh())
    return buffer


def over_a_part(x):
    x = x.clone()
    x[:, 3:].tanh_()
    return x


def in_place(x):
    x = x.clone()
    x -= 1
    x /= 2
    x += F.elu(x * 2, inplace=True)
    return x


def under_no_grad(x):
    with torch.no_grad():
        return x.tanh().detach()


def half_squashed(x):
    return torch.cat([x[:, :3], x[:, 3:].tanh()], 1)


SAME = {
    "gelu": (written_gelu, lambda x: F.gelu(x, approximate="tanh")),
    "silu": (lambda x: x * x.sigmoid(), F.silu),
    "layer norm": (written_layer_norm, lambda x: F.layer_norm(x, [6])),
    "group norm": (written_layer_norm, lambda x: F.group_norm(x[..., None], 1)[..., 0]),
    "instance norm": (written_layer_norm, lambda x: F.instance_norm(x[:, None])[:, 0]),
    "rms norm": (lambda x: F.normalize(x) * 6**0.5, lambda x: F.rms_norm(x, [6])),
    "buffer": (into_a_buffer, half_squashed),
    "part": (over_a_part, half_squashed),
    "in place": (in_place, lambda x: (x - 1) / 2 + F.elu(x - 1)),
    "no_grad": (under_no_grad, torch.tanh),
    "probabilities": (lambda x: x.softmax(1).clamp_min(1e-30).log(), lambda x: x.log_softmax(1)),
}


@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize("name", SAME)
def test_two_ways_to_write_one_function_get_the_same_relevance(name, hidden):
    before, after, x = nn.Linear(6, 6) if hidden else nn.Identity(), nn.Linear(6, 1), noise(5, 6)
    one, other = (propagate(lambda x, f=f: after(f(before(x)))[:, 0], x) for f in SAME[name])
    assert one.relevance.abs().min() > 0
    assert_close(one.value, other.value)
    assert_close(one.relevance, other.relevance)


STEPS = [
    *(torch.relu, torch.tanh, F.elu, F.gelu, F.leaky_relu, torch.abs, written_gelu, over_a_part),
    *(written_layer_norm, into_a_buffer, lambda x: x.clamp(-0.5, 0.5), lambda x: x * x.flip(1)),
    *(lambda x: x + x.roll(1, 1), lambda x: torch.maximum(x, x.flip(1)), lambda x: x.square()),
    lambda x: torch.lerp(x, x.tanh(), x.flip(1).sigmoid()),
    lambda x: F.glu(x.repeat(1, 2)),
    lambda x: torch.einsum("bij,bj->bi", (x[..., None] * x[:, None]).softmax(-1), x),
]


@given(st.lists(st.sampled_from(STEPS), max_size=4), st.sampled_from(["epsilon", "gamma", "z+"]))
def test_any_bias_free_composition_conserves(steps, rule):
    def network(x):
        for seed, step in enumerate(steps):
            x = step(x) @ noise(6, 6, seed=seed).double() / 2
        return x.sum(1)

    assert conserved(propagate(network, noise(4, 6).double(), Rules(rule, attention="cp-lrp")))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_recurrent_layer_over_a_sequence_conserves(kind):
    layer, x = kind(3, 5, num_layers=2, bias=False, batch_first=True), noise(4, 6, 3)
    ours = propagate(lambda x: layer(x)[0][:, -1].sum(1), x)
    assert_close(ours.value, layer(x)[0][:, -1].sum(1).detach())
    assert conserved(ours)


def test_attnlrp_is_lxts_and_its_leak_is_all_that_is_missing():
    from lxt.explicit import functional as lf
    from lxt.explicit.rules import identity

    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=True)
    layer, x = layer.double().train(), noise(3, 5, 8).double()
    mask = nn.Transformer.generate_square_subsequent_mask(5).double()

    def linear(x, module):
        return lf.linear_epsilon(x, module.weight, module.bias, 1e-12)

    def norm(x, module):
        return lf.layer_norm(x, module.weight, module.bias, module.eps)

    def with_lxt(x):
        attention = layer.self_attn
        qkv = lf.linear_epsilon(norm(x, layer.norm1), attention.in_proj_weight, None, 1e-12)
        q, k, v = qkv.unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        scores = lf.add2(lf.mul2(lf.matmul(q, k.mT), 0.5), mask)
        z = lf.matmul(lf.softmax(scores, -1), v).transpose(1, 2).flatten(2)
        x = lf.add2(x, linear(z, attention.out_proj))
        hidden = identity(F.gelu, linear(norm(x, layer.norm2), layer.linear1))
        return lf.add2(x, linear(hidden, layer.linear2))[:, -1, 0]

    given = x.clone().requires_grad_()
    value = with_lxt(given)
    ours = propagate(lambda x: layer(x, mask)[:, -1, 0], x)
    assert_close(ours.value, value.detach())
    assert relative(ours.relevance, torch.autograd.grad(value, given, value.detach())[0]) < 1e-3

    layer.linear1.bias = layer.linear2.bias = None
    ours = propagate(lambda x: layer(x, mask)[:, -1, 0], x)
    assert not conserved(ours)
    assert_close(ours.relevance.sum((1, 2)) + ours.leaked, ours.value)


def test_the_leak_is_split_by_row_where_the_batch_axis_is_not_first():
    def time_major(x):
        return (x.T.softmax(0) * x.T).sum(0)

    ours = propagate(time_major, noise(4, 4))
    assert_close(ours.relevance.sum(1) + ours.leaked, ours.value)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize(
    ("operation", "name"),
    [
        (torch.sin, "sin"),
        (lambda x: x.clone().exp_(), "exp"),
        (lambda x: x.cumprod(1), "cumprod"),
        (lambda x: 1 / x, "rdiv"),
        (StraightThrough.apply, "StraightThrough"),
        (lambda x: x.clone().add_(StraightThrough.apply(x)), "StraightThrough"),
        (torch.vmap(torch.tanh), "vmap"),
        (lambda x: torch.vmap(lambda w: x @ w, out_dims=1)(noise(2, 4)), "vmap"),
    ],
)
def test_an_operation_without_a_rule_is_named(operation, name):
    with pytest.raises(NoRuleError, match=f"'{name}'"):
        propagate(lambda x: operation(x).sum(1), noise(3, 4))


def test_an_operation_that_relevance_does_not_pass_needs_no_rule():
    assert conserved(propagate(lambda x: (x * x.sin().sigmoid()).sum(1), noise(3, 4)))


@pytest.mark.parametrize(
    "options", [{"rule": "box"}, {"attention": "cp"}, {"gamma": -1}, {"epsilon": float("nan")}]
)
def test_unknown_rules_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Rules(**options)
