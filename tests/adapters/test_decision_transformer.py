import copy

import gymnasium as gym
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import DecisionTransformerConfig, DecisionTransformerModel

import mechrl
from tests.support import dt

STEPS = 4


def random_model(**options):
    sizes = {"state_dim": 3, "act_dim": 1, "hidden_size": 16, "n_layer": 2, "n_head": 2}
    config = DecisionTransformerConfig(bos_token_id=None, eos_token_id=None, **sizes | options)
    model = DecisionTransformerModel(config).eval()
    for weight in model.parameters():  # Fresh biases and norms would hide a missed copy.
        weight.data += 0.2 * torch.randn_like(weight)
    return model


def predict_in_a_loop(model, rollout, obs, actions, target, scale):
    """The model's own predictions, from each step's context with no padding."""
    predictions = []
    for row, step in enumerate(rollout.step.tolist()):
        episode = slice(row - step, row + 1)
        rewards = rollout.rewards[episode].float()
        context = {
            "states": obs[episode],
            "actions": torch.cat([actions[episode][:-1], 0 * actions[:1]]),
            "returns_to_go": (target - rewards.cumsum(0) + rewards)[:, None] / scale,
            "timesteps": rollout.step[episode],
        }
        output = model(**{name: x[None, -STEPS:] for name, x in context.items()})
        predictions.append(output.action_preds[0, -1])
    return torch.stack(predictions)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"activation_function": "gelu_new", "action_tanh": False, "n_inner": 24},
        {"scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.1},
        {"scale_attn_weights": False},
    ],
)
def test_play_matches_the_hugging_face_model_from_the_first_step(config):
    model, mean, std = random_model(**config), torch.randn(3), torch.rand(3) + 1
    agent = mechrl.wrap(
        model, steps=STEPS, target_return=-100, return_scale=50, obs_mean=mean, obs_std=std
    )
    rollout = mechrl.record(agent, "Pendulum-v1", steps=27, max_steps=9)

    obs = (rollout.obs - mean) / std
    expected = predict_in_a_loop(model, rollout, obs, rollout.actions, -100, 50)
    assert expected.std() > 0.01
    assert_close(agent(rollout).action, expected, rtol=0, atol=1e-5)
    assert agent.sites["blocks.1.attn.hook_z"] == (3 * STEPS - 1, 2, 8)


def test_discrete_actions_are_one_hot():
    model = random_model(state_dim=4, act_dim=2, action_tanh=False)
    agent = mechrl.wrap(model, steps=STEPS, target_return=9, action_space=gym.spaces.Discrete(2))
    rollout = mechrl.record(agent, "CartPole-v1", steps=21, max_steps=7, act="sample")
    expected = predict_in_a_loop(model, rollout, rollout.obs, torch.eye(2)[rollout.actions], 9, 1)
    assert_close(agent(rollout).logits, expected, rtol=0, atol=1e-5)


def test_conversion_leaves_the_model_and_the_random_state_alone():
    model, obs = random_model().train(), torch.randn(2, 3)
    weights, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    agent = mechrl.wrap(model, steps=STEPS, target_return=1)

    assert not torch.allclose(agent.untrained()(obs).action, agent(obs).action)
    assert model.training
    assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    with pytest.raises(TypeError, match="needs steps="):
        mechrl.wrap(model)


def test_the_minigrid_agent_gives_its_golden_logits(agents):
    golden = load_file(agents / "dt-minigrid-memory" / "golden.safetensors")
    for row, states in enumerate(golden["states"]):
        agent, state = dt.load_dt(agents, golden["rtg"][row, 0].item()), None
        for slot in range(8 - golden["timesteps"][row, -1], 8):
            state = agent(states[None, slot], state).state
            state = agent.after_step(state, golden["actions"][row, slot, None], torch.zeros(1))
        _, cache = agent.run_with_cache(states[None, -1], state, "action_predictor")
        assert_close(cache["action_predictor"][0], golden["logits"][row], rtol=0, atol=2e-5)


@pytest.mark.parametrize("target", [0.892, 0.0])
def test_the_minigrid_agent_earns_the_return_it_is_asked_for(agents, target):
    returns = mechrl.evaluate(dt.load_dt(agents, target), episodes=100).returns
    assert returns.tolist() == pytest.approx([target] * 100)


def test_a_hooked_root_modules_sites_have_its_own_names(agents):
    agent = dt.load_dt(agents)
    rollout = mechrl.record(agent, steps=12, sites=["hook_embed", "blocks.1.attn.hook_z"])
    _, cache = agent.module.transformer.run_with_cache(rollout["hook_embed"])

    assert_close(rollout["blocks.1.attn.hook_z"], cache["blocks.1.attn.hook_z"])
    assert agent.sites.info("transformer.blocks.1.attn.hook_z").name == "blocks.1.attn.hook_z"
    assert agent.sites.layers == ("blocks.0.hook_resid_post", "blocks.1.hook_resid_post")
    assert mechrl.evaluate(agent.untrained(), episodes=8, max_steps=12).returns.mean() < 0.5
