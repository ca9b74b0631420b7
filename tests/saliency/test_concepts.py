"""CRP, relevance per unit, the value's parts, and SpRAy."""

import csv
from functools import cache

import pandas as pd
import pytest
import torch
from sklearn.metrics import adjusted_mutual_info_score, homogeneity_score
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import Direction, Site, targets
from mechrl.core.errors import NotApplicableError
from mechrl.saliency.memory import gate_analysis
from mechrl.saliency.relevance.concepts import crp, unit_relevance
from mechrl.saliency.relevance.layerwise import lrp
from mechrl.saliency.relevance.strategies import spray
from mechrl.saliency.relevance.tokens import TokenRelevance
from mechrl.saliency.relevance.value_parts import decompose_value
from mechrl.saliency.result import Saliency
from mechrl.zoo import maze
from tests.saliency.test_lrp import without_biases
from tests.support.data import noise
from tests.support.environments import Countdown
from tests.support.networks import NETWORKS, Mlp, agent_of, situations

HOSTILE = "=1+1</script><b>"


def summing_agent(weights):
    """The hidden layer "0" is the observation, and the value is its sum under `weights`."""
    net = nn.Sequential(nn.Identity(), nn.Linear(len(weights), 1, bias=False))
    net[1].weight.data = torch.tensor([weights])
    step = lambda x: (x[:, :2], net(x))  # noqa: E731
    return mechrl.wrap(net, torch.zeros(1, len(weights)), step=step, outputs=("q", "value"))


@pytest.mark.parametrize("rule", ["epsilon", "gamma"])
def test_the_maps_of_a_layers_channels_add_up_to_the_whole(rule):
    agent = agent_of(NETWORKS["cnn"]())
    inputs = situations(agent, 3)
    whole, units = lrp(agent, inputs, rule=rule), unit_relevance(agent, inputs, "conv2", rule=rule)
    parts = [crp(agent, inputs, Site("conv2")[channel], rule=rule) for channel in range(6)]
    assert_close(sum(part.values for part in parts), whole.values)
    assert_close(torch.stack([part.explained for part in parts], 1), units.values["conv2"])
    assert_close(parts[0].target, whole.target)
    along = Direction.along("conv2", torch.eye(6)[2])
    assert_close(crp(agent, inputs, along, rule=rule).values, parts[2].values)


def test_a_direction_takes_what_lies_along_it():
    agent, obs = summing_agent([1.0, 3.0, 5.0]), torch.tensor([[2.0, 0.0, 1.0]])
    found = crp(agent, obs, Direction.along("0", torch.tensor([1.0, 1, 0])), target=targets.value)
    assert_close(found.values, torch.tensor([[4.0, 0, 0]]))
    unread = Direction.along("0", torch.tensor([3.0, -1, 0]))
    assert crp(agent, obs, unread, target=targets.value).values.abs().max() < 1e-6


def test_what_goes_around_a_concept_is_left_out():
    agent = agent_of(without_biases(NETWORKS["residual"]()))
    found = crp(agent, situations(agent, 3), Site("block1.conv1")[1])
    assert found.relative_error < 1e-4
    assert not torch.allclose(found.total, found.target, rtol=0.1)


def test_pruning_by_relevance_keeps_the_decisions():
    agent, rollout = in_the_maze()
    scores = unit_relevance(agent, rollout, "hidden")
    reversed_ = {"hidden": -scores.values["hidden"].abs().mean(0)}
    best, worst = (
        (mechrl.patching.prune(agent, x, rollout, share=0.4)(rollout).action == rollout.actions)
        for x in (scores, reversed_)
    )
    assert best.float().mean() > 0.95
    assert worst.float().mean() < 0.6


def test_directions_that_overlap_share_the_value_without_counting_it_twice():
    first, second = torch.tensor([1.0, 0, 0]), torch.tensor([1.0, 1, 0])
    amounts = noise(50, 3)
    obs = amounts @ torch.stack([first, second, torch.eye(3)[2]])
    concepts = {"first": Direction.along("0", first), "second": Direction.along("0", second)}
    found = decompose_value(summing_agent([1.0, 3.0, 5.0]), obs, concepts)
    assert_close(found.values, nn.functional.pad(amounts * torch.tensor([1.0, 4, 5]), (0, 1)))
    assert found.to_frame()["share"].sum() == pytest.approx(1)


def test_the_channels_that_move_the_value_are_named_and_others_have_no_share():
    agent, obs = summing_agent([0.0, 3.0, 0.0, -1.0]), noise(400, 4)
    found = decompose_value(agent, obs, "0", top=3)
    assert found.names[:2] == ["0 1", "0 3"]
    assert found.to_frame()["share"].tolist() == pytest.approx([0.9, 0.1, 0, 0, 0], abs=0.03)
    assert_close(found.value, agent(obs).value)


def test_parts_of_the_observation_can_be_the_concepts():
    agent, rollout = in_the_maze()
    planes = {name: Site("obs")[plane] for plane, name in enumerate(maze.PLANES)}
    expected = lrp(agent, rollout[:9], target=targets.value).values.sum((2, 3))
    assert_close(decompose_value(agent, rollout[:9], planes).values[:, :5], expected)


