"""A report's claims, their controls, and the code beside them."""

import csv
import importlib
import math
import re
from functools import partial

import pytest
import torch
from gymnasium import spaces
from torch import nn

import mechrl
from mechrl import teams
from mechrl.core.errors import NotApplicableError
from mechrl.core.intervals import Estimate
from mechrl.report import Finding, analyse
from mechrl.report.budget import HUGE, LARGE, MEDIUM, SMALL, Budget, budget_for
from mechrl.report.panels import (
    circuits,
    credit,
    memory,
    messages,
    play,
    probes,
    shapley,
    steering,
    teamwork,
)
from mechrl.report.study import Study
from tests.report.support import HOSTILE, full_report, hostile_agent, hostile_team, run_code
from tests.support import teams as trained
from tests.support.environments import Countdown, Pointer
from tests.support.games import Patrol
from tests.support.networks import Mlp, agent_of

SUBJECTS = {"agent": hostile_agent, "team": hostile_team}


def only_finding(analysis, study):
    ((found,),) = [panel.findings for panel in analysis(study)]
    return found


@pytest.mark.parametrize("kind", SUBJECTS)
def test_each_finding_has_a_control_and_code_that_prints_its_numbers(kind):
    report, agent = full_report(kind), SUBJECTS[kind]()
    assert len(report.findings) >= 10
    for found in report.findings:
        assert found.effects
        assert found.controls
        printed = run_code(found.code, agent=agent, env=None)
        assert [label for label, _ in printed] == [label for label, _ in found.figures]
        for (_, numbers), (_, figure) in zip(printed, found.figures, strict=True):
            assert numbers == pytest.approx(figure[: len(numbers)], nan_ok=True), found.code
        if "Silhouette" not in found.effects:
            assert all(x.low <= x.mean <= x.high for x in found.effects.values()), found


@pytest.mark.parametrize("kind", SUBJECTS)
def test_the_code_uses_only_public_names(kind):
    report = full_report(kind)
    code = "\n".join(each.code for each in (*report.panels, *report.findings))
    paths = {tuple(path.split(".")) for path in re.findall(r"\bmechrl(?:\.\w+)+", code)}
    assert len(paths) > 8
    for *module, name in paths:
        assert len(module) <= 2
        assert name in importlib.import_module(".".join(module)).__all__
    assert not re.search(r"\._|from mechrl|import mechrl\.", code)


def test_the_full_report_has_every_analysis_or_the_reason():
    report = full_report("agent")
    assert [panel.title for panel in report.panels] == [
        "How well it plays",
        "What it represents",
        f"Whether it uses {HOSTILE}",
        "Where the decision forms",
        "A map of its states",
        "Which channels drive its actions",
        "Whether it needs them",
        "Its circuit",
        "Whether the circuit can play",
        "What steering does",
        "Its sparse dictionary",
        "Its features",
        "Whether it plays through the dictionary",
        "Which saliency map to trust",
        "Which features explain its action",
        "Which features explain its value estimate",
    ]
    assert report.skipped.keys() >= {"Memory", "Teammate credit", "Saliency by blur"}
    assert full_report("team").skipped.keys() >= {"Attention", "Pictures", "Advantage"}


@pytest.mark.parametrize("kind", SUBJECTS)
def test_a_spreadsheet_of_any_panel_runs_no_name_as_a_formula(kind, tmp_path):
    cells = []
    for result in full_report(kind).results:
        result.save(tmp_path / "table.csv")
        with (tmp_path / "table.csv").open() as file:
            cells += [cell for row in csv.reader(file) for cell in row]
    assert f"'{HOSTILE}" in cells
    assert not any(cell.startswith("=") for cell in cells)


@pytest.mark.parametrize("is_trained", [True, False])
def test_only_a_planted_skill_beats_the_controls(is_trained):
    """The action follows the target through one channel, or goes against all eight alike."""
    net = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.9), nn.Linear(8, 1)).requires_grad_(False)
    net[0].weight[:], net[0].bias[:], net[2].weight[:] = torch.eye(8), 0, 1 / 8
    net[2].weight[:] = torch.eye(8)[0] if is_trained else -net[2].weight
    agent = mechrl.wrap(net, torch.zeros(1, 8), outputs="action", env=Pointer)
    study = Study(agent, None, Budget(400, 12, 10))
    for analysis in (play.returns, circuits.channels, circuits.knockout):
        found = only_finding(analysis, study)
        assert found.holds is is_trained, found
    assert study.channels[1] == [0] or not is_trained


