"""TorchRL's multi-agent policies, critics and mixers, as its tutorials and BenchMARL build them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, Unpack

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules.models.multiagent import Mixer as TorchRLMixer

from mechrl.adapters.torchrl import Stages, networks_of, stages_of
from mechrl.adapters.torchrl_heads import Key, action_options, as_keys
from mechrl.adapters.torchrl_multiagent import with_plain_networks
from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.convention import varied
from mechrl.core.output import Output
from mechrl.core.step import Step
from mechrl.core.tree import Tree
from mechrl.core.wrap import wrap_module
from mechrl.rollouts.joint import encode
from mechrl.rollouts.team_env import STATE, TeamEnv
from mechrl.teams.building.wrap import TeamOptions, example_of, opened, wrap
from mechrl.teams.critics import Mixer, Q, Value
from mechrl.teams.team import Team

Groups: TypeAlias = Mapping[str, Sequence[str]]
ROWS_CHECKED = 4


def from_torchrl(
    policy: Any,
    critic: Any = None,
    *,
    env: Any,
    mixer: Any = None,
    groups: Groups | None = None,
    **options: Unpack[TeamOptions],
) -> Team:
    """A team of modules that read keys such as ("agents", "observation") and "state".

    Each teammate gets plain networks on its own slice of the weights, and they are checked against
    TorchRL's forward pass. The other options are `teams.wrap`'s.

    `policy` writes (group, "action") for every group, or is a list of such modules. `critic` writes
    a value for the team or for each of a group, or is a dict by group. `mixer` is a `QMixer` or a
    `VDNMixer`, bare or in a `TensorDictModule`. `env` may also be a TorchRL environment, with its
    transforms. `groups` lists the teammates in each group. By default they are the environment's
    `group_map`, or all in the policy's one group, or grouped by name as "adversary_0" is in
    "adversary".
    """
    if critic is not None and mixer is not None:
        raise TypeError("Give critic= or mixer=, not both.")
    policies = list(policy) if isinstance(policy, list | tuple) else [policy]
    stages = [stage for each in policies for stage in stages_of(_checked("policy", each))]
    critics = critic if isinstance(critic, Mapping) else {None: critic}
    with opened(env) as game:
        layout = _Layout(game, groups or _usual_groups(game, stages))
        actors: dict[str, Agent] = {}
        for group in layout.groups:
            actors |= _actors(layout, group, _leading_to((group, "action"), stages))
        judge: Any = None if mixer is None else _mixer(layout, mixer)
        for judged, module in () if critic is None else critics.items():
            own = _critics(layout, judged, _checked("critic", module))
            judge = own if isinstance(own, Value) else (judge or {}) | own
        return wrap(actors, judge, env=env, **options)


class _Layout:
    """How the game's observations and actions make the TensorDict that the modules read."""

    def __init__(self, game: TeamEnv, groups: Groups) -> None:
        self.game, self.groups, self.example = game, groups, example_of(game)
        listed = sorted(name for names in groups.values() for name in names)
        if listed != sorted(game.names):
            raise ValueError(
                f"The groups hold {listed}, and the game has {list(game.names)}. Pass groups=, with "
                "the teammates under each name that the policy's keys begin with."
            )

    def entries(self, keys: Sequence[Key]) -> list[str]:
        """The entries of the team's observation that these keys are made of."""
        found: list[str] = []
        for key in keys:
            if key != (STATE,) and (key[0] not in self.groups or key[1:] not in _SUPPLIED):
                raise ValueError(
                    f"A module reads {'.'.join(key)}, but a team supplies only each group's "
                    "observation and action, and the state. For a recurrent policy, make one "
                    "teammate's agent with mechrl.wrap and pass it to teams.wrap."
                )
            found += self.groups.get(key[0], [STATE])
        return list(dict.fromkeys(found))

    def sample(self, entries: Sequence[str]) -> dict[str, Tensor]:
        """A few made-up rows."""
        if STATE in entries and STATE not in self.example:
            self.example[STATE] = torch.as_tensor(self.game.global_state())[None]
        rows = {key: self.example[key].float() for key in entries}
        return varied(tree.take(rows, [0] * ROWS_CHECKED), seed=0)

    def data(self, keys: Sequence[Key], obs: Mapping[str, Tensor], actions: Tree = None) -> Any:
        data = TensorDict(batch_size=next(iter(obs.values())).shape[:1])
        for key in keys:
            source = actions if key[-1] == "action" else obs
            own = [source[name] for name in self.groups.get(key[0], ())]
            data[key] = torch.stack(own, dim=1) if own else obs[STATE]
        return data


