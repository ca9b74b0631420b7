"""Credit from bare critics, against definitions, closed forms and peers."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from mechrl import DivergedError
from mechrl.core.errors import NotApplicableError
from mechrl.teams import attribute
from mechrl.teams.credit import additive
from mechrl.teams.credit import game as critic_game
from mechrl.teams.credit import methods as credit_methods
from tests.teams.critics import NAMES, Additive, Joint, brute_force, rows_of, states

CLOSE = {"atol": 1e-5, "rtol": 0}


@pytest.fixture
def from_terms(monkeypatch):
    """Cuts the graph however small the job, and lists how many layers each block summed from terms."""
    used, faster = [], additive.faster

    def watched(game, cut):
        played, rows = faster(game, cut)
        used.append(None if played is game else len(cut.sums))
        return played, rows

    monkeypatch.setattr(credit_methods, "ROWS_WORTH_A_GRAPH", 0)
    monkeypatch.setattr(additive, "faster", watched)
    return used


@given(st.integers(1, 4), st.integers(1, 5), st.booleans(), st.booleans())
def test_exact_values_equal_brute_force_and_add_up(teammates, rows, one_each, has_actions):
    names = "abcd"[:teammates]
    point, baseline = states(rows, names), states(rows if one_each else 1, names)
    if not has_actions:
        point, baseline = (point[0], None), (baseline[0], None)
    critic = Joint(*point)
    credit = attribute(critic, *point, baseline=baseline)
    assert_close(credit.values, brute_force(critic, point, baseline), **CLOSE)
    gap = (critic(*point) - critic(*baseline)).detach().flatten()
    assert_close(credit.values.sum(1), gap, **CLOSE)
    assert credit.relative_error < 1e-5


def test_values_and_interactions_equal_shapiqs():
    import shapiq

    point, baseline = states(1, "abcde"), states(1, "abcde")
    critic = Joint(*point)

    def worths(present):
        mixed = [
            {n: own[n].where(torch.tensor(present[:, [i]]), other[n]) for i, n in enumerate(own)}
            for own, other in zip(point, baseline, strict=True)
        ]
        return critic(*mixed).detach().flatten().numpy()

    peer = shapiq.ExactComputer(n_players=5, game=worths)
    credit = attribute(critic, *point, baseline=baseline, interactions=True)
    expected = peer("SV", 1).get_n_order_values(1), peer("SII", 2).get_n_order_values(2)
    assert_close(credit.values[0], torch.tensor(expected[0]).float(), **CLOSE)
    assert_close(credit.interactions.values[0], torch.tensor(expected[1]).float(), **CLOSE)


@pytest.mark.parametrize("method", ["exact", "sampled", "leave_one_out", "integrated_gradients"])
def test_an_additive_mixer_gives_each_teammate_its_term_minus_the_baselines(method):
    point, background = states(20), states(5)
    critic = Additive(*point)
    credit = attribute(critic, *point, background=background, method=method, steps=400)
    expected = critic.terms(*point) - critic.terms(*background).mean(0)
    tolerance = 0.05 if method == "integrated_gradients" else 1e-5
    assert_close(credit.values, expected.detach(), atol=tolerance, rtol=0)


def test_an_additive_mixer_has_no_interactions():
    point = states(20)
    assert attribute(Additive(*point), *point, interactions=True).interactions.strength.max() < 1e-5


@pytest.mark.parametrize(
    "method", ["exact", "sampled", "leave_one_out", "integrated_gradients", "gradient", "lrp"]
)
def test_an_ignored_teammate_gets_nothing(method):
    point = states(20)
    critic = Joint(*point)
    with torch.no_grad():
        critic.net[0].weight[:, [4, 5, 6, 7, 8, 15, 16]] = 0
    credit = attribute(critic, *point, method=method)
    assert credit["b"].abs().max() < 1e-6
    assert min(credit.size("a").mean, credit.size("c").mean) > 0.05


def test_a_background_gives_the_mean_over_its_rows_whatever_the_blocks(monkeypatch):
    point, background = states(7), states(3)
    critic = Joint(*point)
    each = [brute_force(critic, point, rows_of(background, [row])) for row in range(3)]
    monkeypatch.setattr(critic_game, "MOST_PAIRS", 7)
    credit = attribute(critic, *point, background=background)
    assert_close(credit.values, torch.stack(each).mean(0), **CLOSE)
    assert credit.baseline == "all 3 rows of the background given"


def test_the_default_background_is_named_and_its_luck_is_in_the_interval():
    """Against its own states a teammate's mean credit is zero, and intervals must allow that."""
    point, covered = states(400), []
    critic = Joint(*point)
    for seed in range(30):
        credit = attribute(critic, *point, episode=torch.arange(400), draws=16, seed=seed)
        covered += [not credit.estimate(name).excludes_zero for name in NAMES]
    assert credit.baseline == "16 rows drawn from the states explained"
    assert np.mean(covered) > 0.88


