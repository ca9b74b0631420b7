"""One step of a Stable-Baselines3 policy, with every head called explicitly.

`predict` skips the critic, and `forward` samples, branches on its data and leaves tensors behind in
the policy's distribution object. These steps do none of that.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from gymnasium import spaces
from jaxtyping import Float
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN
from torch import Tensor, nn

from mechrl.core.output import Output
from mechrl.core.tree import Tree

Latent = Float[Tensor, "batch latent"]
Action = Float[Tensor, "batch *parts"]

# The steps below stand in for these methods, so they would miss a subclass's own version.
_REPLACED_METHODS = (
    *("forward", "predict", "_predict", "predict_values", "extract_features"),
    *("get_distribution", "_get_action_dist_from_latent", "get_action_dist_params"),
)


def step_for(policy: Any) -> Callable[..., Output]:
    """`step(obs)` or `step(obs, state)`, for observations as the policy itself takes them."""
    remedy = "Wrap model.policy with example= and a step= of your own."
    steps = [_STEPS[kind.__name__] for kind in type(policy).__mro__ if kind.__name__ in _STEPS]
    if not steps:
        raise TypeError(f"{type(policy).__name__} is not among {', '.join(_STEPS)}. {remedy}")
    for part in (policy, getattr(policy, "actor", None), getattr(policy, "critic", None)):
        for name in _REPLACED_METHODS:
            home = getattr(getattr(part, name, None), "__module__", "torch")
            if home.split(".")[0] not in ("stable_baselines3", "sb3_contrib", "torch"):
                raise TypeError(
                    f"{type(part).__name__} has its own {name}(), which mechrl would skip. {remedy}"
                )
    return partial(steps[0], policy)


def initial_state(policy: Any) -> Tree:
    """One environment's memory: `h` and `c`, each [layer, hidden], for each LSTM."""
    lstms = {role: getattr(policy, f"lstm_{role}", None) for role in ("actor", "critic")}
    state = {
        role: {part: torch.zeros(lstm.num_layers, lstm.hidden_size) for part in "hc"}
        for role, lstm in lstms.items()
        if lstm is not None
    }
    return state or None


def squash(space: spaces.Box, raw: Action) -> Action:
    """The action for a draw from a squashed policy's Gaussian."""
    return _rescale(space, raw.tanh())


def _rescale(space: spaces.Box, unit: Action) -> Action:
    # As lists, since the tracer cannot replay a call that takes a NumPy array.
    low, high = (
        torch.tensor(bound.tolist(), dtype=unit.dtype, device=unit.device)
        for bound in (space.low, space.high)
    )
    return torch.addcmul(low, unit.reshape(-1, *space.shape) + 1, (high - low) / 2)


def _features(policy: Any, obs: Tree, actor: nn.Module, critic: nn.Module) -> tuple[Latent, Latent]:
    """A shared extractor runs once, so that an edit inside it reaches both heads."""
    obs = preprocess_obs(obs, policy.observation_space, policy.normalize_images)
    features = actor(obs)
    return features, features if critic is actor else critic(obs)


def _actor_critic(policy: Any, obs: Tree) -> Output:
    extractors = policy.pi_features_extractor, policy.vf_features_extractor
    return _heads(policy, *_features(policy, obs, *extractors))


def _recurrent(policy: Any, obs: Tree, state: Tree) -> Output:
    extractors = policy.pi_features_extractor, policy.vf_features_extractor
    for_actor, for_critic = _features(policy, obs, *extractors)
    next_state = {}
    for_actor, next_state["actor"] = _advance(policy.lstm_actor, for_actor, state["actor"])
    if policy.lstm_critic is not None:
        for_critic, next_state["critic"] = _advance(policy.lstm_critic, for_critic, state["critic"])
    else:
        for_critic = for_actor if policy.shared_lstm else policy.critic(for_critic)
    return replace(_heads(policy, for_actor, for_critic), state=next_state)