def test_a_critics_own_layers_are_probed_but_not_steered():
    class Separate(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor, self.critic = Mlp(), Mlp()

        def forward(self, obs):
            return self.actor(obs)[0], self.critic(obs)[1]

    agent = mechrl.wrap(Separate(), torch.zeros(1, 4), outputs=("logits", "value"), env=Countdown)
    study = Study(agent, None, Budget(40, 2, 10))
    assert (study.last_site, len(study.sites)) == ("actor.act2", 4)
    narrow = Study(agent, None, Budget(40, 2, 10, entries=10))
    assert narrow.sites == ["actor.act2"]
    assert [*narrow.skipped] == ["Reading actor.act1, critic.act1, critic.act2"]


def test_an_agent_without_hidden_layers_or_a_critic_gets_what_applies():
    agent = mechrl.wrap(nn.Linear(4, 2), torch.zeros(1, 4), act="sample", env=Countdown)
    report = analyse(agent, steps=40, episodes=2)
    assert report.skipped.keys() >= {"Circuit", "Value and advantage"}
    assert report.panels[1].title == "What it represents"


def test_a_larger_network_gets_a_smaller_budget():
    widths = {8: SMALL, 4000: MEDIUM, 20_000: LARGE, 200_000: HUGE}
    for width, budget in widths.items():
        net = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 2))
        assert budget_for(mechrl.wrap(net, torch.zeros(1, 4)), Countdown) == budget


def test_the_memory_of_a_cue_is_found_and_on_the_timeline():
    study = Study(mechrl.load("memory-gru"), None, Budget(600, 2, 30, ample=True))
    (panel,) = memory.horizon(study)
    assert panel.result.curve[4] > 2 * panel.result.to_frame()["untrained"][4]
    assert panel.findings[0].holds
    assert "the one 4 back stands out" in panel.findings[0].claim
    bars = study.timeline.always.bars
    *hallway, cue = bars["Effect of swapping each observation"].values[4, 2:5]
    assert cue > 10 * max(hallway)
    assert bars["Probabilities"].names == ["left", "right", "forward"]


def test_an_agent_that_talks_to_itself_is_found_to_obey():
    found = only_finding(
        messages.faithfulness, Study(mechrl.load("ducks"), None, Budget(40, 8, 200))
    )
    assert found.holds
    assert found.effects["Obeyed"].low > found.controls["Not told"].mean


def test_shapley_values_name_the_features_of_the_gridworld():
    study = Study(mechrl.load("gridworld"), None, Budget(300, 2, 50))
    with pytest.raises(NotApplicableError, match="no untrained copy"):
        next(play.returns(study))
    behaviour, prediction = shapley.shapley_values(study)
    assert "its action are those of x" in behaviour.findings[0].claim
    assert "its value estimate are those of y" in prediction.findings[0].claim
    bars = study.timeline.views["Shapley values"].bars["Behaviour"]
    assert bars.values.shape == (len(study.shown), 2)


@pytest.mark.parametrize(
    "name", ["maddpg_spread", "maddpg_tag", "mappo_lbf", "qmix_lbf", "spread", "speaker-listener"]
)
def test_every_trained_team_gets_a_report(name, agents):
    team = getattr(trained, name, partial(mechrl.load, name))()
    report = analyse(team, steps=24, episodes=2, max_steps=6)
    titles = {panel.title for panel in report.panels}
    assert titles >= {"Who earns the value", "Who earns the return", "Who works with whom"}
    assert titles >= {"Who reacts to whom", "Which saliency map to trust"}
    assert "Whether the critic is right" in titles or "alike" in report.skipped["Agreement"]
    assert ("Who attends to whom" in titles) != ("Attention" in report.skipped)
    assert "Environment" in report.timeline.always.films
    assert ("agent_0, an opponent" in report.findings[1].effects) == (name == "maddpg_tag")


