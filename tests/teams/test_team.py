"""A team plays as a plain loop over its game does, whatever its teammates are like."""

from collections import Counter
from functools import partial

import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from pettingzoo.utils.conversions import parallel_to_aec
from torch import nn

import mechrl
from mechrl import teams
from tests.support.games import Patrol, episode_seed
from tests.support.teams import Mlp, QMixer, RnnAgent

THREE = dict.fromkeys("abc", spaces.Discrete(3))
BOX = spaces.Box(-1, 1, (2,))
LINEUPS = {
    "discrete": {"a": spaces.Discrete(3, start=1), "b": spaces.Discrete(5)},
    "parts": {
        "a": spaces.MultiDiscrete([2, 3]),
        "b": spaces.Discrete(4),
        "c": spaces.MultiBinary(2),
    },
    "continuous": {"a": BOX, "b": spaces.Box(0, 1, (3,))},
    "mixed": {"a": BOX, "b": spaces.Discrete(3), "c": spaces.MultiDiscrete([2, 2])},
}


class Gru(nn.Module):
    def __init__(self, inputs=4, outputs=3):
        super().__init__()
        self.gru, self.head = nn.GRUCell(inputs, 8), nn.Linear(8, outputs)

    def forward(self, obs, state):
        state = self.gru(obs, state)
        return 5 * self.head(state), state


def recurrent(net, **options):
    outputs, state = ("logits", "state"), torch.zeros(8)
    return mechrl.wrap(net, torch.zeros(1, 4), outputs=outputs, state=state, **options)


def greedy(space, raw):
    if isinstance(space, spaces.Box):
        return np.clip(raw.numpy(), space.low, space.high)
    if isinstance(space, spaces.MultiBinary):
        return (raw > 0).numpy().astype(np.int8)
    if isinstance(space, spaces.MultiDiscrete):
        return np.array([part.argmax() for part in raw.split(space.nvec.tolist())])
    return int(raw.argmax() + space.start)


@torch.no_grad()
def by_hand(game, decide, episode):
    obs, infos = game.reset(seed=episode_seed(0, episode))
    returns, memory = Counter(), {}
    while game.agents:
        actions = {a: decide(a, torch.tensor(obs[a]), memory, infos[a]) for a in game.agents}
        obs, rewards, _, _, infos = game.step(actions)
        returns.update(rewards)
    return [returns[agent] for agent in game.possible_agents]


