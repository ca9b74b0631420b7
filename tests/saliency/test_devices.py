"""Saliency and counterfactual tests give on a GPU what they give on the CPU."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from pandas.testing import assert_frame_equal
from torch import nn

import mechrl
from mechrl import Direction, Site, counterfactuals, saliency
from mechrl.counterfactuals import grid
from tests.support.data import noise
from tests.support.lamps import WIDTH, Lamps

pytestmark = pytest.mark.device
QUICK = {
    "integrated_gradients": {"steps": 12},
    "smoothgrad": {"samples": 3},
    "rise": {"masks": 8},
    "minimal_mask": {"steps": 2},
}
FEW = {"episodes": 2, "per_episode": 1, "steps": 2}


class Watcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(2, 3, 2), nn.Conv2d(3, 3, 2, stride=2)
        self.memory, self.actor, self.critic = nn.GRUCell(24, 5), nn.Linear(5, 2), nn.Linear(5, 1)

    def forward(self, obs, state):
        state = self.memory(self.conv2(self.conv1(obs).relu()).flatten(1), state)
        return self.actor(state), self.critic(state), state


def scored(score):
    return lambda agent, rows: score(agent, rows, saliency.gradient(agent, rows))


JOBS = {
    **{name: partial(fn, **QUICK.get(name, {})) for name, fn in saliency.METHODS.items()},
    "at a site": partial(saliency.integrated_gradients, site="conv2", baseline="blur"),
    "by channel": partial(saliency.occlusion, by_channel=True, window=5, fill="background"),
    "box rule": partial(saliency.lrp, rule="gamma", box=(0, 1)),
    "edges": saliency.edges,
    "actor_and_critic": lambda *given: saliency.actor_and_critic(*given, "blur")["critic"],
    "crp": partial(saliency.crp, concept=Site("conv2")[1]),
    "crp of a direction": partial(saliency.crp, concept=Direction.along("conv2", noise(3))),
    "unit_relevance": saliency.unit_relevance,
    "decompose_value": partial(saliency.decompose_value, concepts="conv2", top=1),
    "directions": partial(
        saliency.decompose_value, concepts={"one": Direction.along("conv2", noise(3))}
    ),
    "deletion": scored(partial(saliency.deletion, steps=3)),
    "insertion": scored(partial(saliency.insertion, steps=3)),
    "pointing_game": scored(
        lambda _, rows, maps: saliency.pointing_game(maps, saliency.object_boxes(rows))
    ),
    "sanity_check": partial(saliency.sanity_check, method="gradient", cascade=False),
    "masked_play": lambda agent, _: saliency.masked_play(agent, episodes=2, max_steps=2),
    "benchmark": lambda agent, rows: saliency.benchmark(agent, rollout=rows, methods=["lrp"]),
    "drop_frames": partial(saliency.drop_frames, lags=2, draws=1),
    "state_gradients": partial(saliency.state_gradients, lags=2, draws=1, steps=1),
    "gate_analysis": partial(saliency.gate_analysis, lags=2, draws=1),
    "hypothesis": lambda agent, _: counterfactuals.hypothesis(
        agent, concept="coin", change=grid.move("coin"), behaviour="policy", **FEW
    ),
}


@pytest.fixture(scope="module")
def twins(device):
    found = []
    for place in ("cpu", device):
        torch.manual_seed(0)
        agent = mechrl.wrap(
            Watcher().to(place),
            torch.zeros(1, 2, 5, WIDTH),
            outputs=("logits", "value", "state"),
            state=torch.zeros(5),
            env=partial(Lamps, 0.5),
        )
        found.append((agent, mechrl.record(agent, steps=12, sites=[])[3::3]))
    return found


def assert_alike(expected, found, path):
    found.save(path / "result.safetensors")
    tables = (x.to_frame().drop(columns="ms_per_map", errors="ignore") for x in (found, expected))
    assert_frame_equal(*tables, atol=1e-4, rtol=2e-3)
    torch.testing.assert_close(found.values, expected.values, atol=1e-4, rtol=2e-3, equal_nan=True)


@pytest.mark.parametrize("job", JOBS)
def test_a_gpu_agrees_with_the_cpu(twins, job, tmp_path):
    assert_alike(*(JOBS[job](*twin) for twin in twins), tmp_path)


@pytest.mark.parametrize(
    "method", [saliency.attention_rollout, partial(saliency.drop_frames, draws=1)]
)
def test_a_window(method, device, tmp_path):
    agent = mechrl.load("memory-transformer")
    rows = mechrl.record(agent, steps=10, sites=[])[2:4]
    expected = method(agent, rows)
    agent.module.to(device)

    assert_alike(expected, method(agent, rows), tmp_path)


def test_tokens(device, tmp_path):
    net, ids = nn.Sequential(nn.Embedding(9, 3), nn.Flatten(), nn.Linear(12, 2)), torch.arange(8)
    method = partial(saliency.token_relevance, tokenizer=SimpleNamespace(decode=str))
    agent, obs = mechrl.wrap(net, ids.view(2, 4)), ids.view(2, 4)
    expected = method(agent, obs)
    net.to(device)

    assert_alike(expected, method(agent, obs), tmp_path)


def test_a_movie_and_an_overlay(device, tmp_path):
    agent, made = mechrl.load("maze"), []
    for place in ("cpu", device):
        agent.module.to(place)
        rows = mechrl.record(agent, steps=2, sites=[])
        movie = saliency.movie(agent, tmp_path / "a.gif", method="gradient", max_steps=2)
        made.append((movie.limits, saliency.overlay(saliency.lrp(agent, rows).over(rows))[0].size))

    assert made[1] == (pytest.approx(made[0][0], rel=2e-3), made[0][1])