@pytest.mark.parametrize("weight", [1, 4])
def test_a_report_says_when_its_ranking_of_teammates_is_chance(weight):
    def judge(obs, actions):
        worths = [obs[name][:, 0].abs() * actions[name][:, 1] for name in "abc"]
        return weight * worths[0] + worths[1] + worths[2]

    game = partial(Patrol, dict.fromkeys("abc", spaces.Discrete(2)), steps=4)
    actor = nn.Linear(4, 2).requires_grad_(False)
    actor.bias[1] = 100
    study = Study(teams.wrap(actor, teams.Q(nn.Module(), judge), env=game), None, Budget(48, 2, 9))
    found = only_finding(credit.from_the_critic, study)
    assert found.holds == (weight > 1)
    assert ("No teammate is shown to differ" in found.claim) == (weight == 1)
    shown = study.timeline.lines["Credit from the critic"].values
    torch.testing.assert_close(shown[:, 0].float(), weight * study.shown.obs["a"][:, 0].abs())
    assert "No two teammates interact" in only_finding(teamwork.interactions, study).claim


def test_figures_that_are_compared_get_the_same_decimals():
    effects = {"Own": Estimate(0.2751, 0.26, 0.29), "Lost": Estimate(*[math.nan] * 3)}
    assert str(
        Finding("Claim.", effects, {"Random": -0.0002}, holds=False, spec="+.3g")
    ).splitlines() == [
        "[Inconclusive] Claim.",
        "    Own: +0.275 (95% interval +0.260 to +0.290)",
        "    Lost: no value",
        "    Random: +0.000",
    ]


@pytest.mark.device
def test_a_report_is_the_same_on_another_device(device):
    def figures(place):
        torch.manual_seed(0)
        agent = agent_of(Mlp().to(place), env=Countdown, act="sample")
        report = analyse(agent, steps=40, episodes=2, max_steps=4)
        assert report.timeline.to_json()["views"]
        return [x.mean for found in report.findings[:3] for _, x in found.figures]

    assert figures(device) == pytest.approx(figures("cpu"), abs=1e-2)


def test_an_untrained_agent_beats_no_control():
    report = full_report("agent")
    marks = [found.mark for found in report.findings]
    assert "May need no training" in marks
    assert "Beats its control" not in marks
    assert "not shown to play better than untrained copies" in report.notes[0]


def test_doing_nothing_is_no_skill_where_actions_cost():
    net = nn.Linear(2, 1).requires_grad_(False)
    net.weight[:], net.bias[:] = 0, 0
    agent = mechrl.wrap(net, torch.zeros(1, 2), outputs="action", env="MountainCarContinuous-v0")
    found = only_finding(play.returns, Study(agent, None, Budget(20, 6, 5, copies=9)))
    assert found.effects["Return"].low > found.controls["Untrained"].high
    assert not found.holds


def test_short_episodes_that_settle_nothing_are_played_again_in_number():
    study = Study(hostile_agent(), None, Budget(16, 2, 40))
    assert len(next(play.returns(study)).result.values) == 10
    assert len(full_report("agent").results[0].values) == 3  # As many as were asked for.


def test_an_agent_that_sees_whole_numbers_gets_a_circuit():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(16, 8), nn.Tanh(), nn.Linear(8, 4))
    agent = mechrl.wrap(net, torch.zeros(1).long(), act="sample", env="FrozenLake-v1")
    found = only_finding(circuits.circuit, Study(agent, None, Budget(100, 2, 10)))
    assert found.effects["The circuit"].mean > 0.5


def test_what_an_agent_cannot_move_is_no_measure_of_steering():
    agent, budget = mechrl.load("memory-gru"), Budget(60, 2, 8)
    (panel,) = steering.curve(Study(agent, None, budget, concept="cue_is_key"))
    assert panel.result.measured is None
    study = Study(agent, None, budget)
    list(probes.scores(study))
    assert next(steering.curve(study)).result.measured.std(1).any()


def test_mined_pairs_spread_over_episodes_where_states_recur():
    rollout = mechrl.record(mechrl.load("memory-gru"), steps=240, sites=[])
    clean, _ = mechrl.patching.pairs_by_action(rollout)
    assert len(clean.episode.unique()) > 15