@pytest.mark.parametrize(("draws", "samples"), [(1, 8), (1, None), (16, None)])
def test_sampled_intervals_cover_the_exact_values_at_their_rate(draws, samples):
    point, background = states(200, "abcdefg"), states(draws, "abcdefg")
    critic = Joint(*point)
    exact = attribute(critic, *point, background=background, method="exact")
    found = attribute(critic, *point, background=background, method="sampled", samples=samples)
    assert 0.93 < ((found.values - exact.values).abs() <= found.margins).float().mean() < 0.97
    assert_close(found.values.sum(1), exact.explained, **CLOSE)


def test_exact_values_of_a_large_team_are_refused_before_the_critic_runs():
    def critic(obs, actions):
        raise AssertionError

    with pytest.raises(ValueError, match=r"limit is 20 players.*method='sampled'"):
        attribute(critic, *states(1000, [str(i) for i in range(32)]), method="exact")


def product(obs, actions):
    return obs["a"][:, 0] * actions["b"][:, 0] + actions["a"][:, 1]


def test_parts_and_leave_one_out_on_a_closed_form():
    obs, actions = states(6)
    both, alone, zero = obs["a"][:, 0] * actions["b"][:, 0], actions["a"][:, 1], torch.zeros(6)

    def run(**options):
        return attribute(product, obs, actions, baseline="zeros", **options)

    for credit in (run(parts="apart"), run(method="integrated_gradients")):
        assert_close(credit.parts["obs"], torch.stack([both / 2, zero, zero], 1))
        assert_close(credit.parts["actions"], torch.stack([alone, both / 2, zero], 1))
    assert_close(run(parts="actions").values, torch.stack([alone, both, zero], 1))
    assert_close(run(parts="obs").values, torch.stack([both, zero, zero], 1))
    left_out = run(method="leave_one_out")
    assert_close(left_out.values, torch.stack([both + alone, both, zero], 1))
    assert left_out.relative_error > 0.1
    assert_close(run(interactions=True).interactions.values[:, 0, 1], both)
    held = attribute(product, obs, actions, baseline=(None, {n: torch.zeros(2) for n in NAMES}))
    assert_close(held.values, run(parts="actions").values)
    lengths = attribute(product, obs, actions, method="gradient")
    assert_close(lengths["a"], actions["b"][:, 0].hypot(torch.ones(6)))


def test_integrated_gradients_equal_captums():
    from captum.attr import IntegratedGradients

    (obs, _), (start, _) = states(5), states(1)
    critic = Joint(obs, None)
    peer = IntegratedGradients(lambda *x: critic(dict(zip(obs, x, strict=True)), None)[:, 0])
    found = peer.attribute(
        tuple(obs.values()), tuple(start.values()), n_steps=32, method="riemann_middle"
    )
    credit = attribute(critic, obs, baseline=start, method="integrated_gradients")
    assert_close(credit.values, torch.stack([x.sum(1) for x in found], 1).float(), **CLOSE)


def test_lrp_of_a_relu_network_without_biases_is_gradient_times_input():
    obs, _ = states(8)
    critic = Joint(obs, None)
    critic.net = nn.Sequential(nn.Linear(13, 16, False), nn.ReLU(), nn.Linear(16, 1, False))
    moving = {name: x.clone().requires_grad_() for name, x in obs.items()}
    critic(moving, None).sum().backward()
    expected = torch.stack([(x * x.grad).sum(1) for x in moving.values()], 1).detach()
    assert_close(attribute(critic, obs, method="lrp").values, expected, atol=1e-3, rtol=0)