_SUPPLIED = (("observation",), ("observation", "observation"), ("action",))


def _actors(layout: _Layout, group: str, policy: Any) -> dict[str, Agent]:
    original = Stages.of(policy, None)
    keys = original.without_mask()
    entries = layout.entries(keys)
    sample, actors = layout.sample(entries), {}
    sample = tree.map_leaves(lambda x: x.to(Step(policy, policy).device), sample)
    with Step(policy, policy).borrowed(grad=False):
        wanted = original(layout.data(keys, sample))
    for index, name in enumerate(layout.groups[group]):
        # The first that is right: its own observation and network, all observations, all networks.
        for alone, only in ((True, index), (False, index), (False, None)):
            if alone and entries != list(layout.groups[group]):
                continue
            plain = with_plain_networks(policy, only)
            stages = Stages.of(plain, None)
            stages.without_mask()
            step = partial(_act, layout, keys, stages, index, entries if alone else None)
            obs, module = sample[name] if alone else sample, networks_of(plain)
            with Step(module, step).borrowed(grad=False):
                is_right = _agree(step(obs).parts(), _of_one(wanted, index).parts())
            if is_right:
                squash = action_options(stages.head).get("squash")
                squash = squash and partial(_squash, squash, index, len(layout.groups[group]))
                actors[name] = wrap_module(module, obs, step=step, squash=squash)
                break
        else:
            raise _differs(f"{name}'s policy")
    return actors


def _act(
    layout: _Layout,
    keys: Sequence[Key],
    stages: Stages,
    index: int,
    copies: Sequence[str] | None,
    obs: Tree,
) -> Output:
    """With `copies`, the one observation stands in for those teammates' as well."""
    obs = obs if copies is None else dict.fromkeys(copies, obs)
    return _of_one(stages(layout.data(keys, obs)), index)


def _of_one(output: Output, index: int) -> Output:
    return replace(output, value=None)[:, index]


def _squash(squash: Callable[[Tensor], Tensor], index: int, count: int, draw: Tensor) -> Tensor:
    """The bounds may have a teammate axis."""
    return squash(draw[:, None].expand(-1, count, *draw.shape[1:]))[:, index]


def _critics(layout: _Layout, group: str | None, critic: Any) -> Value | dict[str, Value]:
    """One for the team if that is all there is, and otherwise one for each of the group."""
    keys, names = as_keys(critic.in_keys), layout.game.names
    reads_state = STATE in layout.entries(keys)
    obs = layout.sample([*names, *[STATE] * reads_state])
    spaces = layout.game.joint.own
    actions = {name: encode(x, torch.zeros(1, *x.shape or ())) for name, x in spaces.items()}
    actions = varied(tree.take(actions, [0] * ROWS_CHECKED), seed=1)
    given = tree.map_leaves(lambda x: x.to(Step(critic, critic).device), (obs, actions))
    with Step(critic, critic).borrowed(grad=False):
        wanted = _values(layout, critic, *given)
    kind = Q if any(key[-1] == "action" for key in keys) else Value

    def spec(index: int) -> Value:
        for only in (index, None):
            plain = with_plain_networks(critic, only)
            module, call = networks_of(plain), partial(_value, layout, plain, index)
            with Step(module, call).borrowed(grad=False):
                if _agree(call(*given), wanted[:, index]):
                    return kind(module, call, reads=[STATE] * reads_state)
        raise _differs("The critic")

    is_one = _agree(wanted, wanted[:, :1].expand_as(wanted))
    if is_one and group is None:
        return spec(0)
    own = layout.groups[group or as_keys(critic.out_keys)[-1][0]]
    if wanted.shape[1] not in (1, len(own)):
        raise ValueError(f"The critic gives {wanted.shape[1]} values for {len(own)} teammates.")
    return {name: spec(index % wanted.shape[1]) for index, name in enumerate(own)}