def _advance(lstm: nn.LSTM, features: Latent, memory: Tree) -> tuple[Latent, Tree]:
    layers_first = tuple(memory[part].transpose(0, 1).contiguous() for part in "hc")
    output, (h, c) = lstm(features[None], layers_first)
    return output[0], {"h": h.transpose(0, 1), "c": c.transpose(0, 1)}


def _heads(policy: Any, for_actor: Latent, for_critic: Latent) -> Output:
    if for_actor is for_critic:
        latent, critic_latent = policy.mlp_extractor(for_actor)
    else:
        latent = policy.mlp_extractor.forward_actor(for_actor)
        critic_latent = policy.mlp_extractor.forward_critic(for_critic)
    head, value = policy.action_net(latent), policy.value_net(critic_latent)
    if not isinstance(policy.action_space, spaces.Box):
        return Output(logits=head, value=value)
    std = _gsde_std(policy, latent) if policy.use_sde else policy.log_std.exp().expand_as(head)
    return replace(_gaussian(policy.action_space, head, std), value=value)


def _gaussian(space: spaces.Box, mean: Action, std: Action) -> Output:
    return Output(mean=mean.reshape(-1, *space.shape), std=std.reshape(-1, *space.shape))


def _gsde_std(actor: Any, latent: Latent) -> Action:
    """The spread of the action over gSDE's noise matrices, none of which is drawn here."""
    noise = actor.action_dist
    return (torch.mm(latent**2, noise.get_std(actor.log_std) ** 2) + noise.epsilon).sqrt()


def _dqn(policy: Any, obs: Tree) -> Output:
    return Output(q=policy.q_net(obs))


def _qrdqn(policy: Any, obs: Tree) -> Output:
    return Output(q=policy.quantile_net(obs).mean(dim=1))


def _soft_actor(policy: Any, obs: Tree) -> Output:
    actor, critic = policy.actor, policy.critic
    features = _features(policy, obs, actor.features_extractor, critic.features_extractor)
    latent = actor.latent_pi(features[0])
    mean = actor.mu(latent)
    if actor.use_sde:
        std = _gsde_std(actor, latent)
    else:
        std = actor.log_std(latent).clamp(LOG_STD_MIN, LOG_STD_MAX).exp()
    unit_action = mean.tanh()
    return replace(
        _gaussian(policy.action_space, mean, std),
        action=_rescale(policy.action_space, unit_action),
        value=_action_value(critic, features[1], unit_action),
    )


def _deterministic_actor(policy: Any, obs: Tree) -> Output:
    actor, critic = policy.actor, policy.critic
    features = _features(policy, obs, actor.features_extractor, critic.features_extractor)
    unit_action = actor.mu(features[0])
    value = _action_value(critic, features[1], unit_action)
    return Output(action=_rescale(policy.action_space, unit_action), value=value)


def _action_value(critic: Any, features: Latent, unit_action: Action) -> Float[Tensor, "batch 1"]:
    """The mean of TQC's quantiles, or else the lowest of the critics.

    The critic's own forward switches gradients on or off, whatever the caller wanted.
    """
    joined = torch.cat([features, unit_action], dim=1)
    estimates = [network(joined) for network in critic.q_networks]
    if hasattr(critic, "n_quantiles"):
        return torch.cat(estimates, dim=1).mean(dim=1, keepdim=True)
    return reduce(torch.minimum, estimates)


_STEPS: dict[str, Callable[..., Output]] = {
    "ActorCriticPolicy": _actor_critic,
    "MaskableActorCriticPolicy": _actor_critic,
    "RecurrentActorCriticPolicy": _recurrent,
    "DQNPolicy": _dqn,
    "QRDQNPolicy": _qrdqn,
    "SACPolicy": _soft_actor,
    "TQCPolicy": _soft_actor,
    "TD3Policy": _deterministic_actor,
}
