"""A Stable-Baselines3 zip with new weights. The source's pickles are copied, and never run."""

import inspect
import io
import json
import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import data_to_json
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import Tensor

from mechrl.adapters import inert_pickle, sb3_zoo
from mechrl.adapters.sb3_observations import Preprocessing, parts_of, read_statistics
from mechrl.adapters.sb3_rebuild import rebuild_space
from mechrl.adapters.sb3_zip import MAX_BYTES, read_checkpoint, read_member
from mechrl.core import tree
from mechrl.core.agent import Agent

SPACES = ("observation_space", "action_space")
NORMALISER_SETTINGS = (
    *("norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys"),
)


def files(
    agent: Agent, weights: Mapping[str, Tensor], path: Path, source: Any, vecnormalize: Any
) -> dict[Path, bytes]:
    """The zip, then whatever must lie in the folder named after it, as the RL Zoo has it."""
    preprocessing = _preprocessing(agent)
    if preprocessing is None:
        raise ValueError(
            f"{agent.name} was wrapped with its own step=, which Stable-Baselines3 would not call. "
            "Export a state dict."
        )
    beside = {}
    if isinstance(source, BaseAlgorithm):
        members = _members_of_model(agent, source)
        vecnormalize = vecnormalize or source.get_vec_normalize_env()
    elif isinstance(source, str | Path):
        source = Path(source).expanduser()
        members = _members_of_zip(agent, source)
        vecnormalize = vecnormalize or sb3_zoo.find_statistics(source)
        if config := sb3_zoo.find(source, "config.yml"):
            beside["config.yml"] = config.read_bytes()
    else:
        raise TypeError(
            "A zip holds the algorithm's settings too, so pass source=, the model that you wrapped "
            f"or the zip that you loaded. Got {source!r}."
        )
    folder = path.with_suffix("")
    # Reward statistics alone are kept as well, but not those that the agent was told to ignore.
    if preprocessing.constants or (vecnormalize and not read_statistics(vecnormalize)):
        _require_same_statistics(preprocessing, vecnormalize)
        beside["vecnormalize.pkl"] = _frozen(vecnormalize)
    if preprocessing.constants:
        warnings.warn(
            f"{path.name} needs normalised observations. Wrap its environment with "
            f"VecNormalize.load({str(folder / 'vecnormalize.pkl')!r}, env).",
            stacklevel=3,
        )
    torch.save(dict(weights), policy := io.BytesIO())
    archive = _zipped(members | {"policy.pth": policy.getvalue()})
    return {path: archive} | {folder / name: content for name, content in beside.items()}


def warn_if_normalised(agent: Agent) -> None:
    if (preprocessing := _preprocessing(agent)) and preprocessing.constants:
        warnings.warn(
            "A state dict does not hold the VecNormalize statistics that this policy needs. Keep "
            "using the source's, or export a .zip, which writes them too.",
            stacklevel=3,
        )


def _preprocessing(agent: Agent) -> Preprocessing | None:
    """What `sb3.wrap_policy` put ahead of the policy."""
    step = agent.network.step.call
    held = inspect.getclosurevars(step).nonlocals.values() if inspect.isfunction(step) else ()
    return next((each for each in held if isinstance(each, Preprocessing)), None)


def _members_of_model(agent: Agent, model: BaseAlgorithm) -> dict[str, bytes]:
    if model.policy is not agent.module:
        raise ValueError(f"source= is not the model that {agent.name} was made from.")
    model.save(saved := io.BytesIO())
    return _unzipped(io.BytesIO(saved.getvalue()))


def _members_of_zip(agent: Agent, source: Path) -> dict[str, bytes]:
    data, saved = read_checkpoint(source, MAX_BYTES)
    if any(name.startswith("mlp_extractor.shared_net.") for name in saved):
        raise ValueError(
            f"{source} has shared layers in its net_arch, which Stable-Baselines3 dropped in 1.8 "
            "and can no longer load. Export a state dict."
        )
    own = agent.module.state_dict()
    if not all(name in own and torch.equal(own[name].cpu(), x) for name, x in saved.items()):
        raise ValueError(f"{source} is not the checkpoint that {agent.name} was loaded from.")
    members = _unzipped(source)
    if "'gym." in data["observation_space"][":type:"]:
        members["data"] = json.dumps(_modernised(data, agent.module), indent=4).encode()
    return members


def _modernised(data: dict[str, Any], policy: Any) -> dict[str, Any]:
    """A zip from before Gymnasium names a package that is gone, and holds an old Python's bytecode."""
    schedules = [
        name
        for name, value in data.items()
        if isinstance(value, dict) and value.get(":type:") == "<class 'function'>"
    ]
    if schedules:
        warnings.warn(
            f"This old checkpoint's {', '.join(schedules)} cannot be carried over, so further "
            "training would use Stable-Baselines3's defaults. Acting is not affected.",
            stacklevel=5,
        )
    spaces = json.loads(data_to_json({name: getattr(policy, name) for name in SPACES}))
    return {name: value for name, value in data.items() if name not in schedules} | spaces


def _require_same_statistics(used: Preprocessing, vecnormalize: Any) -> None:
    statistics = read_statistics(vecnormalize) if vecnormalize else {}
    found = Preprocessing.fit(used.space, used.transposed, statistics, vecnormalize).constants
    ours, theirs = (
        [torch.as_tensor(x).tolist() for x in tree.leaves(list(constants.values()))]
        for constants in (used.constants, found)
    )
    if ours != theirs:
        raise ValueError(
            "The agent normalises its observations, but the source's statistics are missing or "
            "have changed since. Pass the ones that the agent was given as vecnormalize=."
        )


def _frozen(vecnormalize: VecNormalize | str | Path) -> bytes:
    """The statistics, as today's VecNormalize would save them with `training` off."""
    is_live = isinstance(vecnormalize, VecNormalize)
    pickled = (
        pickle.dumps(vecnormalize) if is_live else Path(str(vecnormalize)).expanduser().read_bytes()
    )
    saved = inert_pickle.loads(pickled).state
    blank: Any = gym.Env()
    blank.observation_space, blank.action_space = (rebuild_space(saved[name]) for name in SPACES)
    settings = {name: saved[name] for name in NORMALISER_SETTINGS if name in saved}
    fresh = VecNormalize(DummyVecEnv([lambda: blank]), training=False, **settings)
    for name in ("obs_rms", "ret_rms") if saved["norm_obs"] else ("ret_rms",):
        for key, moments in parts_of(getattr(fresh, name)).items():
            vars(moments).update(parts_of(saved[name])[key].state)
    return pickle.dumps(fresh)


def _unzipped(source: Path | io.BytesIO) -> dict[str, bytes]:
    with zipfile.ZipFile(source) as archive:
        return {name: read_member(archive, name) for name in archive.namelist()}


def _zipped(members: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()
