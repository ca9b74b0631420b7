import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mechrl import DivergedError
from mechrl.engine import coalitions


def table_game(table):
    """`table[game, coalition's binary number]`."""

    def game(rows, present):
        numbers = (present * 2 ** torch.arange(present.shape[-1])).sum(-1)
        return table[rows][torch.arange(len(table[rows]))[:, None], numbers]

    return game


def network_game(games, players):
    terms, bias, out = torch.randn(games, players, 32), torch.randn(32), torch.randn(32)
    return lambda rows, present: (present.float() @ terms[rows] + bias).relu() @ out


def over_all_orders(table, players):
    shares = torch.zeros(len(table), players, *table.shape[2:], dtype=torch.double)
    for order in itertools.permutations(range(players)):
        before = 0
        for player in order:
            shares[:, player] += table[:, before + 2**player] - table[:, before]
            before += 2**player
    return shares / math.factorial(players)


@given(st.integers(1, 5), st.sampled_from([(), (3,), (2, 2)]), st.sampled_from([1, 5, 70, 8192]))
def test_exact_values_equal_the_mean_over_all_orders(players, value, rows):
    table = torch.randn(4, 2**players, *value, dtype=torch.double)
    found = coalitions.shapley(table_game(table), 4, players, rows=rows)
    assert_close(found.values, over_all_orders(table, players))
    assert_close((found.empty, found.full), (table[:, 0], table[:, -1]))
    assert not found.margins.any()


def test_values_and_interactions_equal_shapiqs():
    import shapiq

    table = torch.randn(1, 2**6, dtype=torch.double)
    peer = shapiq.ExactComputer(
        n_players=6, game=lambda present: table[0].numpy()[present @ 2 ** np.arange(6)]
    )
    values = coalitions.shapley(table_game(table), 1, 6).values[0]
    pairs = coalitions.interactions(table_game(table), 1, 6, rows=24).values[0]
    assert_close(values, torch.tensor(peer("SV", 1).get_n_order_values(1)))
    assert_close(pairs, torch.tensor(peer("SII", 2).get_n_order_values(2)))


@given(st.integers(1, 6), st.sampled_from([(), (3,)]), st.sampled_from([3, 40, 8192]))
def test_sampled_values_add_up_spare_an_ignored_player_and_ignore_the_blocks(players, value, rows):
    table = torch.randn(3, 2 ** (players - 1), *value, dtype=torch.double)
    game = table_game(torch.cat([table, table], dim=1))
    for solve in (coalitions.interactions, coalitions.shapley):
        found = solve(game, 3, players, method="sampled", samples=6, rows=rows)
        whole = solve(game, 3, players, method="sampled", samples=6)
        assert_close((found.values, found.errors), (whole.values, whole.errors))
        assert found.values[:, -1].abs().max() < 1e-12
    assert_close(found.values.sum(1), found.full - found.empty)


def test_two_samples_are_exact_where_players_interact_in_pairs():
    weights = torch.randn(30, 30, dtype=torch.double).triu()

    def game(rows, present):
        return ((present.double() @ weights) * present).sum(-1)

    both = weights + weights.T
    assert_close(coalitions.shapley(game, 1, 30, samples=2).values[0], both.sum(1) / 2)
    assert_close(coalitions.interactions(game, 1, 30, samples=2).values[0], both.fill_diagonal_(0))


@pytest.mark.parametrize("samples", [8, 32])
@pytest.mark.parametrize("solve", [coalitions.shapley, coalitions.interactions])
def test_sampled_intervals_cover_the_exact_value_at_their_rate(solve, samples):
    game = network_game(300, 8)
    exact = solve(game, 300, 8, method="exact").values
    found = solve(game, 300, 8, method="sampled", samples=samples)
    covered = ((found.values - exact).abs() <= found.margins)[exact != 0]
    assert 0.93 < covered.float().mean() < 0.97


def test_too_few_samples_give_standard_errors_but_no_interval():
    found = coalitions.shapley(network_game(5, 8), 5, 8, samples=4)
    assert found.errors.mean() > 0.01
    assert found.margins.isnan().all()


def test_errors_of_different_games_cancel():
    table = torch.randn(1, 2**6, dtype=torch.double)
    found = coalitions.shapley(table_game(table.expand(2000, -1)), 2000, 6, samples=2)
    error = found.values - over_all_orders(table, 6)
    assert error.mean(0).abs().max() < error.std() / 12


def test_no_call_holds_more_than_the_rows_allowed():
    sizes = []

    def game(rows, present):
        sizes.append((rows.stop - rows.start) * present.shape[1])
        return present.sum(-1).float().expand(rows.stop - rows.start, -1)

    for solve in (coalitions.shapley, coalitions.interactions):
        for method, players in (("exact", 3), ("exact", 10), ("sampled", 3), ("sampled", 20)):
            solve(game, 30, players, method=method, samples=4, rows=100)
    assert max(sizes) <= 100


def test_too_many_players_for_exact_values_are_refused_before_any_work():
    with pytest.raises(ValueError, match=r"limit is 20 players.*method='sampled'"):
        coalitions.shapley(None, 1, 32, method="exact")


def test_a_nan_is_an_error():
    with pytest.raises(DivergedError):
        coalitions.shapley(table_game(torch.tensor([[0, 1, math.nan, 2]])), 1, 2)
