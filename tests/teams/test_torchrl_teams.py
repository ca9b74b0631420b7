"""TorchRL's multi-agent modules give, as a team, what they give in TorchRL."""

from functools import partial

import pytest
import torch
from gymnasium import spaces
from pettingzoo.utils.conversions import aec_to_parallel
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs
from torchrl import modules as rl
from torchrl.modules.models.multiagent import QMixer, VDNMixer

import mechrl
from mechrl import teams
from mechrl.adapters.pettingzoo import make_game
from mechrl.adapters.torchrl_multiagent import with_plain_networks
from tests.support.games import Patrol
from tests.teams.test_team import THREE

close = torch.testing.assert_close
OBS, ACTION = ("agents", "observation"), ("agents", "action")
BOXES = {name: spaces.Box(-1, 1 + index, (2,)) for index, name in enumerate("abc")}


def mlp(inputs, outputs, shared, centralized=False, count=3):
    return rl.MultiAgentMLP(
        inputs, outputs, count, centralized=centralized, share_params=shared, depth=1, num_cells=8
    )


def categorical(network, group="agents"):
    return rl.ProbabilisticActor(
        TensorDictModule(network, [(group, "observation")], [(group, "logits")]),
        in_keys={"logits": (group, "logits")},
        out_keys=[(group, "action")],
        distribution_class=torch.distributions.Categorical,
    )


def in_torchrl(rollout, *modules):
    data = TensorDict({OBS: torch.stack([rollout.obs[name] for name in "abc"], 1)}, len(rollout))
    if "state" in rollout.obs:
        data["state"] = rollout.obs["state"].float()
    with torch.no_grad(), envs.set_exploration_type(envs.ExplorationType.DETERMINISTIC):
        return TensorDictSequential(*modules)(data)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("centralized", [False, True])
def test_mappo(shared, centralized):
    policy = categorical(mlp(4, 3, shared, centralized))
    critic = TensorDictModule(mlp(4, 1, shared, True), [OBS], [("agents", "state_value")])
    team = teams.from_torchrl(policy, critic, env=partial(Patrol, THREE))
    rollout = mechrl.record(team, steps=12)
    data = in_torchrl(rollout, policy, critic)
    close(rollout.outputs.logits, data["agents", "logits"])
    for index, name in enumerate("abc"):
        close(team.critic(name)(rollout).value, data["agents", "state_value"][:, index, 0])
    assert team.has_critic_each != shared
    assert rollout["b.logits.1"].shape == (12, 8)
    ablated = team.edited(mechrl.Ablate("b.logits.1"))(rollout).logits
    assert (ablated != team(rollout).logits).any(2).any(0).tolist() == [False, True, False]
    close(in_torchrl(rollout, policy)["agents", "logits"], data["agents", "logits"])
    assert not torch.equal(team.untrained()(rollout).logits, team(rollout).logits)


def test_maddpg_with_bounds_by_teammate():
    high = torch.tensor([[1.0], [2], [3]]).expand(3, 2)
    keys = [("agents", "loc"), ("agents", "scale")]
    policy = rl.ProbabilisticActor(
        TensorDictModule(nn.Sequential(mlp(4, 4, False), NormalParamExtractor()), [OBS], keys),
        in_keys=keys,
        out_keys=[ACTION],
        distribution_class=rl.TanhNormal,
        distribution_kwargs={"low": -torch.ones(3, 2), "high": high},
    )
    critic = TensorDictModule(mlp(6, 1, False, True), [OBS, ACTION], [("agents", "q")])
    team = teams.from_torchrl(policy, critic, env=partial(Patrol, BOXES))
    rollout = mechrl.record(team, steps=12)
    data = in_torchrl(rollout, policy, critic)
    close(rollout.actions, data[ACTION])
    close(rollout.outputs.std, data["agents", "scale"])
    close(team.critic("c")(rollout).value, data["agents", "q"][:, 2, 0])
    drawn = mechrl.record(team, steps=240, act="sample", sites=[]).actions
    assert ((drawn.amax(0) < high) & (drawn.amax(0) > high - 0.5)).all()


