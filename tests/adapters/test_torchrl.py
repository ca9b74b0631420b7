import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    NormalParamExtractor,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torch.distributions import Categorical
from torch.testing import assert_close
from torchrl import modules as rl
from torchrl.data import Bounded, OneHot
from torchrl.envs import ExplorationType, set_exploration_type

import mechrl
from tests.support.environments import Echo


def mlp(inputs, outputs, *last):
    return nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs), *last)


def stage(network, reads="observation", writes="logits"):
    return TensorDictModule(network, reads.split(), writes.split())


def categorical(reads="observation", inputs=4, actions=3, kind=Categorical):
    scores = stage(mlp(inputs, actions), reads)
    return rl.ProbabilisticActor(scores, ["logits"], distribution_class=kind, return_log_prob=True)


def gaussian(kind=rl.TanhNormal, **arguments):
    parameters = stage(mlp(4, 4, NormalParamExtractor()), writes="loc scale")
    return rl.ProbabilisticActor(
        parameters, ["loc", "scale"], distribution_class=kind, distribution_kwargs=arguments
    )


def masked(kind):
    if kind == "q":
        return rl.QValueActor(mlp(4, 3), action_space="categorical", action_mask_key="action_mask")
    keys = {"logits": "logits", "mask": "action_mask"}
    return rl.ProbabilisticActor(stage(mlp(4, 3)), keys, distribution_class=rl.MaskedCategorical)


def own(module, **entries):
    """TorchRL's own deterministic pass."""
    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        return module(TensorDict(entries).auto_batch_size_(1))


@pytest.fixture
def obs():
    return 5 * torch.randn(40, 4)


BOUNDS = {"low": torch.tensor([-2.0, 0.0]), "high": torch.tensor([2.0, 5.0])}
ACTORS = {
    "categorical": categorical,
    "ordinal": lambda: rl.ProbabilisticActor(
        stage(mlp(4, 3), writes="scores"), ["scores"], distribution_class=rl.Ordinal
    ),
    "probabilities": lambda: rl.ProbabilisticActor(
        stage(mlp(4, 3, nn.Softmax(1)), writes="probs"), ["probs"], distribution_class=Categorical
    ),
    "tanh normal": gaussian,
    "bounded tanh normal": lambda: gaussian(**BOUNDS, tanh_loc=True),
    "normal": lambda: gaussian(rl.IndependentNormal),
    "truncated normal": lambda: gaussian(rl.TruncatedNormal),
    "deterministic": lambda: rl.Actor(mlp(4, 2)),
    "projected": lambda: rl.Actor(mlp(4, 2), spec=Bounded(-0.2, 0.2, (2,)), safe=True),
    "scaled afterwards": lambda: TensorDictSequential(
        gaussian(), stage(lambda action: 3 * action, "action", "action")
    ),
    "one stage twice": lambda: TensorDictSequential(
        *[stage(nn.Linear(4, 4), writes="observation")] * 2, rl.Actor(mlp(4, 2))
    ),
    "q": lambda: rl.QValueActor(mlp(4, 3), action_space="categorical"),
}
ONE_HOT_ACTORS = {
    "one-hot": lambda: categorical(kind=rl.OneHotCategorical),
    "exploring q": lambda: TensorDictSequential(
        rl.QValueActor(mlp(4, 3), spec=OneHot(3)), rl.EGreedyModule(OneHot(3))
    ),
    "distributional q": lambda: rl.DistributionalQValueActor(
        mlp(4, 15, nn.Unflatten(1, (5, 3))), torch.arange(5.0), spec=OneHot(3)
    ),
}


@pytest.mark.filterwarnings("ignore:deterministic_sample wasn't found")
@pytest.mark.parametrize("name", ACTORS | ONE_HOT_ACTORS)
def test_actions_equal_torchrls_own(obs, name):
    actor = (ACTORS | ONE_HOT_ACTORS)[name]()
    agent, expected = mechrl.wrap(actor, obs), own(actor, observation=obs)["action"]

    assert_close(agent(obs).action, expected.argmax(-1) if name in ONE_HOT_ACTORS else expected)
    assert len(expected.unique(dim=0)) > 1
    assert agent.network.batched


def test_a_multi_one_hot_q_actor_has_an_action_for_each_part(obs):
    head = rl.QValueModule("mult_one_hot", var_nums=[2, 3])
    actor = TensorDictSequential(stage(mlp(4, 5), writes="action_value"), head)
    parts = own(actor, observation=obs)["action"].split([2, 3], dim=1)
    assert_close(mechrl.wrap(actor, obs)(obs).action, torch.stack([p.argmax(1) for p in parts], 1))


def test_tanh_normal_samples_follow_torchrls_distribution(obs):
    actor, same = gaussian(**BOUNDS), obs[:1].expand(4000, 4)
    agent = mechrl.wrap(actor, obs)
    samples = agent.actions.sample(agent(same), np.random.default_rng(0).spawn(4000))

    expected = actor.get_dist(TensorDict({"observation": same}, [4000])).sample()
    assert_close(torch.std_mean(samples, 0), torch.std_mean(expected, 0), atol=0.12, rtol=0)