def _values(layout: _Layout, critic: Any, obs: Tree, actions: Tree = None) -> Tensor:
    data = critic(layout.data(as_keys(critic.in_keys), obs, actions))
    return data[critic.out_keys[-1]].reshape(data.batch_size[0], -1)


def _value(layout: _Layout, critic: Any, index: int, obs: Tree, actions: Tree = None) -> Tensor:
    return _values(layout, critic, obs, actions)[:, index]


def _mixer(layout: _Layout, given: Any) -> Mixer:
    mixer = given.module if isinstance(given, TensorDictModule) else given
    if not isinstance(mixer, TorchRLMixer) or len(layout.groups) != 1:
        raise TypeError("mixer= takes a QMixer or a VDNMixer, for a team that is one group.")
    ((group, names),) = layout.groups.items()
    key: Key = (STATE,)
    if given is not mixer:
        key = as_keys(given.in_keys)[-1]
    elif tuple(mixer.state_shape) == (len(names), *layout.example[names[0]].shape[1:]):
        key = (group, "observation")
    order = [layout.game.names.index(name) for name in names]

    def mix(obs: Tree, q: Tensor) -> Tensor:
        state = [layout.data([key], obs)[key].contiguous()] if mixer.needs_state else []
        return mixer(q[:, order, None], *state)

    return Mixer(mixer, mix, reads=[STATE] if mixer.needs_state and key == (STATE,) else [])


def _usual_groups(game: TeamEnv, stages: Sequence[Any]) -> Groups:
    if group_map := getattr(game.game, "group_map", None):
        return {group: list(map(str, names)) for group, names in group_map.items()}
    written = (key for stage in stages for key in as_keys(stage.out_keys))
    groups = list(dict.fromkeys(key[0] for key in written if key[1:] == ("action",)))
    if len(groups) == 1:
        return {groups[0]: game.names}
    return {g: [name for name in game.names if name.rpartition("_")[0] == g] for g in groups}


def _leading_to(key: Key, stages: Sequence[Any]) -> Any:
    def backwards() -> Iterator[Any]:
        needed = {key}
        for stage in reversed(stages):
            if needed.intersection(as_keys(stage.out_keys)):
                needed.update(as_keys(stage.in_keys))
                yield stage

    own = list(backwards())[::-1]
    if not own:
        raise ValueError(f"No policy writes {key}. Give one for each group, or pass groups=.")
    return TensorDictSequential(*own)


def _checked(what: str, module: Any) -> nn.Module:
    if not isinstance(module, TensorDictModuleBase):
        raise TypeError(
            f"The {what} must be a TensorDictModule, whose keys say what it reads, but got "
            f"{type(module).__name__}. For plain modules, use teams.wrap."
        )
    return module


def _agree(ours: Tree, theirs: Tree) -> bool:
    pairs = zip(tree.leaves(ours), tree.leaves(theirs), strict=True)
    return all(torch.allclose(a.double(), b.double(), rtol=1e-4, atol=1e-5) for a, b in pairs)


def _differs(what: str) -> ValueError:
    return ValueError(
        f"{what} gives other outputs with plain networks than it does in TorchRL, so its sites "
        "would mislead. If it draws random numbers, take that stage out."
    )
