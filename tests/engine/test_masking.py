import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import mechrl
from mechrl import targets
from mechrl.engine import kernels, masking, regions, variants
from mechrl.engine.masking import Canvas, masked_effects
from mechrl.engine.masks import Drawn
from mechrl.engine.variants import Variants
from tests.support.data import noise
from tests.support.networks import NETWORKS, Block, agent_of, situations


class ColoursLast(nn.Module):
    """Integer pixels, scaled by channel, through padded pooling and a residual block."""

    def __init__(self):
        super().__init__()
        self.register_buffer("spread", torch.tensor([40.0, 50, 60]).view(3, 1, 1))
        self.conv, self.block = nn.Conv2d(3, 4, (3, 5), padding=(1, 0)), Block(4)
        self.actor, self.critic = nn.Linear(4 * 12 * 13, 3), nn.Linear(4 * 12 * 13, 1)

    def forward(self, x):
        x = (x.permute(0, 3, 1, 2).float() - self.spread) / self.spread
        x = self.block(F.max_pool2d(self.conv(x), 3, stride=2, padding=1)).tanh().flatten(1)
        return self.actor(x), self.critic(x)


def boxed(size, count, rows=1, side=3):
    """Random weights, each mask's within a small box of its own."""
    generator = torch.Generator().manual_seed(1)
    masks = torch.zeros(rows, count, *size)
    for mask in masks.unbind(1):
        y, x = (int(torch.randint(n, (), generator=generator)) for n in size)
        mask[:, y : y + side, x : x + side].uniform_(generator=generator)
    return masks


def by_hand(agent, inputs, masks, fill, like_obs):
    def value(obs):
        return agent(obs, inputs.state).value

    blends = (inputs.obs + like_obs(mask) * (fill - inputs.obs) for mask in masks.unbind(1))
    return torch.stack([value(blend) - value(inputs.obs) for blend in blends], dim=1)


def by_engine(agent, inputs, masks, fill, axes):
    run = Variants(agent, agent.inputs(inputs), targets.value, ["obs"])
    return masked_effects(run, Canvas("obs", axes, fill.__getitem__), Drawn(masks))[1]


@pytest.fixture
def full_passes(monkeypatch):
    """Counts the variants that took a full pass. Small chunks keep each box small."""
    counts, on_picture = [], variants.Block.on_picture

    def counted(block, site, picture, rows):
        counts.append(len(rows))
        return on_picture(block, site, picture, rows)

    monkeypatch.setattr(variants.Block, "on_picture", counted)
    monkeypatch.setitem(variants.CHUNK_ENTRIES, "cpu", 1)
    return counts


@pytest.mark.parametrize("kind", ["mlp", "cnn", "residual", "encoder", "gru_cell", "lstm"])
@pytest.mark.parametrize("own_masks", [False, True])
def test_effects_equal_those_of_plain_forward_passes(kind, own_masks, full_passes):
    agent = agent_of(NETWORKS[kind]())
    inputs = situations(agent, 3)
    is_picture = inputs.obs.ndim == 4
    masks = boxed((16, 16) if is_picture else (1, 4), 12, rows=3 if own_masks else 1)
    fill = noise(*inputs.obs.shape, seed=5)

    found = by_engine(agent, inputs, masks, fill, (1, 2) if is_picture else None)

    like_obs = (lambda mask: mask[:, None]) if is_picture else (lambda mask: mask[:, 0])
    torch.testing.assert_close(found, by_hand(agent, inputs, masks, fill, like_obs))
    assert found.abs().max() > 1e-3
    assert not is_picture or full_passes == [2]


