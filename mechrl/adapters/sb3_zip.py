"""Loading a Stable-Baselines3 zip without running any of the code that it holds."""

import io
import json
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from mechrl.adapters.sb3_rebuild import rebuild
from mechrl.core.agent import Agent
from mechrl.core.files import PathLike

MAX_BYTES = 10**9

# What damaged bytes or a nonsensical description raise in zipfile, torch and Stable-Baselines3.
_DAMAGE = (
    *(ValueError, TypeError, LookupError, AttributeError, AssertionError, RuntimeError),
    *(EOFError, OverflowError, zlib.error),
)


def load(
    path: Path,
    *,
    config: PathLike | Mapping[str, Any] | Literal[False] | None = None,
    vecnormalize: Any = None,
    policy_class: type | None = None,
    policy_kwargs: Mapping[str, Any] | None = None,
    max_bytes: int = MAX_BYTES,
    **options: Any,
) -> Agent:
    """Load the file that `model.save()` wrote. Other options are those of `sb3.wrap`.

    Args:
        config: The RL Zoo's config.yml, its settings as a dict, or False to use none.
        vecnormalize: The file that `VecNormalize.save()` wrote, or False to use none.
        policy_class: Your own policy class, where the checkpoint was trained with one.
        policy_kwargs: Replaces saved entries, such as your own `features_extractor_class`.
        max_bytes: The most that the zip may unpack to.
    """
    try:
        data, weights = read_checkpoint(path, max_bytes)
        policy = rebuild(data, weights, policy_class, policy_kwargs or {})
    except zipfile.BadZipFile as error:
        raise ValueError(
            f"Cannot load {path}: it is cut short, damaged or not a Stable-Baselines3 zip ({error}). "
            "For a state dict, pass your network too: mechrl.load(path, module)."
        ) from error
    except _DAMAGE as error:
        raise ValueError(f"Cannot load {path}: {str(error).rstrip('. ')}.") from error

    # These import Stable-Baselines3, which `rebuild` has found or asked for by now.
    from mechrl.adapters import sb3, sb3_zoo
    from mechrl.adapters.sb3_observations import read_statistics

    settings, source = sb3_zoo.read_config(path, config)
    recipe = sb3_zoo.read_recipe(path, settings, source)
    if recipe.obstacle and not (options.get("make_env") or callable(options.get("env"))):
        raise ValueError(recipe.obstacle)
    if vecnormalize is None:
        stated = sb3_zoo.normalises(settings, source)
        vecnormalize = sb3_zoo.find_statistics(path)
        # In an on-policy algorithm, only a VecNormalize sets _last_original_obs.
        implied = "gae_lambda" in data and data.get("_last_original_obs") is not None
        if vecnormalize is None and (implied if stated is None else stated):
            raise ValueError(f"No vecnormalize.pkl is beside {path}. It {sb3.MISSING_STATISTICS}")
        if vecnormalize and stated is False and read_statistics(vecnormalize):
            raise ValueError(
                f"{source} does not normalize observations, but {vecnormalize} does. Choose with "
                "vecnormalize=False, or with that path as vecnormalize=."
            )
    options = {"name": path.stem, "vecnormalize": vecnormalize} | options
    return sb3.wrap_policy(policy, recipe, **options)


def read_checkpoint(path: Path, max_bytes: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with zipfile.ZipFile(path) as archive:
        _require_small(archive, max_bytes)
        if not {"data", "policy.pth"} <= set(archive.namelist()):
            raise ValueError(
                "a Stable-Baselines3 zip holds 'data' and 'policy.pth', and this one starts with "
                f"{archive.namelist()[:3]}. For a state dict, pass your network too: "
                "mechrl.load(path, module)"
            )
        described, saved = (read_member(archive, name) for name in ("data", "policy.pth"))
    try:
        data = dict(json.loads(described))
    except (ValueError, TypeError) as error:
        raise ValueError(f"its 'data' is not a JSON object ({error})") from error
    return data, _weights(io.BytesIO(saved), max_bytes)


def _require_small(archive: zipfile.ZipFile, max_bytes: int) -> None:
    size = sum(member.file_size for member in archive.infolist())
    if size > max_bytes:
        raise ValueError(
            f"it unpacks to {size:,} bytes, and the limit is {max_bytes:,}. If you expect that, "
            "raise max_bytes="
        )


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    """A sized read inflates no more than the header admitted, and a plain read would."""
    member = archive.getinfo(name)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"its {name!r} is compressed with something other than deflate")
    with archive.open(member) as file:
        return file.read(member.file_size + 1)


def _weights(saved: io.BytesIO, max_bytes: int) -> dict[str, Tensor]:
    if saved.read(4) == b"PK\x03\x04":  # torch's newer format is a zip too, and this is its test.
        _require_small(zipfile.ZipFile(saved), max_bytes)
    saved.seek(0)
    try:
        weights = torch.load(saved, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, *_DAMAGE) as error:
        raise ValueError("its policy.pth is damaged, or holds code as well as weights") from error
    if not isinstance(weights, dict) or not all(isinstance(x, Tensor) for x in weights.values()):
        raise ValueError("its policy.pth is not a state dict")
    return weights
