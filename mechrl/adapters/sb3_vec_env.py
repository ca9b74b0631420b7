"""Reading a live model's VecEnv, to learn what happened to observations on their way in."""

import inspect
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium as gym
from stable_baselines3.common import vec_env
from stable_baselines3.common.atari_wrappers import AtariWrapper

from mechrl.adapters.sb3_envs import Recipe, allowed_wrapper
from mechrl.adapters.sb3_observations import Key, parts_of

_ONLY_WATCH = (vec_env.VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder)
_MONITORS = ("Monitor", "RecordEpisodeStatistics", "RecordVideo")
# For each wrapper inside an AtariWrapper: the option behind it, the attribute that holds the
# option's value, and the value that leaves the wrapper out.
_ATARI_PARTS = {
    "StickyActionEnv": ("action_repeat_probability", "action_repeat_probability", 0.0),
    "NoopResetEnv": ("noop_max", "noop_max", 0),
    "MaxAndSkipEnv": ("frame_skip", "_skip", 1),
    "WarpFrame": ("screen_size", "width", 84),
}
_INSIDE_ATARI_WRAPPER = (*_ATARI_PARTS, "EpisodicLifeEnv", "FireResetEnv", "ClipRewardEnv")


class Pipeline(NamedTuple):
    recipe: Recipe
    transposed: set[Key]
    vecnormalize: vec_env.VecNormalize | None


def read_pipeline(venv: Any) -> Pipeline:
    if not isinstance(venv, vec_env.VecEnvWrapper):
        return Pipeline(_base_recipe(venv), set(), None)
    recipe, transposed, vecnormalize = read_pipeline(venv.venv)
    if isinstance(venv, vec_env.VecNormalize):
        vecnormalize = venv
    elif isinstance(venv, vec_env.VecTransposeImage):
        transposed = set() if venv.skip else set(getattr(venv, "image_space_keys", [None]))
    elif isinstance(venv, vec_env.VecFrameStack):
        recipe = _with_stack(recipe, venv.stacked_obs, transposed)
    elif not isinstance(venv, _ONLY_WATCH):
        recipe = _blocked(recipe, f"has the wrapper {type(venv).__name__}")
    return Pipeline(recipe, transposed, vecnormalize)


def _with_stack(recipe: Recipe, stack: Any, transposed: set[Key]) -> Recipe:
    parts = parts_of(getattr(stack, "sub_stacked_observations", stack))
    if recipe.frames > 1 or not all(parts[key].channels_first for key in transposed):
        return _blocked(recipe, "stacks frames twice, or across an image's width")
    order = {
        key: "first" if part.channels_first and key not in transposed else "last"
        for key, part in parts.items()
    }
    return replace(recipe, frames=stack.n_stack, channels_order=order)


def _base_recipe(venv: Any) -> Recipe:
    if getattr(venv, "closed", False):
        return _blocked(Recipe(), "ran in subprocesses that are now closed")
    try:
        spec = _attribute(venv, "spec")
    except (AttributeError, NotImplementedError):  # A simulator's own VecEnv may have none.
        spec = None
    if spec is None or spec.id not in gym.registry:
        return Recipe()
    usual = gym.registry[spec.id]
    options = {k: v for k, v in spec.kwargs.items() if repr(v) != repr(usual.kwargs.get(k))}
    options.pop("render_mode", None)
    if spec.max_episode_steps != usual.max_episode_steps:
        options["max_episode_steps"] = spec.max_episode_steps or -1
    recipe, wrappers = Recipe(spec.id, options), []
    added = spec.additional_wrappers[len(usual.additional_wrappers) :]
    names = [each.name for each in added]
    skipped = _MONITORS + (_INSIDE_ATARI_WRAPPER if "AtariWrapper" in names else ())
    for each in (each for each in added if each.name not in skipped):
        wrapper = allowed_wrapper(each.entry_point.replace(":", "."))
        if wrapper is AtariWrapper:
            wrappers.append((wrapper, _atari_options(venv, names)))
        elif wrapper and (
            each.kwargs is not None or len(inspect.signature(wrapper).parameters) == 1
        ):
            wrappers.append((wrapper, each.kwargs or {}))
        else:
            return _blocked(recipe, f"has the wrapper {each.name}")
    return replace(recipe, wrappers=wrappers)


def _atari_options(venv: Any, names: list[str]) -> dict[str, Any]:
    options = {
        option: _attribute(venv, attribute) if name in names else absent
        for name, (option, attribute, absent) in _ATARI_PARTS.items()
    }
    return options | {"terminal_on_life_loss": "EpisodicLifeEnv" in names}


def _attribute(venv: Any, name: str) -> Any:
    return venv.get_attr(name, indices=[0])[0]


def _blocked(recipe: Recipe, reason: str) -> Recipe:
    obstacle = (
        f"The model's environment {reason}, so mechrl cannot rebuild it from an id. Pass a "
        "function that makes one environment as the agent saw it."
    )
    return replace(recipe, obstacle=obstacle)