def test_concepts_that_would_mislead_are_refused():
    agent, obs = agent_of(Mlp()), noise(4, 4)
    along = Direction.along("act2", torch.ones(8))
    for concepts, message in [
        ({"a": Site("act1")[0], "b": Site("act2")[0]}, "one site"),
        ({"a": Site("act2")[:2], "b": Site("act2")[1]}, "overlap"),
        ({"a": along, "b": along}, "mix of the others"),
        ({"a": Direction.along("act2", torch.ones(3))}, "fits neither"),
        ({"a": Direction.along("obs", torch.ones(4))}, "hidden site"),
        ("actor", "layers of its own"),
    ]:
        with pytest.raises(ValueError, match=message):
            decompose_value(agent, obs, concepts)
    with pytest.raises(TypeError, match="A concept is"):
        crp(agent, obs, "act1")
    with pytest.raises(ValueError, match="comes after"):
        crp(agent, obs, Site("act1")[0], site="act2")


@cache
def in_the_maze():
    agent = mechrl.load("maze")
    return agent, mechrl.record(agent, maze.env(trail="sometimes"), steps=400, sites=[])


def test_spray_separates_the_decisions_that_follow_the_trail():
    agent, rollout = in_the_maze()
    found, has_trail = spray(lrp(agent, rollout, rule="composite")), rollout.concepts["has_trail"]
    assert found.is_clear
    assert homogeneity_score(has_trail, found.values) > 0.9


def test_spray_does_not_separate_by_a_trail_that_the_agent_ignores():
    agent, rollout = in_the_maze()
    blind = agent.edited(mechrl.Edit("obs", lambda obs: maze.without(obs, "trail")))
    found = spray(lrp(blind, rollout, rule="composite"), clusters=2)
    assert adjusted_mutual_info_score(rollout.concepts["has_trail"], found.values) < 0.05


def maps_of(values):
    return Saliency(values, values, torch.zeros(len(values)))


def test_spray_finds_planted_places_and_nothing_in_noise():
    values, place = noise(150, 1, 6, 6), torch.arange(150) % 3
    assert len(spray(maps_of(values))) == 1
    values = values / 4
    for each in range(3):
        values[place == each, 0, 2 * each] += 1
    values[0] = 0
    found = spray(maps_of(values), points=100)
    assert found.values[0] == -1
    assert adjusted_mutual_info_score(place[1:], found.values[1:]) == 1
    with pytest.raises(NotApplicableError, match="maps that differ"):
        spray(maps_of(values[[1, 2] * 40]))


@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_spray_tells_one_linear_rule_from_two(draw):
    x = draw(300, 7, generator=torch.Generator().manual_seed(0))
    signs, flag = torch.tensor([1.0, -1] * 3), x[:, :1] > x[:, 0].median()
    one = x[:, 1:] * signs
    one = one * one.sum(1, keepdim=True).sign()  # The chosen action's lead.
    assert len(spray(maps_of(one))) == 1
    two = one * torch.where(flag == (torch.arange(6) < 3), 1.0, 0.05)
    assert adjusted_mutual_info_score(flag[:, 0], spray(maps_of(two)).values) > 0.9


def test_a_part_is_never_its_own_random_control():
    def step(x):
        return x[:, 0, 0], x[:, 0, 0, 0]

    agent = mechrl.wrap(nn.Identity(), torch.zeros(1, 2, 2, 2), step=step, outputs=("q", "value"))
    for part in (Site("obs")[0], Site("obs")[:, 0]):
        line = decompose_value(agent, noise(20, 2, 2, 2), {"used": part}).to_frame().iloc[0]
        assert (line.share, line.random) == pytest.approx((1, 0))
    everything = decompose_value(agent, noise(20, 2, 2, 2), {"all": Site("obs")})
    assert everything.to_frame()["random"].isna().all()


def test_a_gamma_that_no_rule_uses_is_refused():
    agent = agent_of(Mlp())
    with pytest.raises(ValueError, match="no effect"):
        lrp(agent, situations(agent, 2), gamma=1.0)


@cache
def results():
    agent = agent_of(NETWORKS["gru_cell"](), env=Countdown, name=HOSTILE)
    rollout = mechrl.record(agent, steps=60, sites=[])
    ones = torch.ones(1)
    return {
        "crp": crp(agent, rollout[:3], Site("memory")[0]),
        "units": unit_relevance(agent, rollout),
        "value": decompose_value(agent, rollout, {HOSTILE: Site("memory")[0]}),
        "horizon": gate_analysis(agent, rollout),
        "vectors": spray(lrp(agent, rollout), clusters=2),
        "pictures": spray(maps_of(noise(40, 2, 4, 4)), clusters=2),
        "tokens": TokenRelevance(torch.ones(1, 2), [[HOSTILE, "\n"]], ones, ones, torch.ones(1, 2)),
    }


@pytest.mark.parametrize(
    "name", ["crp", "units", "value", "horizon", "vectors", "pictures", "tokens"]
)
def test_a_result_comes_back_from_its_file_and_keeps_names_as_text(name, tmp_path):
    result = results()[name]
    result.save(tmp_path / "result.safetensors")
    loaded = mechrl.load_result(tmp_path / "result.safetensors")
    assert (type(loaded), loaded.settings) == (type(result), result.settings)
    pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
    assert "<svg" in (page := loaded._repr_html_())
    assert "<b>" not in page
    loaded.save(tmp_path / "result.csv")
    with (tmp_path / "result.csv").open() as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)
