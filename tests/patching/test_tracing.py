import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import Patch, Site, patching, targets
from mechrl.core.errors import NotApplicableError
from tests.support.data import noise
from tests.support.dt import load_dt
from tests.support.environments import Countdown
from tests.support.networks import RECURRENT, Mlp, agent_of


def episodes(lengths, seed):
    """Noise for observations, actions and rewards."""
    rows = sum(lengths)
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    actions, rewards = (noise(rows, seed=seed + 10) > 0).long(), noise(rows, seed=seed + 20)
    obs = noise(rows, 4, seed=seed)
    return mechrl.Rollout.from_tensors({}, ids, obs=obs, actions=actions, rewards=rewards)


def play(agent, episode, site, edit=None):
    """One episode a step at a time: its values, and the site's activations."""
    agent, state, values, seen = agent.edited(*[edit] * bool(edit)), agent.initial_state(1), [], []
    for step in range(len(episode)):
        now = episode[step]
        output, cache = agent.run_with_cache(
            mechrl.Inputs(now.obs, state, step=now.step), sites=site
        )
        state = agent.after_step(output.state, now.actions, now.rewards)
        values.append(output.value[0])
        seen.append(cache[str(site)])
    return torch.stack(values), seen


def by_plain_loop(agent, clean, corrupt, site, lag, index=None):
    longest = int(clean.step.max()) + 1
    found = torch.full((len(clean.episode.unique()), longest - (lag or 0)), torch.nan)
    for pair in range(len(found)):
        source, base = clean[clean.episode == pair], corrupt[corrupt.episode == pair]
        seen, before = play(agent, source, site)[1], play(agent, base, site)[0]
        for step in range(len(base) - (lag or 0)):
            patch = Patch(Site(site, index), seen[step], carry=True, when=range(step, step + 1))
            read = -1 if lag is None else step + lag
            found[pair, step] = (play(agent, base, site, patch)[0] - before)[read]
    return found


def assert_equals_loop(agent, site, lag=None, lengths=(5, 2, 4), index=None, loop_index=None):
    clean, corrupt = episodes(lengths, 0), episodes(lengths, 1)
    traced = patching.trace(agent, clean, corrupt, Site(site, index), target=targets.value, lag=lag)
    expected = by_plain_loop(agent, clean, corrupt, site, lag, loop_index or index)
    assert expected.nan_to_num().abs().max() > 1e-4
    assert_close(*traced.values.values(), expected, atol=2e-6, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize("kind", RECURRENT)
@pytest.mark.parametrize(("site", "lag"), [("obs", None), ("memory", 2), ("fc", 0)])
def test_a_recurrent_trace_equals_a_plain_loop(kind, site, lag):
    assert_equals_loop(agent_of(RECURRENT[kind]()), site, lag)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(0, 5))
def test_any_lengths_and_any_unit_equal_a_plain_loop(lengths, unit):
    torch.manual_seed(0)
    assert_equals_loop(agent_of(RECURRENT["gru_cell"]()), "memory", lengths=lengths, index=unit)


def test_memory_is_fed_the_recorded_actions_and_rewards():
    def feedback(state, actions, rewards):
        return state + actions[:, None] - rewards[:, None]

    assert_equals_loop(agent_of(RECURRENT["gru_cell"](), feedback=feedback), "memory")


def test_an_agents_own_edits_stay_in_place():
    steer = mechrl.Steer("memory", torch.ones(6), carry=True, when=range(1, 3))
    assert_equals_loop(agent_of(RECURRENT["gru_cell"]()).edited(steer), "fc")


def test_blocks_of_variants_change_nothing(monkeypatch):
    monkeypatch.setattr("mechrl.engine.blocks.BLOCK_ENTRIES", 1)
    assert_equals_loop(agent_of(RECURRENT["lstm"]()), "memory")


class Windowed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Linear(4, 8), nn.Parameter(torch.randn(3, 8))
        self.placed, self.head = nn.Identity(), nn.Linear(8, 3)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, past):
        x = self.placed(self.embed(past.obs) + self.position)
        x = self.head(self.block(x + (past.actions - past.rewards)[..., None])[:, -1])
        return x[:, :2], x[:, 2]


def windowed():
    net, window = Windowed(), mechrl.Window(3, pad_action=2, pad_reward=0)
    return mechrl.wrap(net, noise(1, 4), outputs=("logits", "value"), window=window, step=net)


@pytest.mark.parametrize("lag", [None, 1])
def test_a_windowed_trace_equals_a_plain_loop(lag):
    assert_equals_loop(windowed(), "obs", lag)
    assert_equals_loop(windowed(), "embed", lag, loop_index=-1)
    assert_equals_loop(windowed(), "embed", lag, index=(slice(None), 3), loop_index=(-1, 3))


def test_a_patched_token_does_not_bring_its_old_position_along():
    agent, clean, corrupt = windowed(), episodes([5], 0), episodes([5], 1)
    found = patching.trace(agent, clean, corrupt, ["embed", "placed"], target=targets.value).values
    assert_close(found["placed"], found["embed"])
    assert found["placed"][0].bool().tolist() == [False, False, True, True, True]


