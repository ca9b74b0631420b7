"""Building a Stable-Baselines3 policy from a checkpoint's description, out of known classes only."""

import base64
import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mechrl.adapters import inert_pickle
from mechrl.adapters.inert_pickle import Inert, name_of
from mechrl.core.step import forked_random_state

_POLICY_MODULES = (
    *(f"stable_baselines3.{name}.policies" for name in ("common", "dqn", "sac", "td3")),
    *(f"sb3_contrib.{name}.policies" for name in ("qrdqn", "tqc")),
    *(f"sb3_contrib.common.{name}.policies" for name in ("maskable", "recurrent")),
)
_CLASS_OPTIONS = {
    "activation_fn": ("torch.nn.modules.activation", "torch.nn.modules.linear"),
    "features_extractor_class": ("stable_baselines3.common.torch_layers",),
}
_TRAINING_OPTIONS = ("device", "optimizer_class", "optimizer_kwargs")
_OTHERWISE = "If you trust the file, you can also load it with Stable-Baselines3 and wrap() that."


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This checkpoint needs {error.name}. Install it with: pip install 'mechrl[sb3]'"
        ) from error


def rebuild(
    data: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    policy_class: Any,
    policy_kwargs: Mapping[str, Any],
) -> Any:
    """The policy that `data` describes. The last two arguments are the user's own overrides."""
    policies = require("stable_baselines3.common.policies")
    policy_class = policy_class or _known_class(
        _field(data, "policy_class"), _POLICY_MODULES, "policy_class=YourPolicy"
    )
    saved = _field(data, "policy_kwargs") or {}
    unused = (*_TRAINING_OPTIONS, *policy_kwargs)
    options = {name: _option(name, value) for name, value in saved.items() if name not in unused}
    options |= {"optimizer_class": _no_optimiser, **policy_kwargs}
    if issubclass(policy_class, policies.ActorCriticPolicy):
        options |= {"use_sde": bool(data.get("use_sde")), "ortho_init": False}
    weights, shared_layers = dict(weights), _shared_widths(weights)
    _migrate(options, weights, shared_layers)
    observed, acted = (
        rebuild_space(_field(data, f"{name}_space")) for name in ("observation", "action")
    )
    with forked_random_state(), _NoLargerThan(weights):
        policy = policy_class(observed, acted, _no_learning_rate, **options)
    if shared_layers:
        policy.mlp_extractor = _SharedMlpExtractor(policy.mlp_extractor, len(shared_layers))
    policy.load_state_dict(weights)
    return policy.eval()


def _field(data: Mapping[str, Any], name: str) -> Any:
    """The readable text beside a pickle is abbreviated, so only the pickle will do."""
    value = data.get(name)
    if not (isinstance(value, dict) and ":serialized:" in value):
        return value
    try:
        return inert_pickle.loads(base64.b64decode(value[":serialized:"]))
    except ValueError as error:
        raise ValueError(f"its {name} is {error}") from error


def _known_class(saved: Any, modules: tuple[str, ...], remedy: str) -> Any:
    module, _, name = name_of(saved).rpartition(".")
    found = getattr(require(module), name, None) if module in modules else None
    if isinstance(saved, type) and isinstance(found, type) and issubclass(found, nn.Module):
        return found
    raise ValueError(
        f"it uses {name_of(saved)}, which mechrl does not know and will not import. Pass the "
        f"class yourself, as {remedy}. {_OTHERWISE}"
    )


def _option(name: str, value: Any) -> Any:
    remedy = f"policy_kwargs={{{name!r}: ...}}"
    if name in _CLASS_OPTIONS:
        return _known_class(value, _CLASS_OPTIONS[name], remedy)
    if isinstance(value, dict):
        for part in value.values():
            _option(name, part)
    elif isinstance(value, Inert | type):
        _known_class(value, (), remedy)
    return value