def assert_plays_as(team, make, decide):
    wanted = torch.tensor([by_hand(make(), decide, episode) for episode in range(4)]).double()
    played = mechrl.evaluate(team, episodes=4)
    torch.testing.assert_close(played.by_teammate, wanted, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(played.returns, wanted.sum(1), atol=1e-5, rtol=1e-5)
    for index, name in enumerate(team.names):
        alone = mechrl.evaluate(team[name], episodes=4).returns
        torch.testing.assert_close(alone, wanted[:, index], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("acts", LINEUPS.values(), ids=LINEUPS)
def test_teammates_may_differ_in_their_spaces_and_die(acts):
    widths = {name: 3 + index for index, name in enumerate(acts)}
    nets = {name: nn.Linear(widths[name], spaces.flatdim(acts[name])) for name in acts}
    make = partial(Patrol, acts, widths, dies={"a": 3})
    team = teams.wrap(nets, env=make)

    assert_plays_as(team, make, lambda name, obs, *_: greedy(acts[name], nets[name](obs)))

    rollout = mechrl.record(team, steps=12, sites=[])
    assert rollout.obs["active"][:6, 0].tolist() == [True] * 3 + [False] * 3
    assert not rollout.obs["a"][3:6].any()
    assert not team.split(rollout.actions)["a"][3:6].any()
    torch.testing.assert_close(team.join(team.split(rollout.actions)), rollout.actions)
    for name in acts:
        own, whole = team[name](rollout[:3]), team.output_of(name, team(rollout[:3]))
        torch.testing.assert_close(whole.parts(), own.parts())


def test_each_teammate_of_a_mixed_team_samples_in_its_own_way():
    def gaussian(obs):
        return torch.full((len(obs), 2), 0.2), torch.full((2,), 0.1)

    def chances(obs):
        return torch.tensor([0.7, 0.2, 0.1]).log().expand(len(obs), 3)

    wrap = partial(mechrl.wrap, nn.Identity(), torch.zeros(1, 4))
    actors = {
        "a": wrap(step=gaussian, outputs=("mean", "std"), act="sample"),
        "b": wrap(step=chances, act="sample"),
        "c": wrap(step=chances),
    }
    game = partial(Patrol, {"a": BOX, "b": THREE["a"], "c": THREE["a"]})
    team = teams.wrap(actors, env=game)
    own = team.split(mechrl.record(team, steps=900, sites=[]).actions)
    assert [own["a"].mean(), own["a"].std()] == pytest.approx([0.2, 0.1], abs=0.01)
    assert (own["b"].bincount() / 900).tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.05)
    assert not own["c"].any()


def test_each_teammate_keeps_its_own_memory_and_obeys_its_mask():
    net, make = Gru(), partial(Patrol, THREE, dies={"b": 2}, masks=True)

    def decide(name, obs, memory, info):
        logits, memory[name] = net(obs, memory.get(name, torch.zeros(8)))
        return int(logits.masked_fill(~torch.tensor(info["action_mask"]), -torch.inf).argmax())

    team = teams.wrap(recurrent(net), env=make)
    assert_plays_as(team, make, decide)
    state = mechrl.record(team, steps=6, sites=[]).state
    assert torch.equal(state["b"][2], state["b"][5])
    assert not torch.equal(state["a"][2], state["a"][5])


def test_epymarl_agents_get_their_index_last_action_and_padding():
    acts, widths = {"a": spaces.Discrete(3), "b": spaces.Discrete(4)}, {"a": 4, "b": 2}
    net, make = RnnAgent(4 + 4 + 2, 8, 4, recurrent=True), partial(Patrol, acts, widths, {"a": 4})
    nn.init.normal_(net.fc1.weight, std=3)
    nn.init.normal_(net.fc2.weight, std=3)

    def decide(name, obs, memory, info):
        hidden, last = memory.get(name, (torch.zeros(8), torch.zeros(4)))
        parts = [obs, torch.zeros(4 - len(obs)), last, torch.eye(2)["ab".index(name)]]
        q, hidden = net(torch.cat(parts), hidden)
        action = int(q[: acts[name].n].argmax())
        memory[name] = hidden, torch.eye(4)[action]
        return action

    mixer = QMixer(2, 2)
    team = teams.from_epymarl(net, mixer=mixer, env=make, obs_last_action=True, global_state=True)
    assert_plays_as(team, make, decide)
    rollout = mechrl.record(team, steps=16, sites=[])[[1, 2, 3, 7]]
    state = rollout.obs["state"].float()
    mixed = mixer(rollout.outputs.q.amax(-1), state).flatten()
    torch.testing.assert_close(rollout.outputs.value, mixed)
    torch.testing.assert_close(team.critic()(rollout).value, mixed)
    weights = mixer.hyper_w_1(state).abs().view(4, 2, -1)
    torch.testing.assert_close(team.mixing_weights(rollout), weights)


def test_turns_that_make_a_simultaneous_move_are_one_step():
    net, make = nn.Linear(4, 3), partial(Patrol, THREE, dies={"b": 2})
    team = teams.wrap(net, env=make)
    in_turns = mechrl.evaluate(team, lambda: parallel_to_aec(make()), 3)
    assert torch.equal(in_turns.by_teammate, mechrl.evaluate(team, episodes=3).by_teammate)
    assert torch.equal(mechrl.evaluate(team, make(), 3).returns, in_turns.returns)


def test_a_turn_based_game_plays_as_pettingzoos_own_loop():
    game_id = "classic/tictactoe-v3"
    net = nn.Sequential(nn.Flatten(), nn.Linear(18, 9))
    team = teams.wrap(net, env=game_id, opponents=["player_2"], act="sample")
    rollout = mechrl.record(team, steps=90, sites=[])
    played, winners = mechrl.evaluate(team, episodes=10), set()
    for episode in range(10):
        game, returns = pettingzoo.make("aec", game_id), Counter()
        game.reset(seed=episode_seed(0, episode))
        rows = iter((rollout.episode == episode).nonzero()[:, 0].tolist())
        for name in game.agent_iter():
            obs, reward, terminated, _, _ = game.last()
            returns[name] += reward
            if terminated:
                game.step(None)
                continue
            row, index = next(rows), team.names.index(name)
            assert rollout.obs["active"][row].tolist() == [name == each for each in team.names]
            assert np.array_equal(rollout.obs[name][row], obs["observation"])
            assert obs["action_mask"][rollout.actions[row, index]]
            game.step(int(rollout.actions[row, index]))
        assert played.by_teammate[episode].tolist() == [returns[name] for name in team.names]
        assert played.returns[episode] == returns["player_1"]
        second = team["player_2"].view(rollout[rollout.episode == episode])
        assert second.rewards[-1] == returns["player_2"]
        assert second.terminated.tolist() == [False] * (len(second) - 1) + [True]
        winners.add(returns["player_1"])
    assert {-1, 1} <= winners


@pytest.mark.parametrize("name", "abc")
def test_a_teammates_view_is_what_it_would_have_recorded(name, tmp_path):
    team = teams.wrap(recurrent(Gru()), env=partial(Patrol, THREE, dies={"b": 2}, masks=True))
    mechrl.record(team, steps=18, path=tmp_path / "run")
    view = team[name].view(mechrl.open_rollout(tmp_path / "run"))
    own = mechrl.record(team[name], steps=len(view))
    assert view.columns.keys() == own.columns.keys()
    for column in own.columns:
        torch.testing.assert_close(view.read(column), own.read(column), msg=column)
    assert view.settings["weights"] == own.settings["weights"]


def test_rows_in_which_a_teammate_is_dead_are_refused():
    team = teams.wrap(nn.Linear(4, 3), env=partial(Patrol, THREE, dies={"b": 2}))
    with pytest.raises(ValueError, match="b is dead or waiting"):
        team["b"](mechrl.record(team, steps=6, sites=[]))


def test_a_critic_gets_the_executed_actions_one_hot():
    critic, game = Mlp(12 + 9, 8, 3), partial(Patrol, THREE)
    team = teams.from_maddpg(nn.Linear(4, 3), critic, env=game, act="sample", opponents=["c"])
    rollout = mechrl.record(team, steps=12, sites=[])
    obs = torch.cat([rollout.obs[name] for name in "abc"], dim=1)
    wanted = critic(torch.cat([obs, torch.eye(3)[rollout.actions].flatten(1)], dim=1))
    torch.testing.assert_close(team.critic("c")(rollout).value, wanted[:, 2])
    torch.testing.assert_close(team.critic()(rollout).value, wanted[:, :2].mean(1))
    recorded = mechrl.record(team.critic(), steps=12, sites=["critic.fc3"])
    torch.testing.assert_close(recorded["critic.fc3"], wanted)
    with pytest.raises(TypeError, match="does not act"):
        mechrl.evaluate(team.critic(), partial(Patrol, THREE))


def test_a_recurrent_critic_remembers():
    critic = Gru(12, 1)
    value = teams.Value(critic, memory=torch.zeros(8))
    team = teams.wrap(nn.Linear(4, 3), value, env=partial(Patrol, THREE))
    rollout, memory = mechrl.record(team, steps=6, sites=[]), torch.zeros(8)
    for row in range(6):
        wanted, memory = critic(torch.cat([rollout.obs[name][row] for name in "abc"]), memory)
        torch.testing.assert_close(rollout.outputs.value[row], wanted[0])
    torch.testing.assert_close(team.critic()(rollout).value, rollout.outputs.value)


def test_an_actor_may_read_its_teammates():
    net = nn.Linear(8, 3)
    example = {"a": torch.zeros(1, 4), "b": torch.zeros(1, 4)}
    both = mechrl.wrap(net, example, step=lambda obs: net(torch.cat([obs["a"], obs["b"]], dim=1)))
    team = teams.wrap({"a": both, "b": both, "c": nn.Linear(4, 3)}, env=partial(Patrol, THREE))
    rollout = mechrl.record(team, steps=6, sites=[])
    deaf = team.edited(mechrl.Ablate("a.obs.b"))(rollout).logits
    assert (deaf != rollout.outputs.logits).any(2).all(0).tolist() == [True, False, False]
    assert torch.equal(mechrl.record(team["a"], steps=6, sites=[]).actions, rollout.actions[:, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"actors": [nn.Linear(4, 3)] * 2}, "2 actors for 3 teammates"),
        ({"actors": {"a": nn.Linear(4, 3)}}, "has no actor"),
        ({"actors": {"z": nn.Linear(4, 3)}}, "No teammate is named 'z'"),
        ({"actors": nn.Linear(5, 3)}, "a's actor: The network fails"),
        ({"actors": nn.Linear(4, 2)}, "a's actor does not fit patrol"),
        ({"critic": nn.Linear(12, 1)}, "teams.Value"),
        ({"critic": teams.Value(nn.Linear(12, 2))}, "one value for each row"),
        ({"critic": teams.Value(nn.Linear(11, 1))}, "The critic fails"),
        ({"critic": teams.Mixer.additive()}, "pass outputs='q'"),
        ({"critic": {"a": teams.Value(nn.Linear(12, 1))}}, "has no critic"),
        ({"opponents": ["d"]}, "No teammate is named 'd'"),
        ({"opponents": list("abc")}, "no team to score"),
        ({"shows": {"a": {"b": [4]}}}, "entries that b lacks"),
        ({"env": "CartPole-v1"}, "A team plays a PettingZoo"),
        ({"env": "mpe/simple_sprad-v4"}, "Cannot make the game"),
        ({"env": Patrol({"state": THREE["a"]})}, "cannot be named 'state'"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        teams.wrap(**{"actors": nn.Linear(4, 3), "env": partial(Patrol, THREE)} | options)


def test_a_gymnasium_wrapper_may_go_around_a_teams_or_a_teammates_environment():
    team = teams.wrap(nn.Linear(4, 3), env=partial(Patrol, THREE))
    for agent in (team, team["b"]):
        doubled = mechrl.evaluate(agent, TransformReward(agent.env(), lambda r: 2 * r), 3)
        torch.testing.assert_close(doubled.returns, 2 * mechrl.evaluate(agent, episodes=3).returns)


def test_another_game_and_a_lone_agent_are_refused():
    team = teams.wrap(nn.Linear(4, 3), env=partial(Patrol, THREE))
    with pytest.raises(ValueError, match="does not fit this game"):
        mechrl.evaluate(team, partial(Patrol, LINEUPS["discrete"]))
    with pytest.raises(TypeError, match="played by a team"):
        mechrl.evaluate(mechrl.wrap(nn.Linear(4, 3), torch.zeros(1, 4)), Patrol(THREE))
