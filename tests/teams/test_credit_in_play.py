"""Credit for a Team, and from its environment, where each teammate's true worth is known."""

from functools import partial

import joblib
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import teams
from mechrl.core.errors import NotApplicableError
from mechrl.teams.credit.baselines import has_no_op
from tests.support import teams as trained
from tests.support.games import Patrol
from tests.teams.critics import brute_force

THREE = dict.fromkeys("abc", spaces.Discrete(3))
MIXED = {"a": spaces.Box(-1, 1, (2,)), "b": spaces.Discrete(3), "c": spaces.MultiDiscrete([2, 2])}


def reward(obs, actions):
    """Patrol's own reward, from one-hot actions."""
    return sum(obs[name][:, 0] * (actions[name] @ torch.arange(3.0)) for name in actions)


def patrol(acts=THREE, judge=reward, game=Patrol, opponents=(), **options):
    actors = {name: nn.Linear(4, spaces.flatdim(space)) for name, space in acts.items()}
    critic = teams.Q(nn.Module(), judge) if acts is THREE else None
    act = "sample" if acts is THREE else None
    return teams.wrap(
        actors, critic, env=partial(game, acts, **options), act=act, opponents=opponents
    )


class Together(Patrol):
    """a and b earn 1 when both take an action other than 0, and are paid a step later."""

    def reset(self, seed=None, options=None):
        self.owed = 0.0
        return super().reset(seed, options)

    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        rewards = dict.fromkeys(rewards, 0.0) | {"c": self.owed}
        self.owed = float(actions["a"] > 0 and actions["b"] > 0)
        return obs, rewards, *rest


@pytest.mark.parametrize("method", ["exact", "sampled"])
@pytest.mark.parametrize("acts", [THREE, MIXED])
def test_shares_of_an_additive_return_are_each_teammates_own(acts, method):
    team = patrol(acts, dies={"b": 3})
    shares = teams.return_shares(team, episodes=5, method=method, seed=3, interactions=True)
    own = mechrl.evaluate(team, episodes=5, seed=3)
    assert_close(shares.values, own.by_teammate.float())
    assert_close(shares.value, own.returns.float())
    assert shares.interactions.strength.max() < 1e-6


def test_a_joint_reward_is_shared_equally_and_a_bystander_gets_none():
    shares = teams.return_shares(patrol(game=Together), episodes=5, interactions=True)
    assert shares.value.min() > 0
    assert_close(shares.values, shares.value[:, None] * torch.tensor([0.5, 0.5, 0]))
    assert_close(shares.interactions.values[:, 0, 1], shares.value)
    assert "blueorange" in shares.interactions.plot().to_json()


def test_shares_depend_on_neither_the_batches_nor_the_workers():
    shares = partial(teams.return_shares, patrol(dies={"b": 3}), episodes=2, absent="random")
    with joblib.parallel_config("threading"):
        assert_close(shares(envs=2, n_jobs=2).values, shares().values)


def test_opponents_play_on_and_get_no_share():
    team = patrol(game=Together, opponents=["a"])
    shares = teams.return_shares(team, episodes=5)
    assert shares.names == ["b", "c"]
    assert_close(shares["b"], mechrl.evaluate(team, episodes=5).returns.float())


def test_random_teammates_share_their_luck_between_coalitions():
    shares = teams.return_shares(patrol(game=Together), episodes=60, absent="random")
    assert shares["c"].abs().max() < 1e-9
    assert shares.baseline_value.mean() == pytest.approx(5 * 4 / 9, abs=0.45)


def test_stand_ins_keep_to_masks_and_bounds():
    team = patrol(masks=True)
    act = teams.without(team, "a", absent="random")
    rollout = mechrl.record(team, steps=300, sites=[], act=act)
    taken = torch.stack([rollout.step % 3, rollout.actions[:, 0]], 1).unique(dim=0)
    assert taken.tolist() == [[0, 1], [0, 2], [1, 0], [1, 2], [2, 0], [2, 1]]
    with pytest.raises(NotApplicableError, match="forbids a's no-op"):
        teams.return_shares(team, episodes=2)
    team = patrol(MIXED)
    rollout = mechrl.record(
        team, steps=300, sites=[], act=teams.without(team, "a", absent="random")
    )
    drawn = team.split(rollout.actions)["a"]
    assert drawn.abs().max() <= 1
    assert drawn.std() == pytest.approx(3**-0.5, abs=0.05)
    rollout = mechrl.record(team, steps=6, sites=[], act=teams.without(team, "b", noop={"b": 2}))
    assert team.split(rollout.actions)["b"].tolist() == [2] * 6


