"""A rolling context as recurrent state, for a policy that reads its last few steps at once."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from mechrl.core import tree
from mechrl.core.edits import Edit, Patch, Rows
from mechrl.core.errors import require_positive
from mechrl.core.inputs import Context, as_tensor
from mechrl.core.lens import PER_HEAD_HOOKS
from mechrl.core.output import Output, read_output
from mechrl.core.sites import SiteInfo
from mechrl.core.tree import Tree

# The state has one bit of an int64 for each.
MOST_CARRIED_EDITS = 63

_KEPT_WITH = {"actions": "pad_action", "rewards": "pad_reward", "returns_to_go": "target_return"}


class History:
    """What `step=` is called with: the last steps, oldest first and padded on the left.

    The last slot is the present, so its action and reward are padding. `mask` is true at real steps.
    """

    obs: Tree
    actions: Shaped[Tensor, "batch step *parts"]
    rewards: Float[Tensor, "batch step"]
    returns_to_go: Float[Tensor, "batch step"]
    timesteps: Int[Tensor, "batch step"]
    mask: Bool[Tensor, "batch step"]

    def __init__(self, **parts: Tree) -> None:
        vars(self).update(parts)

    def __getattr__(self, name: str) -> Any:
        hint = f"Set {_KEPT_WITH[name]}= in Window to keep them." if name in _KEPT_WITH else ""
        raise AttributeError(f"The history has {', '.join(vars(self))}, and no {name}. {hint}")


@dataclass(frozen=True, eq=False)
class Window:
    """The context of a transformer policy: `mechrl.wrap(net, obs, window=Window(steps=8))`.

    The padding must be what the policy was trained with. Padded timesteps are 0.

    Args:
        steps: The length of the context, the present step included.
        pad_obs: A number, one observation, or "first" to repeat the episode's first observation.
        pad_action: One action, such as 7 or torch.zeros(6). With it, executed actions are kept.
        pad_reward: With it, rewards are kept.
        target_return: With it, the return-to-go is kept: this, less the rewards so far.
        pad_return: The padded return-to-go; by default, the target.
        tokens_per_step: How many consecutive tokens a step becomes, which `carry=True` must know.
            The present step may have fewer, as when its action is left out.
    """

    steps: int
    _: KW_ONLY
    pad_obs: Any = 0
    pad_action: Any = None
    pad_reward: float | None = None
    target_return: float | None = None
    pad_return: float | None = None
    tokens_per_step: int = 1

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, tokens_per_step=self.tokens_per_step)
        if self.steps < 2:
            raise ValueError("A Window needs at least 2 steps. For 1, wrap the network without it.")
        if isinstance(self.pad_obs, str) and self.pad_obs != "first":
            raise ValueError(
                f"pad_obs is a number, one observation or 'first', but got {self.pad_obs!r}."
            )
        if self.pad_return is not None and self.target_return is None:
            raise ValueError("pad_return pads the return-to-go, so it needs target_return= too.")

    @property
    def needs_feedback(self) -> bool:
        return any(getattr(self, option) is not None for option in _KEPT_WITH.values())

    def initial_state(self, obs: Tree) -> dict[str, Tree]:
        """The state before one observation: the present step's number, and a slot per earlier one."""
        slot = {"obs": self._obs_padding(obs), "timesteps": 0, "mask": False, "edits": 0}
        present: dict[str, Any] = {"step": 0}
        if self.needs_feedback:
            present["awaits_feedback"] = False
        if self.pad_action is not None:
            slot["actions"] = self.pad_action
        if self.pad_reward is not None:
            slot["rewards"] = float(self.pad_reward)
        if self.target_return is not None:
            padding = self.target_return if self.pad_return is None else self.pad_return
            slot["returns_to_go"] = float(padding)
            present["return_to_go"] = float(self.target_return)
        slot = {name: x if name == "obs" else as_tensor(x) for name, x in slot.items()}
        return tree.repeat(slot, self.steps - 1) | present

    def _obs_padding(self, obs: Tree) -> Tree:
        padding = 0 if isinstance(self.pad_obs, str) else self.pad_obs
        try:
            if isinstance(padding, int | float):
                return tree.map_leaves(lambda leaf: torch.full_like(leaf, padding), obs)
            return tree.map_leaves(lambda x, pad: as_tensor(pad).to(x).expand_as(x), obs, padding)
        except (RuntimeError, KeyError, IndexError) as error:
            shapes = tree.map_leaves(lambda leaf: tuple(leaf.shape), obs)
            raise ValueError(
                f"pad_obs must fit an observation of shape {shapes}: {error}"
            ) from error

    def stepper(
        self, policy: Callable[[History], Any], outputs: Sequence[str | None] | None
    ) -> Callable[[Tree, Tree], Output]:
        """`policy` as a recurrent step."""

        def step(obs: Tree, state: dict[str, Tree]) -> Output:
            slots = self._slots(obs, state)
            # Copied before the call, which may change its input in place.
            after = state | tree.map_leaves(lambda leaf: leaf[:, 1:].clone(), slots)
            after["step"] = state["step"] + 1
            if self.needs_feedback:
                after["awaits_feedback"] = torch.ones_like(state["awaits_feedback"])
            del slots["edits"]
            return replace(read_output(policy(History(**slots)), outputs), state=after)

        return step

    def _slots(self, obs: Tree, state: dict[str, Tree]) -> dict[str, Tree]:
        """The earlier steps with the present one appended."""
        step = state["step"]
        present = {
            "obs": obs,
            "timesteps": step,
            "mask": torch.ones_like(step, dtype=torch.bool),
            "edits": torch.zeros_like(step),
        }
        for name, padding in (("actions", self.pad_action), ("rewards", self.pad_reward)):
            if padding is not None:
                last = state[name][:, -1]
                present[name] = as_tensor(padding).to(last).expand_as(last)
        if self.target_return is not None:
            present["returns_to_go"] = state["return_to_go"]
        if isinstance(self.pad_obs, str):

            def repeat_first(now: Tensor, past: Tensor) -> Tensor:
                return torch.where(_along(step == 0, past), now[:, None], past)

            state = state | {"obs": tree.map_leaves(repeat_first, obs, state["obs"])}
        return tree.map_leaves(lambda now, past: torch.cat([past, now[:, None]], 1), present, state)

    def feedback(self, state: dict[str, Tree], actions: Tensor, rewards: Tensor) -> Tree:
        """Fill in what the step just taken did and earned."""
        after = state | {"awaits_feedback": torch.zeros_like(state["awaits_feedback"])}
        for name, new in (("actions", actions), ("rewards", rewards)):
            if name in state:
                after[name] = _with_last(state[name], _fitted(name, new, state[name][:, -1]))
        if "return_to_go" in state:
            after["return_to_go"] = state["return_to_go"] - rewards
        return after

    def require_feedback(self, state: dict[str, Tree]) -> None:
        if self.needs_feedback and state["awaits_feedback"].any():
            raise ValueError(
                "This agent remembers its actions or rewards, and this state lacks the last ones. "
                "Pass agent.after_step(output.state, actions, rewards), not output.state."
            )

    def token_axis(self, info: SiteInfo) -> tuple[int, int]:
        """The axis of a row that runs over the window, and how many entries a step has there."""
        most = self.steps * self.tokens_per_step
        per_step = dict.fromkeys(range(most, most - self.tokens_per_step, -1), self.tokens_per_step)
        per_step[self.steps] = 1
        axes = [0] if info.name.endswith(PER_HEAD_HOOKS) else range(len(info.shape))
        fits = [axis for axis in axes if info.shape[axis] in per_step and axis != info.channel_axis]
        if len(fits) != 1:
            raise ValueError(
                f"carry=True needs to know which axis of {info.name!r} runs over the window's "
                f"tokens, but its shape {tuple(info.shape)} has {len(fits)} axes, features aside, of "
                f"a length in {sorted(per_step)}. Edit a site with one token axis, such as the "
                "residual stream, or set tokens_per_step= in Window."
            )
        return fits[0], per_step[info.shape[fits[0]]]

    def note_edits(self, state: Tree, carried: Sequence[Edit], context: Context) -> Tree:
        """`state` with a bit set, in the newest slot, for each of the edits that is active now."""
        bits = sum(edit.active(context).long() << bit for bit, edit in enumerate(carried))
        return state | {"edits": _with_last(state["edits"], torch.as_tensor(bits))}

    def reapply(
        self, edit: Edit, bit: int, rows: Rows, edited: Rows, info: SiteInfo, context: Context
    ) -> Rows:
        """Add to `edited`, which is `rows` after this step's edit, the edit of each earlier step.

        An earlier step's tokens are rolled back to the end of the window, where they were when the
        edit first met them, so an index or a patch's source still points at them.
        """
        axis, width = self.token_axis(info)
        was_active = (context.source.state["edits"][context.rows] >> bit & 1).bool()
        tokens, result = rows.movedim(axis + 1, 1), edited.movedim(axis + 1, 1).clone()
        untouched = (result == tokens).flatten(2).all(-1)
        if isinstance(edit, Patch):  # It holds its tokens even where it happens to change nothing.
            held = torch.isin(torch.arange(info.shape.numel()), edit.site.entries(info.shape))
            held = held.view(info.shape).movedim(axis, 0).flatten(1).any(-1).to(rows.device)
            untouched &= ~(edit.active(context)[:, None] & held)
        newest = (self.steps - 1) * width
        for slot in was_active.any(0).nonzero().flatten().tolist():
            as_then = rows.roll(newest - slot * width, axis + 1)
            again = edit.apply(as_then, info, self._back_at(slot, context))
            again = again.movedim(axis + 1, 1)[:, newest:]
            span = slice(slot * width, slot * width + again.shape[1])
            chosen = _along(was_active[:, slot, None] & untouched[:, span], again)
            result[:, span] = torch.where(chosen, again, edited.movedim(axis + 1, 1)[:, span])
        return result.movedim(1, axis + 1)

    def _back_at(self, slot: int, context: Context) -> Context:
        state = context.source.state
        obs, step = tree.take((state["obs"], state["timesteps"]), (slice(None), slot))
        return replace(context, source=replace(context.source, obs=obs, step=step))


def _along(chosen: Tensor, values: Tensor) -> Tensor:
    """`chosen` with axes added, to broadcast over the leading axes of `values`."""
    return chosen.view(*chosen.shape, *[1] * (values.ndim - chosen.ndim))


def _with_last(slots: Tensor, last: Tensor) -> Tensor:
    return torch.cat([slots[:, :-1], last[:, None]], dim=1)


def _fitted(name: str, given: Tensor, padding: Tensor) -> Tensor:
    is_rounded = given.is_floating_point() and not padding.is_floating_point()
    if given.numel() != padding.numel() or is_rounded:
        raise ValueError(
            f"The window holds {name} as {padding.dtype} of shape {tuple(padding.shape)}, but got "
            f"{given.dtype} of shape {tuple(given.shape)}. {_KEPT_WITH[name]}= sets how one looks."
        )
    return given.to(padding).reshape(padding.shape)
