"""Stable-Baselines3 and sb3-contrib models and policies as agents."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from torch import nn

from mechrl.adapters import sb3_step
from mechrl.adapters.sb3_envs import Recipe
from mechrl.adapters.sb3_observations import (
    Key,
    Preprocessing,
    image_keys,
    parts_of,
    read_statistics,
)
from mechrl.adapters.sb3_vec_env import read_pipeline
from mechrl.core.agent import Agent
from mechrl.core.output import Output
from mechrl.core.tree import Tree
from mechrl.core.wrap import wrap_module

MISSING_STATISTICS = (
    "was trained with VecNormalize, and plays worse without its statistics. Pass "
    "vecnormalize='path/to/vecnormalize.pkl', or vecnormalize=False to use observations as they are."
)


def wrap(model_or_policy: Any, example: Any = None, **options: Any) -> Agent:
    """Make an Agent of a model, or of its policy alone.

    Options, beside those of `wrap_module`:
        vecnormalize: A VecNormalize or its file, or False for none. By default, the model's own.
        channels_last: Whether the environment's images are [height, width, channel]. By default
            this is read from `example`, the model's environment or an `env` factory, or else true.
    """
    if isinstance(model_or_policy, nn.Module):
        return wrap_policy(model_or_policy, Recipe(), example, **options)
    model, recipe, transposed, vecnormalize = model_or_policy, Recipe(), None, None
    if model.get_env() is not None:
        recipe, transposed, vecnormalize = read_pipeline(model.get_env())
    if options.get("vecnormalize") is None:
        # In an on-policy algorithm, only a VecNormalize sets _last_original_obs.
        needed = isinstance(model, OnPolicyAlgorithm) and model._last_original_obs is not None
        if needed and vecnormalize is None:
            raise ValueError(f"This {type(model).__name__} model {MISSING_STATISTICS}")
        options["vecnormalize"] = vecnormalize
    options = {"name": type(model).__name__} | options
    return wrap_policy(model.policy, recipe, example, transposed, **options)


def wrap_policy(
    policy: Any,
    recipe: Recipe,
    example: Any = None,
    transposed: Collection[Key] | None = None,
    *,
    vecnormalize: Any = None,
    channels_last: bool | None = None,
    **options: Any,
) -> Agent:
    space = policy.observation_space
    if channels_last is not None:
        transposed = image_keys(space) if channels_last else ()
    elif example is not None or transposed is None:
        transposed = _channels_last_parts(space, example, options.get("env"))
    statistics = read_statistics(vecnormalize) if vecnormalize else {}
    preprocess = Preprocessing.fit(space, transposed, statistics, vecnormalize)
    example = preprocess.example() if example is None else example
    shapes = {key: part.shape[1:] for key, part in parts_of(preprocess.example()).items()}
    # The environment's frames come before any transposition, and these statistics after it.
    means = {
        key: each.mean.transpose(1, 2, 0) if key in transposed else each.mean
        for key, each in statistics.items()
    }
    heads = sb3_step.step_for(policy)

    def step(obs: Tree, *state: Tree) -> Output:
        return heads(preprocess(obs), *state)

    defaults = {
        "step": step,
        "state": sb3_step.initial_state(policy),
        "action_space": policy.action_space,
        "squash": partial(sb3_step.squash, policy.action_space) if policy.squash_output else None,
        "masked": any(kind.__name__.startswith("Maskable") for kind in type(policy).__mro__),
        "env": recipe.env_id,
        "make_env": replace(recipe, means=means, shapes=shapes),
    }
    agent = wrap_module(policy, example, **(defaults | options))
    agent.sites.layers = tuple(name for name in agent.sites.layers if _is_hidden(agent, name))
    return agent


def _channels_last_parts(space: Any, example: Any, env: Any) -> set[Key]:
    """A policy cannot tell whether its images were transposed, so go by an example or a factory."""
    images, shapes = image_keys(space), {}
    if example is not None:
        shapes = {key: np.shape(part)[1:] for key, part in parts_of(example).items()}
    elif images and callable(env):
        with env() as opened:
            shapes = {key: part.shape for key, part in parts_of(opened.observation_space).items()}
    return {key for key in images if shapes.get(key) != parts_of(space)[key].shape}


def _is_hidden(agent: Agent, site: str) -> bool:
    """The tanh or clip that bounds an action is an activation too, but no hidden layer."""
    head = agent.network.step.modules.get("actor.mu")
    last = f"actor.mu.{len(head) - 1}" if isinstance(head, nn.Sequential) else None
    return site not in ("tanh", last)