def rebuild_space(saved: Any) -> spaces.Space[Any]:
    """Gym's spaces and Gymnasium's keep the same fields."""
    package, _, kind = name_of(saved).rpartition(".")
    if isinstance(saved, Inert) and package.startswith(("gym.spaces", "gymnasium.spaces")):
        fields = saved.state
        match kind:
            case "Box":
                low, high = np.array(fields["low"]), np.array(fields["high"])
                return spaces.Box(low, high, dtype=low.dtype.type)
            case "Discrete":
                return spaces.Discrete(fields["n"], start=fields.get("start", 0))
            case "MultiDiscrete":
                return spaces.MultiDiscrete(fields["nvec"], start=fields.get("start"))
            case "MultiBinary":
                return spaces.MultiBinary(fields["n"])
            case "Dict":  # Given as pairs, the keys keep the order in which features are joined.
                return spaces.Dict(
                    [(key, rebuild_space(part)) for key, part in fields["spaces"].items()]
                )
    raise ValueError(f"it has {name_of(saved)} where a Gymnasium space should be. {_OTHERWISE}")


def _shared_widths(weights: Mapping[str, Tensor]) -> list[int]:
    return [
        len(weight)
        for name, weight in weights.items()
        if name.startswith("mlp_extractor.shared_net.") and weight.ndim == 2
    ]


def _migrate(options: dict[str, Any], weights: dict[str, Tensor], shared: list[int]) -> None:
    """Restate an older release's options and weights, so that they load strictly."""
    if options.pop("sde_net_arch", None) is not None:
        raise ValueError("it uses sde_net_arch, which Stable-Baselines3 no longer supports")
    layers = options.get("net_arch")
    heads = layers[-1] if isinstance(layers, list) and layers else None
    if shared or isinstance(heads, dict):
        heads = heads if isinstance(heads, dict) else {}
        options["net_arch"] = {head: [*shared, *heads.get(head, [])] for head in ("pi", "vf")}
    for name in [name for name in weights if name.startswith("features_extractor.")]:
        weights.setdefault(f"pi_{name}", weights[name])
        weights.setdefault(f"vf_{name}", weights[name])
    # Off-policy CNNs once had no hidden layers after the extractor, and shared it, by default.
    if "critic.qf0.0.weight" in weights and "critic.qf0.2.weight" not in weights:
        options.setdefault("net_arch", [])
    extractor = [name for name in weights if name.startswith("actor.features_extractor.")]
    if extractor and all(
        torch.equal(weights[name], weights[name.replace("actor", "critic", 1)])
        for name in extractor
    ):
        options.setdefault("share_features_extractor", True)


class _SharedMlpExtractor(nn.Module):
    """The MlpExtractor of releases before 1.8, whose first layers served actor and critic alike."""

    def __init__(self, unshared: Any, layers: int) -> None:
        super().__init__()
        actor, critic = list(unshared.policy_net), list(unshared.value_net)
        self.shared_net = nn.Sequential(*actor[: 2 * layers])
        self.policy_net = nn.Sequential(*actor[2 * layers :])
        self.value_net = nn.Sequential(*critic[2 * layers :])

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        shared = self.shared_net(features)
        return self.policy_net(shared), self.value_net(shared)

    def forward_actor(self, features: Tensor) -> Tensor:
        return self.policy_net(self.shared_net(features))

    def forward_critic(self, features: Tensor) -> Tensor:
        return self.value_net(self.shared_net(features))


class _NoLargerThan(TorchFunctionMode):
    """Stops a few bytes of description from allocating layers that no stored weights could fill."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        # Migration builds shared layers twice, and a small misfit is better named by strict loading.
        self.room = 2 * sum(weight.numel() for weight in weights.values()) + 10**7

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty:
            self.room -= func(*args, **(kwargs | {"device": "meta"})).numel()
            if self.room < 0:
                raise ValueError("it describes a far larger network than its weights fill")
        return func(*args, **kwargs)


def _no_optimiser(*_: Any, **__: Any) -> None:
    """Building a real one imports torch._dynamo, which takes seconds."""


def _no_learning_rate(_: float) -> float:
    return 0.0