def test_importance_is_the_reward_that_a_teammate_would_have_lost():
    team = patrol(dies={"b": 3})
    rows = mechrl.record(team, steps=40, sites=[], seed=2)[[30, 1, 4, 17, 17]]
    for horizon in (1, 3):  # Playing on with the same luck changes nothing in this game.
        assert_close(
            teams.importance(team, rows, horizon=horizon).values, rows.teammate_rewards.float()
        )


def test_only_a_longer_horizon_sees_a_delayed_reward():
    team = patrol(game=Together)
    rollout = mechrl.record(team, steps=24, sites=[])
    earns = (rollout.actions[:, :2] > 0).all(1) & (rollout.step < 5)
    assert not teams.importance(team, rollout).values.any()
    found = teams.importance(team, rollout, horizon=4, discount=0.5)
    assert_close(found.values, earns[:, None] * torch.tensor([0.5, 0.5, 0]))


def test_a_true_critic_agrees_with_the_environment_and_a_confused_one_does_not():
    def confused(obs, actions):
        return reward({"a": obs["b"], "b": obs["c"], "c": obs["a"]}, actions)

    for judge, is_right in ((reward, True), (confused, False)):
        team = patrol(judge=judge)
        rollout = mechrl.record(team, steps=240, sites=[], seed=1)
        credit = teams.attribute(team, rollout, baseline="noop")
        for truth in (
            teams.importance(team, rollout[::2]),
            teams.return_shares(team, episodes=50, seed=1),
        ):
            found = teams.agreement(credit, truth)
            frame = found.to_frame()
            if is_right:
                assert frame["score"].tolist() == pytest.approx([1, 1, 1])
                assert frame["shuffled"].abs().max() < 0.5
            else:
                assert found.among_teammates.high < 0.5


def test_the_dead_get_no_credit_from_any_method():
    team = patrol(
        judge=lambda obs, actions: sum(x.sum(1).exp() for x in obs.values()), dies={"b": 3}
    )
    rollout = mechrl.record(team, steps=60, sites=[])
    for method in ("exact", "sampled", "leave_one_out", "integrated_gradients", "gradient"):
        credit = teams.attribute(team, rollout, method=method)
        assert not credit["b"][rollout.step >= 3].any()
        assert credit["b"][rollout.step < 3].all()


@pytest.mark.parametrize("baseline", ["background", "mean"])
def test_one_who_dies_is_not_credited_just_for_being_alive(baseline):
    team = patrol(judge=lambda obs, _: sum(x.any(1).float() for x in obs.values()), dies={"b": 2})
    rollout = mechrl.record(team, steps=60, sites=[])
    assert teams.attribute(team, rollout, baseline=baseline).values.abs().max() < 1e-6
    assert teams.attribute(team, rollout, background=rollout).values.abs().max() < 1e-6


def test_a_baseline_action_counts_on_a_teammates_turn_and_only_then():
    names, worth = ["player_1", "player_2"], torch.arange(9.0)
    critic = teams.Q(nn.Module(), lambda _, actions: sum(x @ worth for x in actions.values()))
    actor = nn.Sequential(nn.Flatten(), nn.Linear(18, 9))
    team = teams.wrap(actor, critic, env="classic/tictactoe-v3")
    rollout = mechrl.record(team, steps=20, sites=[])
    credit = teams.attribute(team, rollout, baseline=(None, dict.fromkeys(names, 4)))
    assert_close(credit.values, (rollout.actions - 4.0) * rollout.obs["active"])
    assert not teams.attribute(team, rollout, baseline="policy").values.any()
    assert not teams.attribute(team, rollout).values[~rollout.obs["active"].bool()].any()


def test_an_illegal_no_op_is_no_baseline():
    team = patrol(masks=True)
    rollout = mechrl.record(team, steps=12, sites=[])
    with pytest.raises(NotApplicableError, match="forbids action 0 for a, b, c"):
        teams.attribute(team, rollout, baseline="noop")
    assert not has_no_op(team, rollout)
    assert has_no_op(team, rollout[rollout.step % 3 > 0])


