import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import mechrl
from mechrl import shapley
from mechrl.shapley import conditional
from mechrl.zoo import gridworld, mastermind
from tests.shapley.tasks import KnownTask, RandomTask, formula_agent, lookup_agent

KINDS = ["behaviour", "prediction", "outcome"]
PLAYERS = {
    "gridworld": gridworld.load,
    "mastermind_222_lowest_index": partial(mastermind.load, ties="first"),
    "mastermind_222_uniform_ties": mastermind.load,
}
CELLS = [[0, 0], [1, 0], [1, 1], [1, 2], [0, 2]]
VISITS = torch.tensor([CELLS[n] for n in (0, 1, 1, 2, 2, 3, 3)]).float()
close = partial(assert_close, rtol=0, atol=1e-6, check_dtype=False)


@pytest.fixture(scope="module")
def reference(agents):
    return json.loads((agents.parent / "reference" / "sverl_reference.json").read_text())


def column(rows, *keys):
    for key in keys:
        rows = [row[key] for row in rows]
    return torch.tensor(rows, dtype=torch.double)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("task", PLAYERS)
def test_values_match_the_authors(reference, task, kind):
    rows = reference[task]["states"]
    found = shapley.exact(PLAYERS[task](), kind=kind, at=column(rows, "state"))
    close(found.values, column(rows, "shapley", kind))
    close(found.empty, column(rows, "null", kind))
    assert list(found.features) == reference[task]["features"]
    assert found.errors is None


@pytest.mark.parametrize("kind", KINDS)
def test_visits_of_a_greedy_q_table_give_the_same(reference, kind):
    task = reference["mastermind_222_uniform_ties"]
    table, rows = task["policy_all_nonterminal_states"], task["states"]
    agent = lookup_agent(column(table, "state"), column(table, "q"), outputs="q", act="greedy")
    counts = (column(rows, "steady_state") * 28).round().long()
    visits = column(rows, "state").repeat_interleave(counts, dim=0)
    found = shapley.exact(agent, visits, kind=kind, env=mastermind.env())
    close(found.values, column(rows, "shapley", kind).repeat_interleave(counts, dim=0))


@settings(max_examples=8)
@given(st.integers(0, 10_000), st.sampled_from([1.0, 0.8]))
def test_values_follow_the_definitions_in_random_tasks(seed, gamma):
    task = KnownTask(seed)
    agent = task.agent(env=partial(KnownTask, seed))
    for kind in KINDS:
        found = shapley.exact(agent, kind=kind, at=np.array(task.states), gamma=gamma)
        close(found.values, task.shapley(kind, gamma))
        close(found.values.sum(1), found.full - found.empty)


@pytest.mark.parametrize("kind", KINDS)
def test_grouping_by_coalition_follows_the_definitions_too(kind, monkeypatch):
    monkeypatch.setattr(conditional, "table_costs", lambda *_: (1, 0))
    monkeypatch.setattr(conditional, "WORTHS_AT_ONCE", 4 * 8 * 3)  # Four states, and then two.
    task = KnownTask(0)
    found = shapley.exact(
        task.agent(env=partial(KnownTask, 0)), kind=kind, at=np.array(task.states)
    )
    close(found.values, task.shapley(kind))


def test_a_counted_model_is_exact_where_the_task_is_certain():
    hidden = gym.wrappers.TransformReward(gridworld.env(), lambda reward: 2 * reward)
    found = shapley.exact(gridworld.load(), VISITS, kind="outcome", env=hidden, steps=600)
    close(found.values[0], torch.tensor([8.0, 4.0]))
    assert found.errors is None
    assert "counted from 600 steps" in repr(found)


def test_a_counted_model_owns_up_to_its_error_where_the_task_is_random():
    task = RandomTask(3)
    states = shapley.SteadyState(np.array(task.states), task.steady_state())
    options = {"kind": "outcome", "env": partial(RandomTask, 3), "steps": 4000}
    found = shapley.exact(task.agent(), states, **options)
    missed = (found.values - task.shapley("outcome")).abs()
    assert (missed < found.margins).float().mean() > 0.8
    assert missed.mean() > 0.1 * found.errors.mean()


def test_a_recorded_steady_state_approaches_the_solved_one():
    agent = gridworld.load()
    rollout = mechrl.record(agent, steps=2000)
    found, solved = (shapley.exact(agent, x, at=VISITS).values for x in (rollout, None))
    close(found, solved, atol=0.02)
    assert shapley.exact(agent, rollout).values.shape == (2000, 2, 4)


def trapped_agent():
    """Optimal where it goes, but in the cell that it never visits it walks into the wall."""
    return lookup_agent(CELLS, np.eye(4)[[1, 0, 0, 0, 3]], np.zeros(5), env=gridworld.env)