def test_an_entity_mask_finds_a_teammate_that_the_critic_sees_through_anothers_eyes():
    obs, _ = states(6)
    seen, shows = obs["a"][:, 2], {"b": {"a": [2]}}

    def run(**options):
        return attribute(lambda obs: obs["a"][:, 2], obs, baseline="zeros", shows=shows, **options)

    assert_close(run().values, torch.stack([seen, seen * 0, seen * 0], 1))
    for method in ("exact", "integrated_gradients"):
        credit = run(mask="entity", method=method)
        assert_close(credit.values, torch.stack([seen / 2, seen / 2, seen * 0], 1))
    assert_close(run(mask="entity", method="leave_one_out")["b"], seen)


def test_a_global_state_is_split_by_its_slices():
    obs = {"a": torch.zeros(5, 1), "b": torch.zeros(5, 1), "state": torch.randn(5, 5)}
    shows = {"a": {"state": slice(2)}, "b": {"state": [2, 3]}}
    credit = attribute(lambda obs: obs["state"].sum(1), obs, baseline="zeros", shows=shows)
    assert_close(credit.values, obs["state"][:, :4].view(5, 2, 2).sum(2))
    with pytest.raises(NotApplicableError, match="which of its entries are whose"):
        attribute(lambda obs: obs["state"].sum(1), obs, baseline="zeros")


class Attending(nn.Module):
    def __init__(self, obs, actions):
        super().__init__()
        self.own = nn.ModuleDict({n: nn.Linear(x.shape[1] + 2, 64) for n, x in obs.items()})
        self.narrow, self.attention = (
            nn.Linear(64, 8),
            nn.MultiheadAttention(8, 2, batch_first=True),
        )

    def forward(self, obs, actions):
        own = [layer(torch.cat([obs[n], actions[n]], 1)).relu() for n, layer in self.own.items()]
        tokens = self.narrow(torch.stack(own, dim=1)) * 5
        return self.attention(tokens, tokens, tokens)[0].flatten(1).square().sum(1)


class Normalised(Joint):
    def forward(self, obs, actions):
        joined = torch.cat([*obs.values(), *actions.values()], dim=1)
        return self.net(nn.functional.layer_norm(joined, joined.shape[1:]))


class Branching(Joint):
    def forward(self, obs, actions):
        return super().forward(obs, actions) * (1 if obs["a"].max() < 99 else 2)


@pytest.mark.parametrize(
    ("kind", "parts", "layers"),
    [
        (Joint, "together", 1),
        (Joint, "apart", 1),
        (Additive, "together", 0),
        (Attending, "together", 1),
        (Normalised, "together", 0),
        (Branching, "together", None),
    ],
)
def test_terms_give_the_values_of_whole_passes(kind, parts, layers, request):
    point, background = states(9), states(4)
    critic = kind(*point)
    plain = attribute(critic, *point, background=background, parts=parts)
    used = request.getfixturevalue("from_terms")
    found = attribute(critic, *point, background=background, parts=parts)
    assert_close(found.values, plain.values, **CLOSE)
    assert used == [layers]


def test_terms_hold_the_part_that_is_not_explained(from_terms):
    (obs, actions), (_, others) = states(9, "abcde"), states(9, "abcde")
    critic = Joint(obs, actions)
    found = attribute(critic, obs, actions, baseline=(None, others))
    assert_close(found.values, brute_force(critic, (obs, actions), (obs, others)), **CLOSE)
    assert from_terms == [1]


def test_weights_from_inference_mode_and_a_single_draw_work(from_terms):
    point = states(20, "abcde")
    with torch.inference_mode():
        critic = Joint(*point)
    credit = attribute(critic, *point, draws=1, episode=torch.arange(20))
    assert credit.relative_error < 1e-5
    assert credit.to_frame()["low"].isna().all()