@pytest.mark.parametrize("kind", ["policy", "q"])
def test_a_mask_comes_from_the_observation_or_the_environment(obs, kind):
    actor, mask = masked(kind), torch.arange(3) != torch.randint(3, (40, 1))
    entries = {"observation": obs, "action_mask": mask}
    outside, expected = mechrl.wrap(actor, obs), own(actor, **entries)["action"]

    assert_close(mechrl.wrap(actor, entries)(entries).action, expected)
    assert_close(outside(obs, mask=mask).action, expected)
    assert outside.actions.masked
    assert (outside(obs).action != expected).any()


def test_sites_are_named_after_keys_and_edits_reach_both_heads(obs):
    body, value = stage(mlp(4, 8), writes="hidden"), rl.ValueOperator(nn.Linear(8, 1), ["hidden"])
    both = rl.ActorValueOperator(body, categorical("hidden", 8), value)
    expected = own(both, observation=obs)
    apart = mechrl.wrap(both.get_policy_operator(), obs, critic=both.get_value_operator())

    for agent in (mechrl.wrap(both, obs), apart):
        assert agent.sites.layers == ("hidden.1", "logits.1")
        assert {name.partition(".")[0] for name in agent.sites} == {
            *("obs", "hidden", "logits", "state_value")
        }
        assert_close(agent(obs).logits, expected["logits"])
        assert_close(agent(obs).value, expected["state_value"][:, 0])
        silenced = agent.edited(mechrl.Edit("hidden", torch.zeros_like))(obs)
        assert_close(silenced.value, value.module.bias.expand(40))
        assert not torch.allclose(agent.untrained()(obs).logits, expected["logits"])
    assert_close(own(both, observation=obs)["logits"], expected["logits"])
    assert all(module.training and not module._forward_hooks for module in both.modules())


def test_a_critic_sees_the_observation_that_the_actor_wrote_over(obs):
    actor = TensorDictSequential(stage(nn.Tanh(), writes="observation"), categorical())
    critic = rl.ValueOperator(mlp(4, 1))
    expected = critic.module(obs)[:, 0]

    assert_close(mechrl.wrap(actor, obs, critic=critic)(obs).value, expected)
    assert_close(mechrl.wrap(critic, obs)(obs).value, expected)


def test_a_q_critic_scores_the_greedy_action(obs):
    actor = gaussian(**BOUNDS)
    critic = rl.ValueOperator(rl.MLP(6, 1, num_cells=[8]), ["observation", "action"])
    expected = critic(own(actor, observation=obs))["state_action_value"][:, 0]
    assert_close(mechrl.wrap(actor, obs, critic=critic)(obs).value, expected)


def test_several_and_nested_keys_play_in_a_dict_environment():
    box = spaces.Box(-1, 1, (2,))
    space = spaces.Dict(arm=spaces.Dict(angles=box, speeds=box), goal=box)
    actor = rl.Actor(rl.MLP(4, 2, num_cells=[8]), in_keys=[("arm", "angles"), "goal"])
    zeros = torch.zeros(1, 2)
    agent = mechrl.wrap(
        actor, TensorDict({"arm": {"angles": zeros}, "goal": zeros, "x": zeros}, [1])
    )
    rollout = mechrl.record(agent, lambda: Echo(space, spaces.Box(-9, 9, (2,)), []), steps=10)

    assert_close(rollout.actions, own(actor, **rollout.obs)["action"])
    assert "obs.arm.angles" in agent.sites
    with pytest.raises(ValueError, match=r"reads arm\.angles, goal.*lacks goal"):
        mechrl.wrap(actor, {"arm": {"angles": zeros}})


@pytest.mark.parametrize(("kind", "site"), [(rl.LSTMModule, "lstm"), (rl.GRUModule, "gru")])
def test_memory_equals_torchrls_pass_over_whole_episodes(obs, kind, site):
    memory = kind(input_size=4, hidden_size=8, num_layers=2, in_key="observation", out_key="hidden")
    actor = TensorDictSequential(memory, categorical("hidden", 8, actions=2))
    agent = mechrl.wrap(actor, obs)
    rollout = mechrl.record(agent, "CartPole-v1", steps=60, act="sample", sites=[site])

    with rl.set_recurrent_mode(True):
        expected = own(actor, observation=rollout.obs, is_init=rollout.step[:, None] == 0)
    assert rollout.episode.max() > 0
    assert agent.network.batched
    assert_close(rollout.outputs.logits, expected["logits"])
    assert_close(rollout[site], expected["hidden"])

    before, steer = agent(obs), torch.ones(8)
    for carry in (False, True):
        after = agent.edited(mechrl.Steer(site, steer, carry=carry))(obs)
        assert not torch.equal(after.logits, before.logits)
        assert (
            any(not torch.equal(x, before.state[name]) for name, x in after.state.items()) == carry
        )


def test_what_cannot_be_read_is_refused(obs):
    with pytest.raises(TypeError, match=r"features.*step="):
        mechrl.wrap(stage(mlp(4, 2), writes="features"), obs)
    several = rl.ProbabilisticActor(
        TensorDictModule(mlp(4, 3), ["observation"], [("params", "move", "logits")]),
        ["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": {"move": Categorical}},
    )
    with pytest.raises(TypeError, match=r"several actions.*step="):
        mechrl.wrap(several, obs)
    with pytest.raises(TypeError, match="ValueOperator"):
        mechrl.wrap(categorical(), obs, critic=mlp(4, 1))
    with pytest.raises(TypeError, match="example="):
        mechrl.wrap(categorical())
