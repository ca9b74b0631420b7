"""The teammates' outputs as one `Output`, and each one's part of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor
from torch.nn import functional

from mechrl.core.actions import ILLEGAL, Actions, Generators
from mechrl.core.output import Output, read_output
from mechrl.rollouts.joint import JointSpace, choices
from mechrl.teams.members import Member


class Lineup:
    """Where each teammate's output lies in the team's.

    Discrete teams have scores, padded to the most choices, and continuous ones an action or a
    Gaussian. Teammates of unlike kinds have no common distribution, so `mean` then just carries
    all their raw outputs side by side.
    """

    def __init__(self, members: Mapping[str, Member], examples: Mapping[str, Output]) -> None:
        self.members = members
        self.joint = JointSpace({name: member.space for name, member in members.items()})
        self._shapes = {
            name: {part: x.shape[1:] for part, x in _raw(members[name], output).items()}
            for name, output in examples.items()
        }
        kinds = {tuple(shapes) for shapes in self._shapes.values()}
        self._common = kinds.pop() if len(kinds) == 1 and not self.joint.mixed else None
        if self.joint.discrete and all(output.scores is not None for output in examples.values()):
            self._common = self._common or ("logits",)

    def join(self, outputs: Mapping[str, Output]) -> Output:
        action = self.joint.join({name: output.action for name, output in outputs.items()})
        raw = {name: _raw(self.members[name], output) for name, output in outputs.items()}
        if self._common is None:
            flat = [x.reshape(x.shape[0], -1) for parts in raw.values() for x in parts.values()]
            return Output(action=action, mean=torch.cat(flat, dim=1).float())
        if self._common[0] in ("logits", "q"):
            scores = [x for parts in raw.values() for x in parts.values()]
            return read_output((action, self._padded(scores)), ("action", *self._common))
        joined: dict[str, Any] = {
            part: self.joint.join({name: parts[part] for name, parts in raw.items()})
            for part in self._common
            if part != "action"
        }
        return Output(action=action, **joined)

    def _padded(self, scores: list[Tensor]) -> Tensor:
        most = max(x.shape[-1] for x in scores)
        wide = [functional.pad(x, (0, most - x.shape[-1]), value=ILLEGAL) for x in scores]
        by_part = torch.cat([x.reshape(x.shape[0], -1, most) for x in wide], dim=1)
        return by_part.reshape(-1, *self.joint.shape, most)

    def narrow(self, output: Output, name: str) -> Output:
        """One teammate's part of the team's output, as its own agent would give it."""
        parts = {} if output.action is None else {"action": self.joint.split(output.action)[name]}
        shapes, member = self._shapes[name], self.members[name]
        if self._common is None and output.mean is not None:
            keys = [(each, part) for each, own in self._shapes.items() for part in own]
            sizes = [self._shapes[each][part].numel() for each, part in keys]
            flat = dict(zip(keys, output.mean.split(sizes, dim=1), strict=True))
            parts = {part: flat[name, part].reshape(-1, *shapes[part]) for part in shapes} | parts
        elif output.scores is not None:
            by_part = output.scores.flatten(1, -2).split(self.joint.widths, dim=1)
            own = by_part[list(self.members).index(name)][..., : max(choices(member.space))]
            parts[member.decides_by] = own.reshape(-1, *shapes[member.decides_by])
        else:
            given = output.parts()
            parts |= {part: self.joint.split(given[part])[name] for part in shapes if part in given}
        state = output.state and output.state.get(name)
        return Output(**parts, value=output.value, state=state, cache=output.cache)


@dataclass(frozen=True)
class TeamActions(Actions):
    """Each teammate draws its action in its own way."""

    lineup: Lineup = field(kw_only=True)

    def sample(self, output: Output, generators: Generators) -> Shaped[Tensor, "batch *joint"]:
        drawn = {
            name: member.actions.sample(self.lineup.narrow(output, name), generators).cpu()
            for name, member in self.lineup.members.items()
        }
        return self.lineup.joint.join(drawn)


def _raw(member: Member, output: Output) -> dict[str, Tensor]:
    parts = output.parts()
    return {part: parts[part] for part in (member.decides_by, "std") if part in parts}