def test_the_critic_the_inputs_and_the_random_state_are_left_alone():
    obs, actions = states(20)
    critic = Joint(obs, actions)
    critic.net.insert(2, nn.Dropout())
    before, kept = torch.get_rng_state(), obs["a"].clone()

    class Scaling(nn.Module):
        def forward(self, obs, actions):
            obs["a"].mul_(2)
            return self.critic(obs, actions)

    scaling = Scaling()
    scaling.critic = critic
    first, second = (attribute(scaling, obs, actions, method="sampled").values for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(obs["a"], kept)
    assert torch.equal(before, torch.get_rng_state())
    assert critic.training
    with pytest.raises(ValueError, match=r"dropout.*\.eval\(\)"):
        attribute(lambda obs, actions: critic(obs, actions), obs, actions)


def test_numpy_inputs_and_whole_number_actions():
    obs = {i: np.random.default_rng(i).normal(size=(20, 3)) for i in range(2)}
    actions = {i: np.arange(20) % 3 for i in range(2)}

    def critic(obs, actions):
        return sum(obs[i].gather(1, actions[i][:, None]) for i in obs)

    credit = attribute(critic, obs, actions, baseline=(None, {0: 0, 1: 0}))
    expected = obs[1][np.arange(20), actions[1]] - obs[1][:, 0]
    assert_close(credit[1], torch.tensor(expected).float())
    with pytest.raises(NotApplicableError, match=r"No gradient reaches actions\.0"):
        attribute(critic, obs, actions, method="gradient")
    assert_close(attribute(critic, obs, actions, method="gradient", parts="obs")[0], torch.ones(20))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "shapely"}, ValueError, "Did you mean 'shapley'"),
        ({"baseline": "zero"}, ValueError, "Did you mean 'zeros'"),
        ({"baseline": "noop"}, ValueError, "needs a Team"),
        ({"baseline": states(3)}, ValueError, "pass it as background="),
        ({"baseline": states(1, "ab")}, ValueError, r"nothing for obs\.c"),
        ({"baseline": states(1, obs_size=7)}, ValueError, r"obs\.a has shape \(1, 7\)"),
        ({"baseline": 0.0}, TypeError, r"is \(obs, actions\)"),
        ({"baseline": "zeros", "background": states(2)}, ValueError, "not both"),
        ({"baseline": "zeros", "method": "lrp"}, ValueError, "has no baseline"),
        ({"mask": "entity"}, NotApplicableError, "Pass shows="),
        ({"mask": "entity", "shows": {"a": {"b": [9]}}}, ValueError, "does not fit"),
        ({"mask": "entity", "shows": {"d": {"b": [0]}}}, ValueError, "named 'd'"),
        ({"critic_of": "a"}, ValueError, "bare critic"),
        ({"samples": 0}, ValueError, "at least 1"),
        ({"obs": torch.zeros(20, 3, 4)}, TypeError, "dict by teammate"),
        ({"obs": states(5)[0]}, ValueError, "same rows"),
        (dict(zip(("obs", "actions"), states(2), strict=True)), ValueError, "too few"),
        ({"critic": lambda obs, actions: obs["a"]}, ValueError, "one value for each"),
        ({"critic": lambda obs, actions: obs["a"][:, 0].log()}, DivergedError, "NaN"),
        (
            {"critic": lambda obs, actions: actions["a"].argmax(1) * 1.0, "method": "gradient"},
            NotApplicableError,
            r"No gradient reaches actions\.a",
        ),
    ],
)
def test_bad_input_names_its_cause(options, error, message):
    obs, actions = states(20)
    with pytest.raises(error, match=message):
        attribute(**{"critic": product, "obs": obs, "actions": actions} | options)


@pytest.mark.device
@pytest.mark.parametrize("method", ["exact", "sampled", "integrated_gradients", "gradient"])
def test_a_gpu_gives_the_same_credit(method, from_terms, device):
    point = states(20)
    critic = Joint(*point)
    options = {"method": method, "shows": {"a": {"b": [0]}}}
    for mask in ("slice", "entity"):
        expected = attribute(critic.cpu(), *point, mask=mask, **options).values
        found = attribute(critic.to(device), *point, mask=mask, **options).values
        assert_close(found, expected, atol=1e-4, rtol=1e-3)
