import copy
from dataclasses import replace
from functools import cache, partial

import pandas as pd
import pytest
import torch
from scipy.stats import spearmanr
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import saliency
from mechrl.counterfactuals import grid, variant
from mechrl.engine import nested
from mechrl.saliency.faithfulness.blinkers import masked_play
from mechrl.saliency.faithfulness.curves import deletion, insertion
from mechrl.saliency.faithfulness.pointing import pointing_game
from mechrl.saliency.faithfulness.ranking import benchmark
from mechrl.saliency.faithfulness.sanity import RankCorrelation, sanity_check
from tests.support.lamps import lamp_agent
from tests.support.planted import pointer_agent

HOSTILE = "=1+1</script><b>"


def total(output):
    return output.action[:, 0]


def adder(*weights):
    net = nn.Linear(len(weights), 1, bias=False)
    net.weight.data = torch.tensor([weights], dtype=torch.float)
    return mechrl.wrap(net, torch.zeros(1, len(weights)), outputs="action")


def test_curves_of_a_sum_are_as_worked_out():
    agent, obs = adder(1, 4, -2, 3), torch.ones(400, 4)
    maps = saliency.integrated_gradients(agent, obs, target=total)
    options = {"target": total, "fill": 0.0, "spacing": "even"}
    falling, rising = deletion(agent, obs, maps, **options), insertion(agent, obs, maps, **options)
    assert falling.values[0].tolist() == [6, 2, -1, -2, 0]
    assert rising.values[0].tolist() == [0, 4, 7, 8, 6]
    assert (falling.area[0], rising.area[0]) == (0.5, 5.5)
    assert_close(falling.random.mean(0), torch.linspace(6, 0, 5), atol=0.4, rtol=0)
    for curves in (falling, rising):
        assert curves.gain.mean == pytest.approx(2.5, abs=0.2)
    flat = deletion(agent, obs, torch.zeros(400, 4), **options)
    assert abs(flat.gain.mean) < 0.3


