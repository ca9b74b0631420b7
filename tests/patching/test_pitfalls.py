"""Ways in which ordinary use could give a plausible wrong number."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import Site, patching, targets
from mechrl.core.errors import NotApplicableError
from mechrl.engine import blocks
from mechrl.patching.circuits.runs import Pairs
from mechrl.patching.parts import usual_sites
from tests.support.data import noise
from tests.support.environments import Countdown, Pointer
from tests.support.networks import NETWORKS, agent_of
from tests.support.planted import pointer_agent
from tests.test_cli import run  # noqa: F401


@pytest.fixture(scope="module")
def pointed():
    agent = pointer_agent()
    return agent, mechrl.record(agent, steps=200, sites=[])


def half_width(by_episode):
    return stats.t.ppf(0.975, len(by_episode) - 1) * stats.sem(by_episode)


def test_edited_pairs_keep_their_episodes(pointed):
    agent, rollout = pointed
    clean, corrupt = patching.pairs_by_edit(rollout[rollout.step > 4], torch.neg)
    assert torch.equal(corrupt.step, clean.step)
    for mode in ("denoise", "noise"):
        effects = patching.sweep(agent, clean, corrupt, "0", mode=mode)
        row = effects.to_frame().iloc[0]
        expected = half_width(effects.values["0"][:, 0].view(20, 5).mean(1))
        assert row["high"] - row["effect"] == pytest.approx(expected, rel=1e-4)
    circuit = patching.find_circuit(agent, clean, corrupt, "0", by="node")
    assert circuit.episode.unique(return_counts=True)[1].tolist() == [5] * 10


def test_edited_pairs_refuse_another_agents_memory():
    agent, other = (agent_of(NETWORKS["gru"]()) for _ in range(2))
    pairs = patching.pairs_by_edit(mechrl.record(other, Countdown, steps=20), torch.neg)
    with pytest.raises(ValueError, match="other weights"):
        patching.sweep(agent, *pairs)


@pytest.mark.parametrize("score", [patching.path_patch, patching.attribute])
def test_pairs_that_share_partners_are_not_taken_as_independent(pointed, score, tmp_path):
    agent, rollout = pointed
    clean, corrupt = rollout[::10], rollout[[1, 11, 21, 31] * 5]
    score(agent, clean, corrupt, "0", target=targets.action(0)).save(tmp_path / "e.safetensors")
    frame = mechrl.load_result(tmp_path / "e.safetensors").to_frame()
    row = frame[frame["sites"] == "0 -> (output)"].iloc[0]
    change = (corrupt.obs - clean.obs)[:, 0]
    by_partner = half_width(change.view(5, 4).mean(0))
    assert by_partner > half_width(change)
    assert row["high"] - row["effect"] == pytest.approx(by_partner, rel=1e-4)


def test_faithfulness_has_no_interval_from_one_partner():
    agent = pointer_agent(noise(8, 8))
    rollout = mechrl.record(agent, steps=200, sites=[])
    corrupt = rollout[torch.arange(200) // 100 * 100]
    clean = mechrl.Rollout.from_tensors({}, corrupt.episode, obs=rollout.obs)
    circuit = patching.find_circuit(agent, clean, corrupt, "0", by="node", size=4)
    assert torch.equal(circuit.partner, circuit.episode)
    by_row = type(circuit)(**vars(circuit) | {"episode": torch.arange(100)})
    assert np.isnan(by_row.faithfulness.low)


def test_exploration_noise_is_not_a_difference_in_action():
    net = pointer_agent().module
    agent = mechrl.wrap(
        net,
        torch.zeros(1, 8),
        step=lambda obs: (net(obs), obs[:, :1] * 0 + 10),
        outputs=("mean", "std"),
        act="sample",
    )
    clean, corrupt = patching.pairs_by_action(mechrl.record(agent, Pointer, 300, sites=[]))
    assert (agent(clean).action - agent(corrupt).action).abs().min() > 0.9


def test_mining_names_what_it_needs(pointed):
    agent, rollout = pointed
    with pytest.raises(TypeError, match="from a rollout"):
        patching.pairs_by_action(agent, rollout)
    one, listed = (
        patching.pairs_by_concept(rollout, "obs[2]", match=match)[0]
        for match in ("obs[0]", ["obs[0]"])
    )
    assert torch.equal(one.obs, listed.obs)


@pytest.mark.parametrize("channels", [5, [5, 5], {5}, np.arange(8) == 5, torch.arange(8) == 5])
def test_a_knockout_takes_numbers_or_a_mask(pointed, channels):
    trial = patching.knockout(*pointed, "0", channels, episodes=2)
    assert trial.settings["channels"] == [5]
    assert trial.change("chosen channels").mean == 0


@pytest.mark.parametrize("channels", [[], [8], [-1], [0.9], [True, False], [[1, 2]]])
def test_a_knockout_refuses_what_names_no_channels(pointed, channels):
    with pytest.raises(ValueError, match="channels 0 to 7"):
        patching.knockout(*pointed, "0", channels)


def test_a_knockout_holds_the_mean_of_the_agent_that_plays(pointed):
    shifted = pointed[0].edited(mechrl.Steer("0", torch.eye(8)[0], 3.0))
    rollout = mechrl.record(pointed[0], steps=200, sites="0")
    held = shifted.edited(mechrl.Ablate(Site("0")[0], float(rollout["0"][:, 0].mean() + 3)))
    trial = patching.knockout(shifted, rollout, "0", 0, episodes=3)
    assert_close(trial.returns[1], mechrl.evaluate(held, episodes=3).returns, rtol=1e-5, atol=0)


def test_a_knockouts_controls_are_never_dead():
    agent = pointer_agent(torch.eye(8) * torch.eye(8)[0])
    trial = patching.knockout(agent, mechrl.record(agent, steps=50), "0", 0, episodes=6)
    assert_close(trial.returns[2], trial.returns[1])


class Apart(nn.Module):
    """An actor and a critic that share no layer."""

    def __init__(self):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, outputs)) for outputs in (2, 1)
        )

    def forward(self, x):
        return self.actor(x), self.critic(x)


def test_the_critics_own_layers_do_not_shrink_a_circuits_share():
    agent = agent_of(Apart(), act="sample")
    rollout = mechrl.record(agent, Countdown, steps=80, sites=[])
    found = patching.find_circuit(agent, rollout, by="node", size=0.5)
    learned = patching.learn_circuit(agent, rollout, size=0.5, updates=1, play_steps=0)
    for circuit in (found, learned):
        assert list(circuit.nodes) == ["actor.1"]
        assert "3 of the 6 nodes" in circuit.summary()
    valued = patching.find_circuit(agent, rollout, by="node", size=3, target=targets.value)
    assert len(valued.nodes["critic.1"]) == 3
    assert "of the change in the target" in valued.summary()


def test_edges_that_lead_nowhere_do_not_use_up_a_circuits_size():
    agent = mechrl.load("memory-gru")
    rollout = mechrl.record(agent, steps=60, sites=[])
    assert 15 <= patching.find_circuit(agent, rollout, method="acdc", size=20).size <= 20


def test_one_state_is_not_ablated_to_itself(pointed):
    with pytest.raises(ValueError, match="its own mean"):
        patching.path_patch(pointed[0], pointed[1][:1], "mean", "0")


def test_means_follow_an_edit_that_goes_by_row(pointed, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ENTRIES", 1)
    source = noise(6, 8)
    agent = pointed[0].edited(mechrl.Edit("obs", lambda x, context: x + source[context.rows]))
    clean = noise(6, 8, seed=1)
    assert_close(Pairs(agent, clean, "mean", "0", None, None).held["0"], (clean + source).mean(0))


def test_an_lstms_cell_is_traced_by_default_and_one_pair_is_no_null_finding():
    agent = agent_of(NETWORKS["lstm_cell"]())
    rollout = mechrl.record(agent, Countdown, steps=30, sites=[])
    clean, corrupt = (rollout[(rollout.episode == x) & (rollout.step < 3)] for x in (0, 1))
    traced = patching.trace(agent, clean, corrupt, target=targets.value)
    assert traced.values["memory.c"].all()
    with pytest.raises(NotApplicableError, match="no interval"):
        traced.steps("obs")


def test_the_default_sites_have_the_parts_that_were_asked_for():
    cnn, encoder = (agent_of(NETWORKS[name]()) for name in ("cnn", "encoder"))
    assert usual_sites(cnn, "channel") == usual_sites(cnn, "unit") == list(cnn.sites.layers)
    assert {len(cnn.sites[site]) for site in usual_sites(cnn, "position")} == {3}
    assert usual_sites(encoder, "head") == [f"encoder.layers.{i}.self_attn.z" for i in (0, 1)]


def test_the_command_says_where_a_position_is(run, capsys):  # noqa: F811
    assert run(*"patch maze --steps 100 --pairs 8 --by position".split()) == 0  # noqa: SIM905
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    _, part, at, *_ = next(row for row in rows if row[0] == "rooms")
    assert at == "{},{}".format(*divmod(int(part), 4))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("ablate", "patch memory-gru --ablate mean --pairs 20"),
        ("find_circuit", "circuit memory-gru --method attribution --episodes 0 --states 20"),
    ],
)
def test_the_commands_do_not_take_the_same_step_of_every_episode(run, monkeypatch, function, words):  # noqa: F811
    real, steps = getattr(patching, function), set()

    def spy(agent, states, **options):
        steps.update(states.step.tolist())
        return real(agent, states, **options)

    monkeypatch.setattr(patching, function, spy)
    length = int(mechrl.evaluate(mechrl.load("memory-gru"), episodes=2).lengths[0])
    assert run(*words.split(), "--steps", 20 * length) == 0
    assert len(steps) > 3


def test_intervals_hold_where_one_episode_supplies_half_of_the_partners():
    partner = torch.cat([torch.zeros(27), torch.arange(27) % 9 + 1]).long()
    values = noise(10, 2000)[partner]  # Each column is an experiment with no true effect.
    found = patching.Effects({"x": values}, None, torch.arange(54), partner=partner).to_frame()
    assert 0.93 < ((found.low < 0) & (found.high > 0)).mean() < 0.995
