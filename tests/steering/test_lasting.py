"""ClArC and rank-one edits, on planted mechanisms and on the maze agent."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import Direction, steering
from mechrl.zoo import maze


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def planted():
    """Logits that follow units 0 and 1. Unit 1 is the cue, and unit 2 is not read."""
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2))
    weights = {"0.weight": torch.eye(3), "1.weight": torch.tensor([[1.0, 1, 0], [-1, -1, 0]])}
    net.load_state_dict(weights | {"0.bias": torch.zeros(3), "1.bias": torch.zeros(2)})
    clean = noise(300, 3) * torch.tensor([1.0, 0, 1])
    return mechrl.wrap(net, clean), clean, clean + torch.tensor([0, 3.0, 0])


def unit(index):
    return Direction.along("0", torch.eye(3)[index])


@pytest.mark.parametrize("method", ["p_clarc", "a_clarc", "rr_clarc"])
def test_clarc_removes_the_cue_and_an_unread_direction_removes_nothing(planted, method):
    agent, clean, cued = planted
    before = copy.deepcopy(agent.module.state_dict()), torch.get_rng_state()
    data = (clean, cued) if method == "a_clarc" else (clean,)
    options = {} if method == "p_clarc" else {"learning_rate": 0.1, "steps": 150}
    cured, control = (getattr(steering, method)(agent, unit(i), *data, **options) for i in (1, 2))
    wanted = agent(clean).logits.softmax(1)
    for obs in (clean, cued):
        assert_close(cured(obs).logits.softmax(1), wanted, atol=0.05, rtol=0)
    assert (control(cued).logits.softmax(1) - wanted).abs().mean() > 0.3
    assert_close((agent.module.state_dict(), torch.get_rng_state()), before, atol=0, rtol=0)
    assert all(weight.grad is None for weight in agent.module.parameters())
    assert torch.equal(steering.state_dict(cured.unedited())["0.weight"], torch.eye(3))


@pytest.mark.parametrize("over", ["positions", "max", "site"])
def test_p_clarc_follows_its_formula_on_a_feature_map(over):
    net = nn.Sequential(nn.Conv2d(1, 3, 1), nn.Flatten(), nn.Linear(12, 2))
    clean, obs, pattern = noise(200, 1, 2, 2), noise(5, 1, 2, 2, seed=1), noise(3, 2, 2)
    cured = steering.p_clarc(mechrl.wrap(net, obs), Direction.along("0", pattern), clean, over=over)
    v = pattern if over == "site" else pattern.sum((1, 2), keepdim=True)
    v = v / v.norm()

    def level(h):
        h = h.amax((2, 3), keepdim=True) if over == "max" else h
        return (h * v).sum((1, 2, 3) if over == "site" else 1, keepdim=True)

    expected = net[0](obs) + (level(net[0](clean)).mean() - level(net[0](obs))) * v
    assert_close(cured.run_with_cache(obs)[1]["0"], expected)


def test_labels_or_a_loss_replace_the_agents_own_policy(planted):
    agent, clean, cued = planted
    labels = (clean[:, 2] > 0).long()

    def loss(output, rows):
        return nn.functional.cross_entropy(output.logits, labels[rows])

    options = {"learning_rate": 0.05, "steps": 100, "level": "mean"}
    taught = steering.a_clarc(agent, unit(1), clean, cued, labels=labels, **options)
    scored = steering.a_clarc(agent, unit(1), clean, cued, loss=loss, **options)
    assert (taught(cued).action == labels).float().mean() > 0.9
    assert_close(taught(cued).logits, scored(cued).logits)
    with pytest.raises(ValueError, match="each of 300 states"):
        steering.rr_clarc(agent, unit(1), clean, labels=labels[:5])
    with pytest.raises(ValueError, match="No weights come after"):
        steering.rr_clarc(agent, Direction.along("1", torch.ones(2)), clean)


def test_p_clarc_cures_the_maze_agents_shortcut():
    agent = mechrl.load("maze")
    env = maze.env(trail="sometimes", unseen=False)
    rollout = mechrl.record(agent, env, steps=2000, sites=["embed"])
    trail = mechrl.probes.cav(rollout, "embed", "has_trail")
    clean = rollout[rollout.concepts["has_trail"] == 0]
    cured, control = (
        mechrl.evaluate(steering.p_clarc(agent, x, clean), maze.env(trail="misleading"), 60).returns
        for x in (trail, trail.random(0))
    )
    assert (cured == 1).float().mean() > 0.8
    assert (control == 1).float().mean() < 0.3


def test_the_rank_one_update_reads_along_the_whitened_key():
    net = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 3))
    reference, key = noise(500, 8) @ noise(8, 8, seed=1) + 1, noise(1, 8, seed=2)
    agent = mechrl.wrap(net, key)
    action = int(agent(key).logits.argmin())
    edited = steering.rank_one(agent, "0", key, action, reference, ridge=1e-12)
    assert edited(key).action == action
    weights = steering.state_dict(edited)
    update = (weights.pop("0.weight") - net[0].weight).double()
    key, reference = key[0].double(), reference.double()
    whitened = torch.linalg.solve(reference.T @ reference, key)
    expected = torch.outer(update @ key, whitened) / (key @ whitened)
    assert_close(update, expected, atol=1e-5, rtol=1e-4)
    assert all(torch.equal(net.get_parameter(name), x) for name, x in weights.items())


def test_several_chosen_states_are_all_reached_where_their_mean_would_miss_one():
    net = nn.Sequential(nn.Linear(2, 2))
    net.load_state_dict({"0.weight": torch.zeros(2, 2), "0.bias": torch.tensor([1.0, 0])})
    chosen = torch.tensor([[9.0, 1], [9, 1], [-1, 1]])
    assert chosen[2] @ chosen.mean(0) < 0
    edited = steering.rank_one(mechrl.wrap(net, chosen), "0", chosen, 1, noise(500, 2))
    assert edited(chosen).action.tolist() == [1, 1, 1]


def test_a_rank_one_edit_of_the_maze_agent_is_local(tmp_path):
    agent = mechrl.load("maze")
    reference = mechrl.record(agent, maze.env(unseen=False), steps=2000)
    held_out = mechrl.record(agent, steps=1000)
    action = (int(held_out.actions[0]) + 2) % 4
    edited = steering.rank_one(agent, "actor", held_out[:1], action, reference)
    result = steering.changes(agent, edited, held_out, torch.arange(1000) == 0)
    assert torch.equal(result.values, edited(held_out).action != held_out.actions)
    assert result.share(meant=True).mean == 1
    assert result.share().mean < 0.05
    assert not steering.changes(agent, agent, held_out).values.any()
    for suffix in ("png", "safetensors"):
        result.save(tmp_path / f"changes.{suffix}")
    assert mechrl.load_result(tmp_path / "changes.safetensors").to_frame().equals(result.to_frame())


def test_a_rank_one_edit_moves_a_continuous_action():
    obs = noise(300, 30)
    agent = mechrl.wrap(nn.Sequential(nn.Linear(30, 2)), obs, outputs="action")
    edited = steering.rank_one(agent, "0", obs[:1], [1.0, -1.0], obs)
    assert_close(edited(obs[:1]).action, torch.tensor([[1.0, -1.0]]), atol=0.06, rtol=0)


@pytest.mark.parametrize(
    ("name", "layer"), [("memory-gru", "head"), ("memory-transformer", "hook_unembed")]
)
def test_agents_with_memory_can_be_edited(name, layer):
    agent = mechrl.load(name)
    rollout = mechrl.record(agent, steps=60)
    action = (int(rollout.actions[0]) + 1) % 3
    assert (
        steering.rank_one(agent, layer, rollout[:1], action, rollout)(rollout[:1]).action == action
    )
    site = agent.sites.layers[0]
    direction = Direction.along(site, noise(agent.sites[site]))
    tuned = steering.rr_clarc(agent, direction, rollout, steps=2)
    assert not torch.equal(tuned(rollout).logits, agent(rollout).logits)


def test_a_rank_one_edit_says_when_it_cannot_be_made(planted):
    agent, clean, _ = planted
    opposite = torch.tensor([[5.0, 0, 0], [-4, 0, 0], [3, 0, 0]])
    with pytest.warns(UserWarning, match="still take another action"):
        steering.rank_one(agent, "1", opposite, 1, clean, steps=3)
    with pytest.raises(ValueError, match="from 0 to 1"):
        steering.rank_one(agent, "1", clean[:1], 2, clean)
    with pytest.raises(ValueError, match="linear layers are: 0, 1"):
        steering.rank_one(agent, "obs", clean[:1], 1, clean)
