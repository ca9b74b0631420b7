"""Circuits that are learned and played, and the command that does both."""

import csv
from types import SimpleNamespace

import gymnasium as gym
import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import patching
from mechrl.core.errors import NotApplicableError
from mechrl.patching.circuits import school
from tests.support.environments import Pointer
from tests.test_cli import SCRIPT, run  # noqa: F401

HOSTILE = "=1+1</script><b>"
QUICK = {"updates": 20, "play_steps": 40}


def bounded_pointer():
    env = Pointer()
    env.action_space = gym.spaces.Box(-4, 4, (1,))
    return env


def pointer(reads=(0.5, 0.5)):
    """Units 3 and 9 both copy the entry that the action should equal. The others are as active."""
    hidden, actor = nn.Linear(8, 16, bias=False), nn.Linear(16, 1, bias=False)
    hidden.weight.data.normal_(std=0.5)[[3, 9]] = torch.eye(8)[0]
    actor.weight.data.normal_(std=0.005 * reads[0])[0, [3, 9]] = torch.tensor(reads)
    net = nn.ModuleDict({HOSTILE: hidden, "actor": actor})
    step = nn.Sequential(hidden, actor)
    return mechrl.wrap(net, torch.zeros(1, 8), step=step, outputs="action", env=bounded_pointer)


@pytest.fixture(scope="module")
def learned():
    torch.manual_seed(0)
    agent = pointer()
    rollout = mechrl.record(agent, steps=400, sites=[])
    circuit = patching.learn_circuit(agent, rollout, HOSTILE, size=2, **QUICK)
    return agent, rollout, circuit, patching.play_circuit(agent, circuit, episodes=12, seed=1)


def test_the_learned_circuit_is_the_planted_one_and_plays_as_well(learned):
    _, _, circuit, trial = learned
    assert circuit.nodes == {HOSTILE: [3, 9]}
    assert circuit.faithfulness.low > 0.98
    assert circuit.random_faithfulness.mean < 0.6
    assert trial.kept().low > 0.98
    assert trial.matters


def test_each_arm_of_a_trial_is_what_evaluate_gives(learned):
    agent, _, circuit, trial = learned
    for arm, player in enumerate((agent, agent.edited(circuit))):
        assert_close(trial.returns[arm], mechrl.evaluate(player, episodes=12, seed=1).returns)
    # A uniform action on [-4, 4] is a squared 16/3 + 1 from a standard normal, for ten steps.
    assert trial.returns[3].mean() == pytest.approx(-63.3, abs=15)
    assert (circuit.kept_nodes[HOSTILE][circuit.chosen].sum(1) == 2).all()


def test_the_whole_network_is_no_better_than_random_circuits_of_its_size(learned):
    agent, _, circuit, _ = learned
    assert not patching.play_circuit(agent, circuit.at(16), episodes=4).matters


def test_learning_is_seeded_and_leaves_the_module_and_the_random_state_alone(learned):
    agent, rollout, circuit, _ = learned
    weights, random = [x.clone() for x in agent.module.parameters()], torch.get_rng_state()
    again = patching.learn_circuit(agent, rollout, HOSTILE, size=2, **QUICK)
    assert_close(again.held, circuit.held, rtol=0, atol=0)
    assert_close(list(agent.module.parameters()), weights, rtol=0, atol=0)
    assert all(x.grad is None for x in agent.module.parameters())
    assert torch.equal(random, torch.get_rng_state())


def test_a_policy_that_reads_nothing_has_no_circuit(learned):
    with pytest.raises(NotApplicableError, match="no circuit to find"):
        patching.learn_circuit(pointer(reads=(0.0, 0.0)), learned[1], HOSTILE, **QUICK)


class Relay(nn.Module):
    """Unit 1 stores an entry, and a step later unit 4 reads it out. Only unit 4 feeds the action."""

    def __init__(self):
        super().__init__()
        self.memory = nn.RNNCell(8, 6, bias=False)
        self.memory.weight_ih.data[4], self.memory.weight_hh.data[1] = 0, 0
        self.memory.weight_hh.data[4] = torch.eye(6)[1]

    def forward(self, x, h):
        h = self.memory(x, h)
        return h[:, 4:5], h


def test_a_unit_that_matters_only_through_memory_is_kept():
    agent = mechrl.wrap(
        Relay(), torch.zeros(1, 8), outputs=("action", "state"), state=torch.zeros(6), env=Pointer
    )
    rollout = mechrl.record(agent, steps=200, sites=[])
    circuit = patching.learn_circuit(agent, rollout, size=2, hold="mean", updates=10, play_steps=0)
    assert circuit.nodes == {"memory": [1, 4]}
    assert (circuit.held["memory"] == circuit.held["memory"][0, 0]).all()
    assert circuit.faithfulness.low > 0.99
    assert circuit.to_frame()["faithfulness"][0] < 0.1  # Neither unit is any use alone.
    assert_close(agent.edited(circuit)(rollout[:1]).state[0, 0], circuit.held["memory"][0, 0, 0])


@pytest.mark.parametrize("kind", ["circuit", "trial", "edges"])
def test_results_come_back_whole_and_keep_names_as_text(learned, kind, tmp_path):
    agent, rollout, circuit, trial = learned
    edges = patching.attribute(agent, rollout[::10], sites=HOSTILE)
    result = {"circuit": circuit, "trial": trial, "edges": edges}[kind]
    for suffix in ("safetensors", "html", "csv"):
        result.save(tmp_path / f"result.{suffix}")
    loaded = mechrl.load_result(tmp_path / "result.safetensors")
    assert (type(loaded), loaded.settings) == (type(result), result.settings)
    pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
    assert "<b>" not in (tmp_path / "result.html").read_text()
    with (tmp_path / "result.csv").open() as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)
    if kind == "circuit":
        assert_close(*(agent.edited(each)(rollout).action for each in (loaded, circuit)))


def test_the_command_saves_the_librarys_circuit_and_plays_it(run, tmp_path, capsys):  # noqa: F811
    (tmp_path / "mine.py").write_text(SCRIPT)
    words = "circuit mine.py:make_agent --env mine.py:make_env --steps 320 --episodes 3"
    assert run(*f"{words} --method integrated --size 0.25 -o c.safetensors".split()) == 0
    circuit, printed = mechrl.load_result("c.safetensors"), capsys.readouterr().out
    assert 0 < circuit.size <= circuit.sizes[-1] / 4
    assert circuit.summary() in printed
    assert "random policy" in printed
    assert "mean or zero" in run(*f"{words} --ablate resample".split())


def test_tryouts_keep_the_constants_that_played_best(learned, monkeypatch):
    agent, rollout, _, _ = learned
    tried = []

    def evaluate(player, *args, **options):
        tried.append(player(rollout).action)
        return SimpleNamespace(returns=torch.tensor([float(len(tried) == 2)]))

    monkeypatch.setattr(school, "evaluate", evaluate)
    circuit = patching.learn_circuit(agent, rollout, HOSTILE, size=2, tryouts=3, **QUICK)
    played = agent.edited(circuit)(rollout).action
    assert [torch.equal(played, each) for each in tried] == [False, True, False]