def test_a_true_critic_agrees_with_returns_of_episodes_of_any_length():
    class Uneven(Patrol):
        def reset(self, seed=None, options=None):
            self.steps = 1 + (seed or 0) % 9
            return super().reset(seed, options)

    team = patrol(game=Uneven)
    rollout = mechrl.record(team, steps=100, sites=[])
    whole = rollout[torch.isin(rollout.episode, rollout.episode[rollout.truncated])]
    credit = teams.attribute(team, whole, baseline="noop")
    found = teams.agreement(credit, teams.return_shares(team, episodes=10))
    assert_close(found.values, found.truth)


def test_a_table_says_what_it_cannot_show():
    team = patrol(judge=lambda obs, actions: reward(obs, {n: actions[n] for n in "ab"}))
    rollout = mechrl.record(team, steps=60, sites=[])
    credit = teams.attribute(team, rollout)
    assert "averages zero" in str(credit)
    assert "averages zero" in credit.plot().to_json()
    assert credit.size("c") == (0, 0, 0)
    assert "averages zero" not in str(teams.attribute(team, rollout, baseline="noop"))
    assert "cut at 2 steps" in str(teams.return_shares(team, episodes=2, max_steps=2))


def test_leaving_out_an_action_against_the_policy_is_comas_advantage():
    team = patrol()
    rows = mechrl.record(team, steps=12, sites=[])
    credit = teams.attribute(team, rows, method="leave_one_out", baseline="policy", draws=400)
    expected = rows.outputs.logits.softmax(2) @ torch.arange(3.0)
    seen = torch.stack([rows.obs[name][:, 0] for name in "abc"], 1)
    assert ((credit.values - seen * (rows.actions - expected)).abs() < 0.2 * seen.abs()).all()
    per_episode = torch.stack([credit.values[rows.episode == x].mean(0) for x in (0, 1)])
    assert_close(credit.per_episode, per_episode)


def test_a_team_finds_its_own_background_and_takes_actions_as_played():
    team = patrol()
    rollout = mechrl.record(team, steps=100, sites=[])
    credit = teams.attribute(team, rollout[:1])
    assert credit.baseline == "64 rows drawn from the team's rollout"
    assert_close(credit.values, teams.attribute(team, rollout).values[:1])
    obs, actions = {name: rollout.obs[name] for name in "abc"}, team.split(rollout.actions)
    bare = teams.attribute(team, obs, actions, baseline=(None, dict.fromkeys("abc", 0)))
    assert_close(bare.values, rollout.teammate_rewards.float())
    assert teams.attribute(team, obs, actions).baseline == credit.baseline


def test_maddpgs_credit_equals_brute_force_on_its_own_critic(agents):
    team = trained.maddpg_tag()
    rollout = mechrl.record(team, steps=75, sites=[])
    module = team.roster.critics["agent_0"].module

    def critic(obs, actions):
        return module(torch.cat(list(obs.values()), 1), torch.cat(list(actions.values()), 1))

    def dicts(rows):
        return {name: rows.obs[name] for name in team.names}, team.split(rows.actions)

    expected = torch.stack(
        [brute_force(critic, dicts(rollout), dicts(rollout[[x]])) for x in range(50)]
    )
    credit = teams.attribute(team, rollout, background=rollout[:50], critic_of="agent_0")
    assert_close(credit.values, expected.mean(0), atol=1e-5, rtol=0)


def test_foragers_need_each_other_in_the_environment_and_in_the_mixer(agents):
    team = trained.qmix_lbf()
    rollout = mechrl.record(team, steps=100, sites=[])
    loads = rollout[rollout.rewards > 0]
    assert_close(teams.importance(team, loads).values, loads.rewards.float()[:, None].repeat(1, 2))
    shares = teams.return_shares(team, episodes=8)
    assert_close(shares.values, shares.value[:, None].repeat(1, 2) / 2)
    assert (teams.attribute(team, loads, baseline="noop").values > 0).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda team, rows: teams.return_shares(team, absent="lazy"), "Available: idle, random"),
        (lambda team, rows: teams.return_shares(team, noop=7), "not one of a's actions"),
        (lambda team, rows: teams.return_shares(team, episodes=10**6), "method='sampled'"),
        (lambda team, rows: teams.without(team, "d"), "named 'd'"),
        (lambda team, rows: teams.importance(team, rows.obs), "rows from mechrl.record"),
        (
            lambda team, rows: teams.importance(team, rows, partial(Patrol, THREE, dies={"a": 1})),
            "does not repeat",
        ),
        (lambda team, rows: teams.attribute(team, rows[:0]), "no rows"),
        (lambda team, rows: teams.attribute(team, rows, rows.actions), "its own actions"),
        (lambda team, rows: teams.attribute(team, rows, critic_of="d"), "named 'd'"),
        (lambda team, rows: teams.attribute(team["a"], rows), "needs a Team"),
        (
            lambda team, rows: teams.agreement(
                teams.attribute(team, rows), teams.return_shares(team, episodes=2, seed=1)
            ),
            "'seed': 0, .* 'seed': 1",
        ),
    ],
)
def test_bad_input_names_its_cause(call, message):
    team = patrol()
    with pytest.raises((ValueError, TypeError), match=message):
        call(team, mechrl.record(team, steps=12, sites=[]))