class Before(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


FIRST_LAYERS = {
    "strided": (lambda x: x / 2 - 1, {"kernel_size": 4, "stride": 2}, True),
    "padded": (torch.tanh, {"kernel_size": (3, 5), "stride": (2, 3), "padding": (1, 2)}, True),
    "gaps": (torch.abs, {"kernel_size": 1, "stride": 4}, True),
    "flipped": (lambda x: x.flip(-1), {"kernel_size": 3}, False),
    "normalised": (lambda x: nn.functional.layer_norm(x, (11, 14)), {"kernel_size": 3}, False),
    "dilated": (torch.abs, {"kernel_size": 3, "dilation": 2}, False),
}


def convolutional(kind, last=False):
    function, options, _ = FIRST_LAYERS[kind]
    arrange = Before(lambda x: x.permute(0, 3, 1, 2) if last else x)
    layers = nn.Conv2d(3, 5, **options), nn.ReLU(), nn.Flatten(), nn.LazyLinear(4)
    net, obs = nn.Sequential(arrange, Before(function), *layers), torch.randn(7, 3, 11, 14)
    obs = obs.permute(0, 2, 3, 1).contiguous() if last else obs
    net(obs)
    return net, obs


@pytest.mark.parametrize("last", [False, True], ids=["planes first", "planes last"])
@pytest.mark.parametrize("kind", FIRST_LAYERS)
def test_curves_equal_a_plain_loop(kind, last, monkeypatch):
    (net, obs), maps, slow = convolutional(kind, last), torch.randn(7, 11, 14), []
    plain = nested.masked_effects
    monkeypatch.setattr(nested, "FEWEST_PLANES", 0)
    monkeypatch.setattr(nested, "masked_effects", lambda *x: slow.append(1) or plain(*x))
    agent, chosen = mechrl.wrap(net, obs), net(obs).argmax(1, keepdim=True)
    rank = (
        maps.flatten(1).argsort(descending=True).argsort().view_as(maps).unsqueeze(3 if last else 1)
    )
    for curve, hides in ((deletion, torch.lt), (insertion, torch.ge)):
        curves = curve(agent, obs, maps, fill=0.5, steps=6)
        masked = [obs.masked_fill(hides(rank, count), 0.5) for count in curves.counts]
        assert_close(
            curves.values, torch.cat([net(x).softmax(1).gather(1, chosen) for x in masked], 1)
        )
    assert (not slow) == FIRST_LAYERS[kind][2]


@pytest.mark.device
def test_curves_on_a_gpu_equal_those_on_the_cpu(device):
    (net, obs), maps = convolutional("strided"), torch.randn(7, 11, 14)
    here, there = (mechrl.wrap(x, obs) for x in (net, copy.deepcopy(net).to(device)))
    ours, theirs = (insertion(agent, obs, maps) for agent in (here, there))
    assert_close((theirs.values, theirs.random), (ours.values, ours.random), atol=2e-3, rtol=0)


def test_the_pointing_game_is_as_worked_out():
    maps, nowhere = torch.zeros(5, 4, 4), [torch.nan] * 4
    maps[0, 1, 1], maps[1, 2, 1], maps[2, 0, 0], maps[2, 3, 3] = 1, 1, -3, 2
    result = pointing_game(maps, torch.tensor([[0.0, 0, 2, 2]] * 4 + [nowhere]))
    assert_close(result.values, torch.tensor([1, 0, 1, 0.25, torch.nan]), equal_nan=True)
    assert (result.rate.mean, result.chance[0]) == (2.25 / 4, 0.25)
    assert pointing_game(maps, {"a": (0, 0, 2, 2), "b": (2, 1, 3, 2)}).values[1] == 1


def test_rank_correlation_is_spearmans_on_sizes():
    first, second = torch.randn(2, 3, 6, 6).round(decimals=1)
    first[:, 0] = second[:, 0] = 0
    for one, other, found in zip(first, second, RankCorrelation(first)(second), strict=True):
        used = (one != 0) | (other != 0)
        assert found == pytest.approx(spearmanr(one[used].abs(), other[used].abs())[0], abs=1e-6)


def test_the_cascade_starts_at_the_output_and_leaves_the_weights_alone():
    net, obs = convolutional("strided")
    agent, before = mechrl.wrap(net, obs), copy.deepcopy(net.state_dict())

    def first_layer(agent, obs):
        return agent.run_with_cache(obs, sites="2")[1]["2"].sum(1).repeat(1, 4, 4)

    check = sanity_check(agent, obs, first_layer)
    assert check.layers == ["5", "2"]
    assert check.values[:, 0].min() > 0.999
    assert check.passes
    assert_close(net.state_dict(), before)


@cache
def pong_ranking():
    agent = mechrl.load("pong")
    rollout = mechrl.record(agent, steps=800, max_steps=100, sites=[], envs=2)
    return benchmark(agent, rollout=rollout, methods=["gradient", "lrp", "object_masking"], rows=32)


def test_on_pong_the_best_method_beats_a_random_order_and_edges_fail_the_sanity_check():
    ranking = pong_ranking()
    assert ranking.score(ranking.best).low > 0.1
    assert ranking.lead(ranking.best, "edges").low > 0
    assert ranking.is_sane("gradient")
    assert not ranking.is_sane("edges")
    assert ranking.methods[-1] == "edges"


def test_a_ranking_finds_the_planted_map_and_no_best_among_noise():
    agent, noise = pointer_agent(), torch.Generator().manual_seed(0)
    methods = {"noise": lambda agent, obs: torch.rand(len(obs), 8, generator=noise), "blur": "blur"}
    rollout = mechrl.record(agent, steps=200, sites=[])
    ranking = benchmark(agent, rollout=rollout, methods=methods)
    assert ranking.best is None
    assert "needs a picture" in ranking.skipped["blur"]
    assert benchmark(agent, rollout=rollout, methods=methods | {"real": "gradient"}).best == "real"


def test_masking_the_entry_that_the_agent_reads_costs_return_and_another_does_not():
    trial = masked_play(pointer_agent(), episodes=8)
    assert trial.matters
    assert trial.change("elsewhere").mean == 0
    assert_close(trial.returns[0], mechrl.evaluate(pointer_agent(), episodes=8).returns)
    # The lamp is the most salient, and does not matter.
    assert masked_play(lamp_agent(), episodes=8).change("most salient").mean == 0


@cache
def results():
    agent = replace(mechrl.load("maze"), name=HOSTILE)
    rows = mechrl.record(agent, steps=60, sites=[])
    maps, moved = saliency.gradient(agent, rows), variant(agent, change=grid.move("gem"))
    options = {"methods": {HOSTILE: "gradient"}, "rows": 16, "episodes": 2}
    return {
        "curves": deletion(agent, rows, maps),
        "pointing": pointing_game(maps, (1, 1, 4, 4)),
        "sanity": sanity_check(
            agent, rows[:4], partial(saliency.occlusion, window=3), cascade=False
        ),
        "ranking": benchmark(agent, rollout=rows, shifted={f"{HOSTILE}!": moved}, **options),
    }


def test_a_ranking_has_its_shifted_states_and_the_return_lost():
    frame = results()["ranking"].to_frame().set_index(["states", "method"])
    assert len(frame) == 4
    assert frame["score"].nunique() == 4
    assert frame.loc["usual", "return_lost"].notna().all()


@pytest.mark.parametrize("name", ["curves", "pointing", "sanity", "ranking"])
def test_a_score_comes_back_from_its_file_and_its_names_stay_text(name, tmp_path):
    result = results()[name]
    result.save(tmp_path / "result.safetensors")
    loaded = mechrl.load_result(tmp_path / "result.safetensors")
    pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
    assert (repr(loaded), loaded.settings) == (repr(result), result.settings)
    page = result._repr_html_()
    assert "<svg" in page
    assert "<b>" not in page


def test_maps_that_do_not_fit_are_refused():
    agent, obs = adder(1, 2, 3), torch.randn(4, 3)
    with pytest.raises(ValueError, match="need maps of shape"):
        deletion(agent, obs, torch.ones(3, 3))
    with pytest.raises(ValueError, match="finite maps"):
        deletion(agent, obs, torch.full((4, 3), torch.nan))
    with pytest.raises(ValueError, match="other observations"):
        deletion(agent, obs, saliency.gradient(agent, obs.flip(0)))
    with pytest.raises(ValueError, match="No box covers"):
        pointing_game(torch.ones(4, 3), (5, 5, 6, 6))


def test_noise_does_not_pass_the_sanity_check():
    def noise(agent, inputs):
        return torch.rand(len(inputs), 300)

    agent = mechrl.wrap(torch.nn.Linear(300, 2), torch.zeros(1, 300))
    check = mechrl.saliency.sanity_check(agent, torch.ones(4, 300), noise)
    assert check.similarity.mean == pytest.approx(1)


def test_a_ranking_in_which_nothing_can_be_scored_says_why():
    agent = mechrl.wrap(torch.nn.Linear(4, 2), torch.zeros(1, 4), env="CartPole-v1")
    rollout = mechrl.record(agent, steps=20, sites=[])
    with pytest.raises(ValueError, match="has no background"):
        mechrl.saliency.benchmark(agent, rollout=rollout, methods=["gradient"], fill="background")