def test_a_masked_policy_that_never_ends_is_reported():
    agent, visits = trapped_agent(), torch.tensor(CELLS).float()[[0, 1, 1, 2, 2, 3, 3, 4]]
    shapley.exact(agent, VISITS, kind="outcome")  # Nothing leads west, so nothing is wrong.
    with pytest.raises(shapley.NeverEndsError, match=r"\[1.0, 2.0\].*action 3.*gamma=0.99"):
        shapley.exact(agent, visits, kind="outcome", at=visits[5:6])
    assert shapley.exact(agent, visits, kind="outcome", gamma=0.9).values.isfinite().all()


def test_a_policy_that_never_ends_has_no_steady_state():
    agent = lookup_agent(CELLS, np.eye(4)[[1, 0, 2, 0, 0]], np.zeros(5), env=gridworld.env)
    with pytest.raises(shapley.NeverEndsError, match="no steady state"):
        shapley.steady_state(agent)
    assert len(shapley.steady_state(agent, epsilon=0.1)) == 5


def test_credit_goes_to_what_tells_and_groups_cover_the_observation():
    bits = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 2).repeat(2, 1)
    states, agent = bits[:, [0, 0, 1]], formula_agent(lambda obs: 4 * obs[:, 0], 3)
    signs = 2 * bits[:, :1] - 1
    explain = partial(shapley.exact, agent, states, kind="prediction")
    close(explain().values, signs * torch.tensor([1, 1, 0]))  # The copy tells as much.
    for members in ([0, 1], slice(2), ["obs[0]", 1], torch.tensor([True, True, False])):
        grouped = explain(features={"pair": members})
        close(grouped.values, signs * torch.tensor([2, 0]))
        assert grouped.features == ("pair", "other")


def test_a_masked_policy_keeps_to_the_legal_actions():
    states = torch.tensor([[0.0, 0.0], [0.0, 1.0], [1.0, 1.0]]).repeat(2, 1)
    legal = torch.tensor([[1, 1, 0], [1, 1, 1], [0, 1, 1]]).bool().repeat(2, 1)
    agent = lookup_agent(states[:3], np.eye(3), np.zeros(3), masked=True)
    found = shapley.exact(agent, mechrl.Inputs(states, mask=legal))
    close(found.empty[0], torch.tensor([0.5, 0.5, 0]))
    close(found.values[0], torch.tensor([[0, 0, 0], [0.5, -0.5, 0]]))


def test_concepts_leave_the_rest_unexplained():
    bits = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 3)
    concepts = {"ball_x": bits[:, 0].where(bits[:, 0] > 0, torch.nan), "bat_y": bits[:, 1]}
    rollout = mechrl.Rollout.from_tensors({}, torch.arange(8), obs=bits, concepts=concepts)
    agent = formula_agent(lambda obs: 2 * obs[:, 0] + 2 * obs[:, 2], 3)
    found = shapley.exact(agent, rollout, kind="prediction", features="objects")
    assert found.features == ("ball", "bat")
    close(found.values, (2 * bits[:, :1] - 1) * torch.tensor([1, 0]))
    close(found.unexplained, 2 * bits[:, 2] - 1)
    assert "leave 50%" in repr(found)


@pytest.mark.parametrize(
    ("states", "options", "message"),
    [
        (torch.rand(50, 2), {}, "never repeat.*shapley.sampled"),
        (torch.cat([torch.zeros(60, 2), torch.rand(240, 2)]), {}, "never repeat"),
        (VISITS, {"kind": "behavior"}, "Did you mean 'behaviour'"),
        (VISITS, {"kind": "outcome"}, "needs env="),
        (VISITS, {"at": torch.tensor([[0.0, 2.0]])}, "not among the visited"),
        (VISITS * torch.nan, {}, "NaN"),
        (VISITS[:, :1], {}, "Wrong observation shape"),
        (VISITS, {"features": {"a": [0], "b": [0, 1]}}, "share an entry"),
        (VISITS, {"features": {"a": [2]}}, "must pick some"),
        (VISITS, {"features": ["x"]}, "names each"),
        (VISITS, {"features": "objects"}, "needs a rollout with concepts"),
        (VISITS, {"act": mechrl.epsilon_greedy(0.1)}, "epsilon="),
        (VISITS, {"gamma": 2}, "from 0 to 1"),
        (None, {"env": "CartPole-v1"}, "cannot be solved"),
    ],
)
def test_bad_input_is_named(states, options, message):
    with pytest.raises(ValueError, match=message):
        shapley.exact(formula_agent(lambda obs: obs[:, 0], 2), states, **options)


def test_a_large_board_is_refused_before_any_work():
    with pytest.raises(ValueError, match=r"36 features.*mechrl.shapley.fit"):
        shapley.exact(mastermind.consistent(4, 6, 3))
