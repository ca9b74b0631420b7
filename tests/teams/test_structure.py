"""Interaction maps, sub-teams and relevance clusters, on planted structure and on none."""

from functools import partial

import pytest
import torch
from gymnasium import spaces
from sklearn.metrics import adjusted_rand_score, silhouette_score
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import teams
from mechrl.core.errors import NotApplicableError
from tests.support.games import Patrol
from tests.support.teams import QMixer

PLANTED = [0, 1, 2, 0, 1, 1, 2, 0]


def game(count, kind=Patrol, **options):
    return partial(kind, {f"t{i}": spaces.Discrete(3) for i in range(count)}, **options)


def record(team, steps=60):
    return mechrl.record(team, steps=steps, sites=[])


def reader(*entries):
    """An actor that reads only these entries of its observation."""
    layer = nn.Linear(4, 3, bias=False)
    with torch.no_grad():
        layer.weight.zero_()[:, list(entries)] = torch.tensor([[-2.0], [0.0], [2.0]])
    return layer


class Looking(nn.Module):
    """Each teammate attends to the next one, and has a weight on its edge to that one."""

    def __init__(self):
        super().__init__()
        self.scores = nn.Parameter(9 * torch.eye(3).roll(1, 1))
        self.edges, self.others = nn.Identity(), nn.Identity()

    def forward(self, x):
        x = x.view(-1, 3, 4)
        self.edges(x[:, :, :2])
        self.others(x[:, :, 2:])
        return ((self.scores + 0 * x[:, :, :1]).softmax(2) @ x).sum((1, 2))


def test_attention_and_edge_weights_land_between_the_right_teammates():
    team = teams.wrap(nn.Sequential(nn.Linear(4, 3)), teams.Value(Looking()), env=game(3))
    rollout = record(team)
    seen = torch.stack([rollout.obs[name] for name in team.names], 1)
    found = teams.interaction_map(team, rollout)
    assert_close(found.mean, torch.eye(3).roll(1, 1), atol=1e-3, rtol=0)
    assert not torch.allclose(found.control, found.values, atol=0.1)
    edges = teams.interaction_map(team, rollout, site="critic.edges", edges=[[0, 1, 0], [1, 2, 2]])
    assert_close(edges.values[:, [1, 2, 2], [0, 1, 0]], seen[:, :, :2].mean(2))
    assert edges.strength.count_nonzero() == 3
    others = teams.interaction_map(team, rollout, site="critic.others").values
    assert_close(others[:, 1], torch.stack([seen[:, 1, 2], seen[:, 1, 2] * 0, seen[:, 1, 3]], 1))
    own = teams.interaction_map(team, rollout, site="0").values
    assert_close(own, rollout.outputs.logits)
    with pytest.raises(ValueError, match=r"need \(\.\.\., 3, 3\)"):
        teams.interaction_map(team, rollout, site="obs.t0")


def test_patching_finds_who_reacts_to_whom_and_nobody_else():
    shows = {"t1": {"t0": [1], "t2": [1]}, "t2": {"t0": [2], "t1": [2]}, "t0": {"t2": [3]}}
    team = teams.wrap([reader(2), reader(0), reader(0, 1)], env=game(3), shows=shows)
    found = teams.interaction_map(team, record(team))
    assert (found.strength > 0.1).int().tolist() == [[0, 0, 1], [0, 1, 0], [0, 1, 1]]
    assert found.strength.count_nonzero() == 4
    blind = teams.wrap(reader(0), env=game(3))
    with pytest.raises(NotApplicableError, match="Give shows="):
        teams.interaction_map(blind, record(blind))


def mixing_team(planted, noise):
    """Each sub-team feeds its own units of the mixer; with no plant the mixer is as initialised."""
    mixer = QMixer(8, 32, embed=30)
    if planted:
        own = torch.tensor(planted)[:, None] == torch.arange(30) % 3
        with torch.no_grad():
            mixer.hyper_w_1[2].weight *= noise
            mixer.hyper_w_1[2].bias.copy_((own * (0.5 + torch.rand(8, 30))).flatten())
    return teams.wrap(nn.Linear(4, 3), teams.Mixer(mixer), env=game(8), outputs="q")


@pytest.mark.parametrize("noise", [0.3, 1.0])
def test_nmf_recovers_planted_sub_teams(noise):
    team = mixing_team(PLANTED, noise)
    found = teams.mixer_groups(team, record(team))
    assert adjusted_rand_score(PLANTED, found.values[0]) == 1
    assert found.groups()[0] == ["t0", "t3", "t7"]