@pytest.mark.parametrize("state", ["state", OBS, None])
def test_qmix_and_vdn(state):
    values, chosen = ("agents", "action_value"), ("agents", "chosen_action_value")
    policy = TensorDictSequential(
        TensorDictModule(mlp(4, 3, False), [OBS], [values]),
        rl.QValueModule("categorical", values, out_keys=[ACTION, values, chosen]),
    )
    bare = (
        QMixer((2,) if state == "state" else (3, 4), 5, 3, "cpu") if state else VDNMixer(3, "cpu")
    )
    mixer = TensorDictModule(bare, [chosen, state] if state else [chosen], ["total"])
    for given in (mixer, bare):
        team = teams.from_torchrl(policy, mixer=given, env=partial(Patrol, THREE))
        rollout = mechrl.record(team, steps=12)
        total = in_torchrl(rollout, policy, mixer)["total"][:, 0]
        close(rollout.outputs.value, total)
        close(team.critic()(rollout).value, total)
    if state:
        assert team.mixing_weights(rollout).shape == (12, 3, 5)


def test_a_layer_that_mixes_teammates_is_kept_whole():
    class Pool(nn.Module):
        def forward(self, x):
            return x + x.mean(-2, keepdim=True)

    policy = categorical(nn.Sequential(mlp(4, 3, False), Pool()))
    rollout = mechrl.record(teams.from_torchrl(policy, env=partial(Patrol, THREE)), steps=6)
    close(rollout.outputs.logits, in_torchrl(rollout, policy)["agents", "logits"])


def test_lazy_and_convolutional_networks_become_plain():
    pictures = torch.randn(2, 3, 9, 9, 9)
    for centralized in (False, True):
        convolutional = rl.MultiAgentConvNet(3, centralized, False, num_cells=[4], kernel_sizes=3)
        for network, x in ((convolutional, pictures), (mlp(None, 2, False), torch.randn(2, 3, 4))):
            wanted = network(x)
            close(with_plain_networks(network, None)(x), wanted)
            close(with_plain_networks(network, 1)(x)[:, 1], wanted[:, 1])


def test_groups_play_in_a_torchrl_environment_with_its_transforms():
    def plain():
        return make_game("mpe/simple_tag-v4", max_cycles=5)

    def wrapped(*transforms):
        game = aec_to_parallel(plain())
        return envs.TransformedEnv(envs.PettingZooWrapper(game), envs.Compose(*transforms))

    policies = [
        categorical(mlp(16, 5, True), "adversary"),
        categorical(mlp(14, 5, True, count=1), "agent"),
    ]
    team = teams.from_torchrl(TensorDictSequential(*policies), env=wrapped)
    wanted = mechrl.record(teams.from_torchrl(policies, env=plain), steps=10)
    found = mechrl.record(team, steps=10)
    for column in ("obs.adversary_1", "actions", "teammate_rewards", "truncated", "terminated"):
        close(found.read(column), wanted.read(column), msg=column)
    doubling = partial(envs.ObservationNorm, 0.0, 2.0, [("agent", "observation")])
    doubled = mechrl.record(team, lambda: wrapped(doubling()), steps=1)
    close(doubled.obs["agent_0"], 2 * wanted.obs["agent_0"][:1])


def test_what_a_team_cannot_supply_is_refused():
    policy, game = categorical(mlp(4, 3, False)), partial(Patrol, THREE)
    with pytest.raises(TypeError, match="from_torchrl"):
        mechrl.wrap(policy, torch.zeros(1, 3, 4))
    with pytest.raises(ValueError, match="reads secret"):
        teams.from_torchrl(policy, TensorDictModule(nn.Linear(2, 1), ["secret"], ["v"]), env=game)
    with pytest.raises(ValueError, match="The groups hold"):
        teams.from_torchrl(policy, env=game, groups={"agents": ["a", "b"]})
    with pytest.raises(TypeError, match="must be a TensorDictModule"):
        teams.from_torchrl(mlp(4, 3, False), env=game)