def test_a_box_stays_a_box_through_scaling_pooling_and_sums(full_passes, monkeypatch):
    obs = (noise(2, 24, 30, 3).sigmoid() * 255).byte()
    agent = mechrl.wrap(ColoursLast(), example=obs, outputs=("logits", "value"))
    masks, fill = boxed((24, 30), 10), torch.full(obs.shape, 7.0)
    monkeypatch.setattr(regions.Region, "dense", None)

    found = by_engine(agent, mechrl.Inputs(obs), masks, fill, (0, 1))

    expected = by_hand(agent, mechrl.Inputs(obs), masks, fill, lambda mask: mask[..., None])
    torch.testing.assert_close(found, expected)
    assert full_passes == [2]


@given(
    kernel=st.integers(1, 5),
    stride=st.integers(1, 4),
    padding=st.integers(0, 2),
    pool=st.integers(1, 3),
    rows=st.integers(1, 3),
)
def test_any_kernel_stride_and_padding(kernel, stride, padding, pool, rows):
    torch.manual_seed(0)
    body = nn.Sequential(
        nn.Conv2d(2, 4, kernel, stride, padding, groups=2),
        nn.Tanh(),
        nn.MaxPool2d(pool, padding=pool // 2),
        nn.Flatten(),
    )
    obs = noise(rows, 2, 13, 17)
    net = nn.Sequential(body, nn.Linear(body(obs).shape[1], 1))
    agent = mechrl.wrap(net, example=obs, outputs=("value",))
    masks, fill = boxed((13, 17), 16, side=2), torch.zeros_like(obs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(variants.CHUNK_ENTRIES, "cpu", 1)
        patch.setattr(masking, "agree", lambda *_: True)
        found = by_engine(agent, mechrl.Inputs(obs), masks, fill, (1, 2))

    expected = by_hand(agent, mechrl.Inputs(obs), masks, fill, lambda mask: mask[:, None])
    torch.testing.assert_close(found, expected)


@given(
    kernel=st.tuples(st.integers(1, 5), st.integers(2, 5)),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    padding=st.integers(0, 2),
    height=st.integers(5, 9),
)
@settings(max_examples=80)
def test_the_faster_pooling_is_torchs(kernel, stride, padding, height):
    maps = noise(2, 6, height, 7).contiguous(memory_format=torch.channels_last)
    options, before = (kernel, stride, min(padding, min(kernel) // 2)), maps.clone()

    with torch.no_grad():
        assert torch.equal(kernels.max_pool2d(maps, *options), F.max_pool2d(before, *options))
    assert torch.equal(maps, before)


@pytest.mark.parametrize("site", ["obs", "conv2"])
def test_an_agents_own_edits_come_after_the_mask(site):
    agent = agent_of(NETWORKS["cnn"]()).edited(mechrl.Edit(site, lambda x: (3 * x).sin()))
    inputs = situations(agent, 3)
    masks, fill = boxed((16, 16), 6), torch.ones_like(inputs.obs)

    found = by_engine(agent, inputs, masks, fill, (1, 2))

    expected = by_hand(agent, inputs, masks, fill, lambda mask: mask[:, None])
    torch.testing.assert_close(found, expected)


def test_a_wrong_shortcut_gives_way_to_the_hooks(full_passes, monkeypatch):
    agent = agent_of(NETWORKS["residual"]())
    inputs = situations(agent, 2)
    masks, fill = boxed((16, 16), 6), torch.full_like(inputs.obs, 9)
    monkeypatch.setattr(regions, "conv2d", lambda *args: 2 * F.conv2d(*args))

    found = by_engine(agent, inputs, masks, fill, (1, 2))

    expected = by_hand(agent, inputs, masks, fill, lambda mask: mask[:, None])
    torch.testing.assert_close(found, expected)
    assert sum(full_passes) > 12


def test_a_mask_that_changes_nothing_scores_exactly_zero():
    agent = agent_of(NETWORKS["cnn"]())
    inputs = situations(agent, 2)
    fill = inputs.obs.clone()
    fill[1] = 0

    found = by_engine(agent, inputs, boxed((16, 16), 6), fill, (1, 2))

    assert not found[0].any()
    assert found[1].any()