def test_the_environment_is_asked_about_the_episodes_that_were_recorded():
    team = patrol()  # Its usual way is to sample.
    rollout = mechrl.record(team, steps=36, sites=[], act="greedy")
    credit = teams.attribute(team, rollout, baseline="noop")
    with pytest.raises(ValueError, match="the same episodes"):
        teams.agreement(credit, teams.return_shares(team, episodes=6))
    shares = teams.return_shares(team, episodes=6, act="greedy")
    assert teams.agreement(credit, shares).correlation.mean == pytest.approx(1)
    whole = teams.importance(team, rollout[rollout.step == 0], horizon=6)
    assert_close(whole.value, shares.value)


def test_same_first_skips_the_environments_ties_and_shares_out_the_critics():
    truth = torch.tensor([[2.0, 1, 0], [0, 2, 1], [1, 1, 0], [0, 0, 3]])
    values = torch.tensor([[5.0, 0, 0], [3, 2, 0], [0, 0, 1], [0, 4, 4]])
    found = teams.Agreement(list("abc"), values, truth, torch.arange(4))
    assert found.same_first.mean == pytest.approx((1 + 0 + 0.5) / 3)
    expected = torch.corrcoef(torch.stack([values.flatten(), truth.flatten()]))[0, 1]
    assert found.correlation.mean == pytest.approx(float(expected), abs=1e-4)
    alike = teams.Agreement(list("abc"), values, truth[:, :1].expand(4, 3), torch.arange(4))
    assert alike.to_frame()["score"].isna().tolist() == [False, True, True]


def test_credit_over_time_draws_one_episodes_steps():
    team = patrol()
    rollout = mechrl.record(team, steps=18, sites=[])
    credit = teams.attribute(team, rollout, baseline="noop")
    for episode, chart in ((0, credit.plot_over_time()), (2, credit.plot_over_time(2))):
        drawn = chart.data.pivot(index="step", columns="teammate", values="credit")
        assert_close(torch.tensor(drawn.to_numpy()), credit.values[rollout.episode == episode])
    with pytest.raises(ValueError, match="No episode is named 7"):
        credit.plot_over_time(7)


def test_an_edit_at_the_output_site_overrules_that_teammate_alone():
    team = patrol(MIXED)
    assert [team.output_site(name) for name in "ab"] == ["a.out.action", "b.out.logits"]
    rows = mechrl.record(team, steps=12, sites=[])
    forced = team.edited(mechrl.Edit(team.output_site("b"), lambda x: x * 0 + torch.eye(3)[2]))
    before, after = (team.split(each(rows).action) for each in (team, forced))
    assert (after["b"] == 2).all()
    assert_close([after["a"], after["c"]], [before["a"], before["c"]])


def test_bare_observations_take_a_critics_memory_as_state():
    def judge(obs, memory):
        return obs["a"][:, 0] * memory[:, 0], memory + obs["b"][:, :1]

    critic = teams.Value(nn.Module(), judge, memory=torch.ones(1))
    team = teams.wrap(nn.Linear(4, 3), critic, env=partial(Patrol, THREE))
    rows = mechrl.record(team, steps=12, sites=[])
    explain = partial(teams.attribute, team, baseline="zeros")
    assert_close(explain(rows.obs, state=rows.state).values, explain(rows).values)
    assert_close(explain(rows, state="initial")["a"], rows.obs["a"][:, 0])
    with pytest.raises(ValueError, match="has memory"):
        explain(rows.obs)