def test_a_mixer_without_sub_teams_gives_one_group():
    for _ in range(5):
        team = mixing_team(None, 1)
        assert not teams.mixer_groups(team, record(team, 30)).values.any()


@pytest.mark.parametrize("count", [2, 4, 6])
def test_the_silhouette_is_scikit_learns(count):
    weights = torch.rand(5, 7, 3)
    found = teams.mixer_groups(weights, count=count)
    expected = silhouette_score(
        weights.transpose(0, 1).flatten(1), found.values[0], metric="cosine"
    )
    assert float(found.silhouette) == pytest.approx(expected, abs=1e-5)


def test_groups_follow_a_change_over_time():
    early, late = torch.tensor([0, 0, 0, 1, 1, 1]), torch.tensor([0, 1, 0, 1, 2, 2])
    labels = torch.cat([early.expand(20, 6), late.expand(10, 6)])
    weights = (labels[..., None] == torch.arange(12) % 3) + 0.3 * torch.rand(30, 6, 12)
    found = teams.mixer_groups(weights, window=10)
    assert found.values.tolist() == [early.tolist(), early.tolist(), late.tolist()]
    assert found.step.tolist() == [0, 10, 20]
    assert found.together[0, 1] == pytest.approx(2 / 3)


class Squads(Patrol):
    """A squad's members see nearly the same. The squads are PLANTED, and reversed from step 10."""

    def _look(self):
        obs, infos = super()._look()
        common = self.generator.normal(size=(3, 4)).astype("float32")
        squads = PLANTED if self.step_count < 10 else PLANTED[::-1]
        return {a: common[squads[int(a[1:])]] + 0.3 * x for a, x in obs.items()}, infos


@pytest.mark.parametrize("is_shared", [True, False])
def test_latents_recover_planted_squads_as_they_change_and_none_elsewhere(is_shared):
    def actor():
        return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 3))

    actors = actor() if is_shared else [actor() for _ in range(8)]
    team = teams.wrap(actors, env=game(8, Squads, steps=20))
    rollout = record(team, 100)
    early = teams.latent_groups(team, rollout[rollout.step < 10], "1")
    assert adjusted_rand_score(PLANTED, early.values[0]) == 1
    found = teams.latent_groups(team, rollout[:40], "1", window=10)
    for labels, planted in zip(found.values, [PLANTED, PLANTED[::-1]] * 2, strict=True):
        assert adjusted_rand_score(planted, labels) == 1
    alone = teams.wrap(actors, env=game(8))
    assert not teams.latent_groups(alone, record(alone), "1").values.any()
    if not is_shared:
        with pytest.raises(NotApplicableError, match="at least 8 steps"):
            teams.latent_groups(team, rollout, "1", window=4)
        # Each episode's last window has two steps, which must not count as one group of all.
        ragged = teams.latent_groups(team, rollout[:40], "1", window=9)
        assert ragged.step.tolist() == [0, 9] * 2
        assert ragged.together.min() == 0


def test_relevance_clusters_tell_teammates_that_read_different_things():
    def compared(actors):
        team = teams.wrap(actors, env=game(3))
        return teams.relevance_clusters(team, record(team, 90), clusters=2)

    def noisy(entry):
        layer = reader(entry)
        layer.weight.data += 0.02 * torch.randn(3, 4)
        return layer

    found = compared([noisy(0), noisy(0), noisy(3)])
    assert_close(found.shares, torch.tensor([[1.0, 0], [1, 0], [0, 1]]).double(), atol=0.06, rtol=0)
    assert found.p_value < 0.01
    assert compared(noisy(0)).p_value > 0.05
    uneven = teams.wrap([nn.Linear(4, 3), nn.Linear(5, 3)], env=game(2, widths={"t0": 4, "t1": 5}))
    with pytest.raises(NotApplicableError, match="of one shape"):
        teams.relevance_clusters(uneven, record(uneven))


def test_the_dead_are_no_sub_team():
    actor = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3))
    team = teams.wrap(actor, env=game(5, dies={"t0": 1, "t1": 1, "t2": 1}, steps=8))
    rollout = record(team, 240)
    assert len(teams.latent_groups(team, rollout, "0").groups()) == 1
    assert not teams.latent_groups(team, rollout[:24], "0", window=4).step.any()
    with pytest.raises(NotApplicableError, match="every teammate is alive"):
        teams.latent_groups(team, rollout[rollout.step > 0], "0")