class Latch(nn.Module):
    """Stores entry 0 at step 2 and acts on it from then on. `idle` is computed and never used."""

    def __init__(self):
        super().__init__()
        self.seen, self.idle, self.held = nn.Identity(), nn.Linear(4, 4), nn.Identity()

    def forward(self, obs, state):
        self.idle(obs)
        clock = state[:, 2:]
        held = self.held(torch.where(clock == 2, self.seen(obs)[:, :2], state[:, :2]))
        return held[:, :1] * torch.tensor([1, -1]), torch.cat([held, clock + 1], dim=1)


def test_a_planted_memory_is_found_at_one_step_and_nowhere_else():
    agent = mechrl.wrap(Latch(), noise(1, 4), outputs=("logits", "state"), state=torch.zeros(3))
    sides = episodes([6] * 16, 0), episodes([6] * 16, 1)
    traced = patching.trace(agent, *sides, ["obs", Site("seen")[1], "idle", "held"])
    assert_close(traced.share("obs").float(), torch.eye(6)[2])
    assert traced.steps("obs") == [2]
    assert traced.steps("held") == [2, 3, 4, 5]
    assert not traced.values["idle"].any()
    assert not traced.values["seen[1]"].any()
    same = patching.trace(agent, sides[0], sides[0], "obs")
    assert same.steps("obs") == []
    assert not same.values["obs"].any()


def test_another_agents_recorded_memory_is_not_taken_for_an_effect():
    agent = agent_of(RECURRENT["gru_cell"]())
    own, foreign = (
        [mechrl.replay(by, episodes([5, 5], seed), sites=[]) for seed in (0, 1)]
        for by in (agent, agent.untrained())
    )
    first, second = (
        patching.trace(agent, *(x[x.step > 1] for x in sides), target=targets.value)
        for sides in (own, foreign)
    )
    assert_close(first.values, second.values)


@pytest.mark.parametrize("name", ["memory-gru", "dt-minigrid-memory"])
def test_tracing_finds_the_cue_and_patching_it_there_turns_the_agent(name, agents):
    agent = mechrl.load(name) if name == "memory-gru" else load_dt(agents)
    rollout = mechrl.record(agent, steps=6 * 40, sites=[])
    key, ball = patching.episodes_by_concept(rollout, "cue_is_key", 12)
    assert key.step.tolist() == [0, 1, 2, 3, 4] * 12
    assert len(torch.cat([key.episode, ball.episode]).unique()) == 24
    assert key.concepts["cue_is_key"].all()
    assert not ball.concepts["cue_is_key"].any()
    assert_close(key.concepts["key_is_up"], ball.concepts["key_is_up"])
    for clean, corrupt in ((key, ball), (ball, key)):
        assert patching.trace(agent, clean, corrupt, "obs").steps("obs") == [0]
        labels = {name: rollout.concepts[name][rollout.step == 0] for name in rollout.concepts}
        alike = [labels[x] == corrupt.concepts[x][0] for x in ("cue_is_key", "key_is_up")]
        for step, succeeds in ((0, False), (2, True)):
            patch = Patch("obs", clean[step].obs, carry=True, when=range(step, step + 1))
            played = mechrl.evaluate(agent.edited(patch), episodes=16, max_steps=8)
            chosen = (alike[0] & alike[1])[:16]
            assert not played.cut[chosen].any()
            assert (played.returns[chosen] > 0).unique().tolist() == [succeeds]


def test_pairs_of_a_fixed_length_are_matched_on_what_was_seen():
    obs = torch.tensor([0.0, 5, 9, 5.1, 0.2, 9.3]).repeat_interleave(3)[:, None]
    ids, kind = torch.arange(18) // 3, (torch.arange(18) >= 9).float()
    rollout = mechrl.Rollout.from_tensors({}, ids, obs=obs)
    clean, corrupt = patching.episodes_by_concept(rollout, kind, steps=2)
    pairs = zip(corrupt.episode.tolist(), clean.episode.tolist(), strict=True)
    assert sorted(pairs) == [(0, 4), (0, 4), (1, 3), (1, 3), (2, 5), (2, 5)]


def test_what_cannot_be_traced_or_paired_is_refused():
    agent, four = agent_of(RECURRENT["gru_cell"]()), episodes([4], 0)
    with pytest.raises(NotApplicableError, match="no memory"):
        patching.trace(agent_of(Mlp()), four, four)
    with pytest.raises(ValueError, match=r"lengths \[4\] and 2 corrupt"):
        patching.trace(agent, four, episodes([2, 2], 0))
    with pytest.raises(ValueError, match="lag is from 0 to 3"):
        patching.trace(agent, four, four, lag=4)
    with pytest.raises(TypeError, match="but got Tensor"):
        patching.trace(agent, four.obs, four.obs)
    with pytest.raises(ValueError, match="none of the present step's tokens"):
        patching.trace(windowed(), four, four, Site("embed")[0])
    rollout = mechrl.record(agent, Countdown, steps=40)
    with pytest.raises(ValueError, match="values within one episode"):
        patching.episodes_by_concept(rollout, "obs[0]")
    with pytest.raises(NotApplicableError, match="No two episodes differ"):
        patching.episodes_by_concept(rollout, torch.ones(40))
