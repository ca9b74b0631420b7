"""Live models and their zips, against Stable-Baselines3's own predictions."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import ARS, QRDQN, TQC, MaskablePPO, RecurrentPPO
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch.testing import assert_close

import mechrl
from mechrl.core import tree
from tests.support.environments import Echo

VECTOR = spaces.Box(-3, 3, (5,))
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
MIXED = spaces.Dict([("z", VECTOR), ("image", IMAGE), ("a", spaces.MultiBinary(3))])
OBSERVATIONS = {"Mlp": VECTOR, "Cnn": IMAGE, "MultiInput": MIXED}
DISCRETE, PARTS, SWITCHES = spaces.Discrete(4), spaces.MultiDiscrete([2, 4]), spaces.MultiBinary(3)
BOX = spaces.Box(np.float32([-0.3, 0]), np.float32([0.3, 5]))

CASES = [
    *((algorithm, DISCRETE) for algorithm in (PPO, A2C, DQN, QRDQN, RecurrentPPO, MaskablePPO)),
    *((algorithm, BOX) for algorithm in (SAC, TD3, DDPG, TQC)),
]


def make(algorithm, actions, kind="Mlp", env=None, use_sde=False, **policy_kwargs):
    """A small model whose weights are large enough for its actions to depend on what it sees."""
    options = {"use_sde": True} if use_sde else {}
    if algorithm in (DQN, QRDQN, SAC, TD3, DDPG, TQC):
        options["buffer_size"] = 1
    elif algorithm is not ARS:
        options |= {"n_steps": 64}
        policy_kwargs["ortho_init"] = False
    if algorithm is RecurrentPPO:
        kind, policy_kwargs = f"{kind}Lstm", {"lstm_hidden_size": 6} | policy_kwargs
    env = env or Echo(OBSERVATIONS[kind.removesuffix("Lstm")], actions, [])
    policy_kwargs = {"net_arch": [16, 8]} | policy_kwargs
    model = algorithm(f"{kind}Policy", env, policy_kwargs=policy_kwargs, seed=0, **options)
    for name, weight in model.policy.named_parameters():
        weight.data *= 0.1 if name.endswith("bias") else 2.5
    return model


def sample(space, count=24):
    space.seed(0)
    rows = [space.sample() for _ in range(count)]
    return tree.map_leaves(lambda *parts: np.stack(parts), *rows)


def live_and_loaded(model, tmp_path, **options):
    model.save(tmp_path / "model.zip")
    return mechrl.wrap(model), mechrl.load(tmp_path / "model.zip", **options)


def assert_predicts(model, obs, tmp_path):
    expected = model.predict(obs, deterministic=True)[0]
    for agent in live_and_loaded(model, tmp_path):
        np.testing.assert_allclose(agent(obs).action, expected, atol=1e-5)
        assert not [site for site in agent.sites if "target" in site]


@pytest.mark.parametrize("kind", OBSERVATIONS)
@pytest.mark.parametrize(("algorithm", "actions"), CASES)
def test_actions_equal_predict(algorithm, actions, kind, tmp_path):
    model, obs = make(algorithm, actions, kind), sample(OBSERVATIONS[kind])
    assert_predicts(model, obs, tmp_path)

    # A small untrained CNN may always pick one action, so compare what it ranks them by too.
    policy, tensors = model.policy, model.policy.obs_to_tensor(obs)[0]
    if algorithm in (DQN, QRDQN):
        expected = (
            policy.q_net(tensors) if algorithm is DQN else policy.quantile_net(tensors).mean(1)
        )
        assert_close(mechrl.load(tmp_path / "model.zip")(obs).q, expected)
    elif algorithm in (PPO, A2C, MaskablePPO):
        output = mechrl.load(tmp_path / "model.zip")(obs)
        assert_close(output.logits.softmax(-1), policy.get_distribution(tensors).distribution.probs)
        assert_close(output.value, policy.predict_values(tensors)[:, 0])


@pytest.mark.parametrize(
    ("algorithm", "actions", "options"),
    [
        *(
            (a, space, {})
            for a in (PPO, A2C, RecurrentPPO, MaskablePPO)
            for space in (PARTS, SWITCHES)
        ),
        *((a, BOX, {}) for a in (PPO, A2C, RecurrentPPO)),
        *((a, BOX, {"use_sde": True}) for a in (PPO, A2C, RecurrentPPO, SAC, TQC)),
        (PPO, BOX, {"use_sde": True, "squash_output": True}),
        (PPO, spaces.Box(-1, 2, (2, 3)), {}),
        (SAC, spaces.Box(-1, 2, (2, 3)), {}),
        (PPO, DISCRETE, {"activation_fn": torch.nn.ELU, "net_arch": {"pi": [4], "vf": []}}),
        (PPO, DISCRETE, {"kind": "Cnn", "share_features_extractor": False}),
        (TD3, BOX, {"kind": "Cnn", "share_features_extractor": True}),
    ],
)
def test_other_action_spaces_and_options_equal_predict(algorithm, actions, options, tmp_path):
    obs = sample(OBSERVATIONS[options.get("kind", "Mlp")])
    assert_predicts(make(algorithm, actions, **options), obs, tmp_path)


@pytest.mark.parametrize(
    "space", [spaces.Discrete(7), PARTS, SWITCHES, spaces.Box(0, 1, (3,), float)]
)
def test_other_observation_spaces_equal_predict(space, tmp_path):
    assert_predicts(make(PPO, BOX, env=Echo(space, BOX, [])), sample(space), tmp_path)


@pytest.mark.parametrize("options", [{}, {"use_sde": True}, {"use_sde": True, "use_expln": True}])
@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_the_gaussian_is_the_policys_own_before_any_clip_or_squash(algorithm, options):
    model, obs = make(algorithm, BOX, **options), torch.tensor(sample(VECTOR))
    actor = model.policy.actor if algorithm is SAC else model.policy
    if isinstance(actor.log_std, torch.Tensor):
        actor.log_std.data.normal_()
    output = mechrl.wrap(model)(obs)

    actor(obs)
    gaussian = actor.action_dist.distribution
    assert_close((output.mean, output.std), (gaussian.loc, gaussian.scale))
    assert not torch.allclose(output.mean, output.action)


def test_gsde_noise_is_neither_read_nor_redrawn_and_std_has_a_gradient():
    model, obs = make(PPO, BOX, use_sde=True), torch.randn(4, 5, requires_grad=True)
    agent = mechrl.wrap(model)
    before = agent(obs)
    model.policy.reset_noise()
    noise = model.policy.action_dist.exploration_mat

    assert_close(agent(obs).parts(), before.parts())
    assert model.policy.action_dist.exploration_mat is noise
    assert torch.autograd.grad(before.std.sum(), obs)[0].abs().sum() > 0


@pytest.mark.parametrize("algorithm", [SAC, TD3, DDPG, TQC])
def test_value_is_the_critic_at_the_greedy_action(algorithm):
    model, obs = make(algorithm, BOX), torch.tensor(sample(VECTOR))
    action = model.policy.scale_action(model.predict(obs.numpy(), deterministic=True)[0])
    q = model.critic(obs, torch.tensor(action))
    expected = q.mean((1, 2)) if algorithm is TQC else torch.cat(q, 1).amin(1)

    agent = mechrl.wrap(model)

    assert_close(agent(obs).value, expected)
    assert {agent.sites[name] for name in agent.sites.layers} == {(16,), (8,)}


def test_sampled_squashed_actions_spread_as_the_policys_do():
    model, obs = make(SAC, BOX), np.repeat(sample(VECTOR, 1), 2000, axis=0)
    agent = mechrl.wrap(model)
    ours = agent.actions.sample(agent(obs), [np.random.default_rng(0)] * len(obs)).numpy()
    theirs = model.predict(obs)[0]
    assert (abs(ours.mean(0) - theirs.mean(0)) < 0.15 * theirs.std(0)).all()
    np.testing.assert_allclose(ours.std(0), theirs.std(0), rtol=0.15)


def test_dqn_does_not_explore():
    model, obs = make(DQN, DISCRETE), sample(VECTOR)
    model.exploration_rate = 1.0
    assert_close(mechrl.wrap(model)(obs).action, model.q_net(torch.tensor(obs)).argmax(1))


@pytest.mark.parametrize(
    "options",
    [
        {"n_lstm_layers": 3},
        {"kind": "Cnn"},
        {"kind": "MultiInput"},
        {"enable_critic_lstm": False},
        {"enable_critic_lstm": False, "shared_lstm": True},
    ],
)
def test_recurrent_ppo_carries_actor_and_critic_memory(options, tmp_path):
    model = make(RecurrentPPO, BOX, **options)
    sequence = sample(OBSERVATIONS[options.get("kind", "Mlp")], 12)
    zeros = torch.zeros(options.get("n_lstm_layers", 1), 3, 6)
    for agent in live_and_loaded(model, tmp_path):
        ours, theirs = None, RNNStates((zeros, zeros), (zeros, zeros))
        for start in range(0, 12, 3):
            obs = tree.take(sequence, slice(start, start + 3))
            tensors = model.policy.obs_to_tensor(obs)[0]
            mean, value, _, theirs = model.policy(tensors, theirs, torch.zeros(3), True)
            output = agent(obs, ours)
            ours = output.state
            assert_close((output.mean, output.value), (mean, value[:, 0]))
        assert_close(ours["actor"]["c"], theirs.pi[1].transpose(0, 1))
        assert "lstm_actor" in agent.sites.layers


@pytest.mark.parametrize(("actions", "choices"), [(DISCRETE, 4), (PARTS, 6), (SWITCHES, 6)])
def test_masks_apply_as_in_maskable_ppo_and_an_empty_one_is_refused(actions, choices, tmp_path):
    model, obs = make(MaskablePPO, actions), sample(VECTOR)
    mask = (np.arange(choices) + np.arange(len(obs))[:, None]) % 2 == 0
    expected = model.predict(obs, deterministic=True, action_masks=mask)[0]
    for agent in live_and_loaded(model, tmp_path):
        np.testing.assert_array_equal(agent(obs, mask=mask).action, expected)
        with pytest.raises(ValueError, match="no legal action"):
            agent(obs, mask=np.zeros_like(mask))
        with pytest.raises(ValueError, match="action mask"):
            agent.inputs(obs)


@pytest.mark.parametrize(
    ("algorithm", "actions", "alias"),
    [(PPO, BOX, "vf_features_extractor"), (SAC, BOX, "critic.features_extractor")],
)
def test_a_shared_extractor_is_one_site_that_feeds_both_heads(algorithm, actions, alias):
    model = make(algorithm, actions, "Cnn", share_features_extractor=True)
    agent, obs = mechrl.wrap(model), torch.tensor(sample(IMAGE, 4)).float().requires_grad_()

    clean, edited = agent(obs), agent.edited(mechrl.Edit(f"{alias}.cnn.1", torch.zeros_like))(obs)

    assert not [site for site in agent.sites if "@" in site]
    assert not torch.allclose(clean.mean, edited.mean)
    assert not torch.allclose(clean.value, edited.value)
    assert torch.autograd.grad(clean.value.sum(), obs)[0].abs().sum() > 0


def test_the_model_is_left_as_it_was_even_after_gradients():
    model = make(PPO, DISCRETE)
    model.policy.set_training_mode(True)
    held = dict(vars(model.policy.action_dist))
    agent = mechrl.wrap(model)

    first = agent(torch.randn(3, 5, requires_grad=True))
    kept = first.logits.clone()
    agent(torch.randn(3, 5))
    agent.untrained()(torch.randn(3, 5))

    assert torch.equal(first.logits, kept)
    assert vars(model.policy.action_dist) == held
    assert model.policy.training
    copy.deepcopy(model.policy)


def test_images_arrive_as_the_environment_gives_them(tmp_path):
    first = spaces.Box(0, 255, (3, 36, 40), np.uint8)
    model, obs = make(PPO, BOX, "Cnn", env=Echo(first, BOX, [])), sample(first, 4)
    expected = model.policy.predict_values(torch.tensor(obs))[:, 0]

    told = mechrl.wrap(model.policy, example=obs)
    shown = mechrl.wrap(model.policy, env=lambda: Echo(first, BOX, []))
    for agent in (told, shown, *live_and_loaded(model, tmp_path, channels_last=False)):
        assert_close(agent(obs).value, expected)
    assert_close(mechrl.wrap(model.policy)(obs.transpose(0, 2, 3, 1)).value, expected)


@pytest.mark.parametrize(
    ("kind", "space", "options"),
    [
        ("Mlp", VECTOR, {"clip_obs": 0.8, "epsilon": 0.3}),
        ("Mlp", VECTOR, {"norm_obs": False}),
        ("Mlp", IMAGE, {}),
        ("MultiInput", MIXED, {"norm_obs_keys": ["z"]}),
    ],
)
def test_vecnormalize_is_applied_frozen(kind, space, options, tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: Echo(copy.deepcopy(space), BOX, [])]), **options)
    model, obs = make(PPO, BOX, kind, env=env), sample(space)
    env.reset()
    for _ in range(9):
        env.step(np.float32([[0, 1]]))
    env.save(tmp_path / "vecnormalize.pkl")
    expected = model.policy.predict_values(model.policy.obs_to_tensor(env.normalize_obs(obs))[0])

    agents = live_and_loaded(model, tmp_path)
    env.step(np.float32([[0, 1]]))

    for agent in agents:
        assert_close(agent(obs).value, expected[:, 0])


def test_a_model_parted_from_its_vecnormalize_is_refused(tmp_path):
    env = VecNormalize(DummyVecEnv([lambda: Echo(VECTOR, DISCRETE, [])]))
    make(A2C, DISCRETE, env=env).learn(1).save(tmp_path / "model.zip")
    with pytest.raises(ValueError, match="vecnormalize="):
        mechrl.load(tmp_path / "model.zip")
    with pytest.raises(ValueError, match="vecnormalize="):
        mechrl.wrap(A2C.load(tmp_path / "model.zip"))


def test_policies_that_the_step_would_misread_are_refused():
    class Inverted(ActorCriticPolicy):
        def _get_action_dist_from_latent(self, latent):
            return super()._get_action_dist_from_latent(-latent)

    with pytest.raises(TypeError, match=r"_get_action_dist_from_latent.*step="):
        mechrl.wrap(Inverted(VECTOR, DISCRETE, lambda _: 0.1))
    with pytest.raises(TypeError, match=r"ARSPolicy.*step="):
        mechrl.wrap(make(ARS, BOX))


@pytest.mark.parametrize(
    ("algorithm", "actions", "options"),
    [(RecurrentPPO, DISCRETE, {"kind": "MultiInput"}), (SAC, BOX, {"use_sde": True})],
)
def test_the_step_never_reads_its_data(algorithm, actions, options):
    """Tensors on the meta device have no values, so any branch on one would raise."""
    agent = mechrl.wrap(make(algorithm, actions, **options))
    example = agent.network.example
    agent.module.to("meta")
    inputs = tree.map_leaves(lambda x: x.to("meta"), (example.obs, example.state))
    assert agent.network.run(*inputs, {}).value.shape == (1,)
