"""How to call a centralized critic or a mixer."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechrl.core import tree
from mechrl.core.errors import UnknownNameError
from mechrl.core.output import Output
from mechrl.core.tree import Tree
from mechrl.rollouts.team_env import ACTIVE, MASK, STATE


@dataclass(frozen=True, eq=False)
class Value:
    """A state-value critic, as in MAPPO: `call(obs) -> [batch]`, with `obs` a dict by teammate.

    A value for each teammate, [batch, teammate], works too. Without `call`, the module gets the
    observations side by side, or the global state if it reads one.

    `reads` is what `obs` should hold besides: "state", the game's global state, and "active".
    `memory` is a recurrent critic's initial state. The call is then `(obs, memory)`, and returns
    the value and the next memory.
    """

    module: nn.Module
    call: Callable[..., Any] | None = None
    _: KW_ONLY
    reads: Collection[str] = ()
    memory: Tree = None

    reads_actions: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not isinstance(self.module, nn.Module):
            raise TypeError(f"A critic is a torch.nn.Module, but got {type(self.module).__name__}.")
        object.__setattr__(self, "reads", [self.reads] if type(self.reads) is str else self.reads)
        for name in set(self.reads) - {STATE, ACTIVE}:
            raise UnknownNameError("input of a critic", name, (STATE, ACTIVE))
        if self.memory is not None and self.reads_actions:
            raise TypeError("Only a state-value critic can have memory=.")

    def evaluate(self, obs: Mapping[str, Tree], joint: Any, memory: Tree) -> Output:
        """The values and the next memory. `joint` is the actions, or a mixer's chosen Q-values."""
        hidden = {STATE, ACTIVE, MASK}.difference(self.reads)
        shown = {key: part for key, part in obs.items() if key not in hidden}
        arguments = [shown, joint] if self.reads_actions else [shown]
        arguments += [] if memory is None else [memory]
        returned = self._usual(*arguments) if self.call is None else self.call(*arguments)
        value, memory = (returned, None) if memory is None else returned
        return Output(value=value, state=memory)

    def _usual(self, obs: Mapping[str, Tree], *rest: Any) -> Any:
        return self.module(global_state(obs), *rest)


@dataclass(frozen=True, eq=False)
class Q(Value):
    """An action-value critic, as in MADDPG: `call(obs, actions) -> [batch]`, both by teammate.

    Discrete actions are one-hot. Without `call`, the module gets two tensors: the observations side
    by side, and the actions side by side.
    """

    reads_actions: ClassVar[bool] = True

    def _usual(self, obs: Mapping[str, Tree], *rest: Any) -> Any:
        return self.module(global_state(obs), side_by_side(rest[0]))


@dataclass(frozen=True, eq=False)
class Mixer(Value):
    """A mixer, as in QMIX: `call(obs, q) -> [batch]`, with each teammate's chosen Q-value in `q`.

    `q` is [batch, teammate]. Without `call`, the module gets `q` and the state. `Mixer.additive()`
    is VDN's sum.
    """

    reads_actions: ClassVar[bool] = True

    @classmethod
    def additive(cls) -> "Mixer":
        """VDN: the sum of the teammates' chosen Q-values."""
        return cls(nn.Module(), lambda obs, q: q.sum(1))

    def _usual(self, obs: Mapping[str, Tree], *rest: Any) -> Any:
        return self.module(rest[0], global_state(obs))


def side_by_side(parts: Tree) -> Float[Tensor, "batch entry"]:
    flat = torch.cat([leaf.reshape(leaf.shape[0], -1) for leaf in tree.leaves(parts)], dim=1)
    return flat if flat.is_floating_point() else flat.float()


def global_state(obs: Mapping[str, Tree]) -> Tensor:
    """The game's state where it is read, and otherwise all observations side by side."""
    own = {key: part for key, part in obs.items() if key != ACTIVE}
    return obs[STATE] if STATE in obs else side_by_side(own)
