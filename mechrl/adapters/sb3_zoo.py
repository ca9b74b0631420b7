"""The files that the RL Zoo keeps beside a checkpoint, read without running anything in them."""

import ast
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from mechrl.adapters.sb3_envs import Recipe, allowed_wrapper

STATISTICS_FILES = ("vecnormalize.pkl", "vec_normalize.pkl")
MAX_FRAMES = 256
_SETTINGS = ("policy", "normalize", "env_wrapper", "vec_env_wrapper", "frame_stack", "env_kwargs")


class _Loader(yaml.SafeLoader):
    """Reads the Python tags that the zoo writes as data."""


def _python_object(loader: _Loader, tag: str, node: Any) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return tag.removeprefix("name:")
    if isinstance(node, yaml.MappingNode):
        return tag
    items = loader.construct_sequence(node, deep=True)
    if tag == "object/apply:collections.OrderedDict":
        return dict(*items)
    return tuple(items) if tag == "tuple" else tag


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _python_object)


def find(checkpoint: Path, *names: str) -> Path | None:
    """The first of `names` in a folder named after the zip, beside it, or in its run's folder."""
    folder = checkpoint.absolute().parent
    # best_model.zip in the run Acrobot-v1_1 has its files in Acrobot-v1_1/Acrobot-v1.
    places = (folder / checkpoint.stem, folder, folder / re.sub(r"_\d+(_.*)?$", "", folder.name))
    paths = (place / name for place in places for name in names)
    return next((path for path in paths if path.is_file()), None)


def find_statistics(checkpoint: Path) -> Path | None:
    """CheckpointCallback saves statistics for each checkpoint, and those fit better than the last."""
    own = re.sub(r"_(\d+_steps)$", r"_vecnormalize_\1", checkpoint.stem) + ".pkl"
    return find(checkpoint, *[own] * ("_vecnormalize_" in own)) or find(
        checkpoint, *STATISTICS_FILES
    )


def read_yaml(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        with path.open("rb") as file:
            content = yaml.load(file, _Loader)
    except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not YAML that mechrl can read: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} should map settings to values, but holds {str(content)[:80]!r}.")
    return content


def read_config(checkpoint: Path, given: Any) -> tuple[dict[str, Any], object]:
    """The run's settings and where they came from. `given` is the user's `config=`."""
    if given is False or isinstance(given, Mapping):
        return dict(given or {}), "config="
    path = find(checkpoint, "config.yml") if given is None else Path(given).expanduser()
    config = read_yaml(path)
    # A config.yml that merely lies beside the checkpoint may belong to some other program.
    if given is not None and not any(name in config for name in _SETTINGS):
        raise ValueError(f"{path} is not an RL Zoo config: it has none of {', '.join(_SETTINGS)}.")
    return config, path


def normalises(config: Mapping[str, Any], source: object) -> bool | None:
    """Whether training normalised observations; None where the config does not tell."""
    if "normalize" not in config and "policy" not in config:
        return None
    setting = _literal(config.get("normalize"), "normalize", source)
    return bool(setting.get("norm_obs", True) if isinstance(setting, dict) else setting)


def read_recipe(checkpoint: Path, config: Mapping[str, Any], source: object) -> Recipe:
    """The training environment, from the config and from the run's recorded arguments."""
    arguments = read_yaml(find(checkpoint, "args.yml"))
    env_id = arguments.get("env")
    # Gymnasium imports whatever module an id names before a colon.
    if env_id is not None and not re.fullmatch(r"[\w./-]+", str(env_id)):
        raise ValueError(f"The args.yml beside {checkpoint} has {env_id!r}, which is no plain id.")
    env_kwargs: dict[str, Any] = {}
    for given in (config.get("env_kwargs"), arguments.get("env_kwargs")):
        env_kwargs |= _options(given, "env_kwargs", source)
    env_kwargs |= read_yaml(find(checkpoint, "env_kwargs.yml"))
    env_kwargs.pop("render_mode", None)
    named = _entries(config, "env_wrapper", source)
    wrappers = [(allowed_wrapper(name), options) for name, options in named]
    unknown = [name for name, _ in named if allowed_wrapper(name) is None]
    frames = _literal(config.get("frame_stack"), "frame_stack", source)
    for name, options in _entries(config, "vec_env_wrapper", source):
        if name.endswith(".VecFrameStack") and frames is None and list(options) == ["n_stack"]:
            frames = options["n_stack"]
        elif not name.endswith(".VecMonitor"):
            unknown.append(name)
    if frames is not None and frames not in range(MAX_FRAMES + 1):
        raise ValueError(f"{source} has frame_stack {frames!r}; it must be 1 to {MAX_FRAMES}.")
    obstacle = unknown and (
        f"{source} names the wrapper {unknown[0]}, which mechrl does not know and will not import. "
        "Pass make_env=, a function from an id to the environment with all of its wrappers."
    )
    return Recipe(env_id, env_kwargs, wrappers, int(frames or 1), obstacle=obstacle or "")


def _entries(config: Mapping[str, Any], key: str, source: object) -> list[tuple[str, Any]]:
    """The zoo takes one wrapper or a list, each a name or a mapping from a name to its options."""
    given, found = config.get(key) or [], []
    for entry in given if isinstance(given, list) else [given]:
        for name, options in (entry if isinstance(entry, dict) else {str(entry): None}).items():
            found.append((str(name), _options(options, name, source)))
    return found


def _options(given: Any, name: str, source: object) -> dict[str, Any]:
    options = _literal(given, name, source) or {}
    if not isinstance(options, dict):
        raise ValueError(f"In {source}, {name} needs named options, but has {options!r}.")
    return options


def _literal(value: Any, name: str, source: object) -> Any:
    """The zoo passes text such as "dict(norm_obs=True)" to eval; here it may hold literals only."""
    if not isinstance(value, str):
        return value
    try:
        match ast.parse(value.strip(), mode="eval").body:
            case ast.Call(ast.Name("dict"), [], keywords):
                return {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
            case expression:
                return ast.literal_eval(expression)
    except (SyntaxError, ValueError, TypeError) as error:
        raise ValueError(
            f"In {source}, {name} is {value!r}, and mechrl runs no code. Write it as plain YAML."
        ) from error
