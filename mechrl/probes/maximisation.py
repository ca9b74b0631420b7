"""Activation maximisation: making up the observation that most excites a feature."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from gymnasium import spaces
from jaxtyping import Float, Shaped
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.errors import DivergedError, NotApplicableError, UnknownNameError, require_positive
from mechrl.core.inputs import Inputs, as_tensor
from mechrl.core.result import Result
from mechrl.core.tree import Tree
from mechrl.engine.gradients import value_and_gradient
from mechrl.probes.exemplars import Feature, Leaf, as_target, describe, excitation, site_of
from mechrl.probes.states import inputs_of, with_agent
from mechrl.rollouts.rollout import Rollout

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

Arrays: TypeAlias = dict[str, Tensor]
Box: TypeAlias = tuple[Tensor, Tensor]

# As a share of each entry's range. It falls to zero over the ascent.
FIRST_STEP = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class Maximised(Result):
    """The activation that each ascent reached, beside the largest in real play.

    The first ascent starts from that real step, whose observation is `seen`, and the rest from noise.
    """

    values: Float[Tensor, " start"]
    at_start: Float[Tensor, " start"]
    obs: Mapping[str, Shaped[Tensor, "start *obs"]]
    largest_seen: float
    seen: Mapping[str, Shaped[Tensor, "1 *obs"]]
    leaves: Mapping[str, Leaf]

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        starts = ["real", *["noise"] * (len(self.values) - 1)]
        columns = {"at_start": self.at_start.numpy(), "reached": self.values.numpy()}
        return pd.DataFrame({"start": starts, **columns, "largest_seen": self.largest_seen})

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.probes.state_charts import maximised_chart

        return maximised_chart(self)


def maximise(
    rollout: Rollout,
    feature: Feature,
    *,
    state: Tree = None,
    bounds: Any = None,
    starts: int = 4,
    steps: int = 100,
    agent: Agent | None = None,
    seed: int = 0,
) -> Maximised:
    """Climb a feature's gradient over the observation, within bounds.

    What it finds is seldom a state that the environment can produce, least of all where `reached` is
    far above `largest_seen`. Bytes are rounded before they are scored, and other integers, which are
    taken for categories, stay as they are in the best real step.

    `feature` is as for `prototypes`, and `agent` is by default the recorded one. A recurrent agent
    needs `state`, the memory to hold fixed: "initial", "recorded" for that of the best real step, or
    a state with one row. `bounds` is an observation space, `(low, high)`, or a dict of those. By
    default, and where they are infinite, they are the range in the rollout: of each entry of a
    vector, or of a whole picture. The first of the `starts` is the best real step, and the rest are
    noise.
    """
    require_positive(starts=starts, steps=steps)
    rollout, agent = with_agent(rollout, agent)
    if agent.recurrent and state is None:
        raise ValueError(
            "This agent is recurrent, so what excites it depends on its memory. Say which to hold "
            "fixed: state='recorded' for that of the best real step, 'initial', or a state of one row."
        )
    target = as_target(feature, agent.sites[site_of(feature)])
    in_play = excitation(agent, rollout, feature)
    best = rollout[in_play.argmax()]
    fixed = _with_state(agent, inputs_of(agent, best), state)[[0] * starts]
    seen = tree.named_leaves("obs", best.obs)
    leaves = {name: Leaf.of(rollout, name) for name in seen}
    boxes = _boxes(bounds, seen, leaves)

    def excite(free: Arrays) -> Float[Tensor, " start"]:
        obs = tree.map_named(lambda name, held: free.get(name, held), "obs", fixed.obs)
        return target(agent.run(agent.inputs(replace(fixed, obs=obs)), [target.site])).cpu()

    generator, first = torch.Generator().manual_seed(seed), {}
    for name, (low, high) in boxes.items():
        noise = low + (high - low) * torch.rand(starts - 1, *low.shape, generator=generator)
        first[name] = _like(torch.cat([seen[name], noise]).clamp(low, high), seen[name])
    found = _ascend(excite, first, boxes, steps)
    said = state if state is None or isinstance(state, str) else "given"
    options = {"feature": describe(feature), "state": said, "ascent_steps": steps}
    return Maximised(
        excite(found),
        excite(first),
        {name: found.get(name, x[[0] * starts]) for name, x in seen.items()},
        float(in_play.max()),
        seen,
        leaves,
        settings={**rollout.settings, **options, "probe_seed": seed},
    )


def _with_state(agent: Agent, real: Inputs, state: Tree) -> Inputs:
    if isinstance(state, str) and state not in ("recorded", "initial"):
        raise UnknownNameError("state", state, ("recorded", "initial"))
    if state is None or (isinstance(state, str) and state == "recorded"):
        return real
    return agent.inputs(Inputs(real.obs, state, real.mask))


def _boxes(bounds: Any, seen: Arrays, leaves: Mapping[str, Leaf]) -> dict[str, Box]:
    """The bounds of each array that can be changed by degrees."""
    given = _named_bounds("obs", bounds)
    for name in given.keys() - seen.keys():
        raise UnknownNameError("part of the observation", name, seen)
    boxes = {}
    for name, leaf in leaves.items():
        if not (seen[name].is_floating_point() or seen[name].dtype == torch.uint8):
            continue
        usual = (leaf.low, leaf.high) if leaf.names else (leaf.low.min(), leaf.high.max())
        asked = [as_tensor(side).double() for side in given.get(name, usual)]
        low, high = (
            a.where(a.isfinite(), u).expand_as(leaf.low) for a, u in zip(asked, usual, strict=True)
        )
        if not seen[name].is_floating_point():
            low, high = low.ceil().clamp_min(0), high.floor().clamp_max(255)
        if (low > high).any():
            raise ValueError(f"The bounds of {name} are (low, high), but a low is above its high.")
        dtype = torch.promote_types(seen[name].dtype, torch.float)
        boxes[name] = low.to(dtype), high.to(dtype)
    if not boxes:
        raise NotApplicableError(
            "The observation is all categories, which have no gradient to climb. Use prototypes."
        )
    return boxes


def _named_bounds(name: str, bounds: Any) -> dict[str, Any]:
    if isinstance(bounds, Mapping):
        parts = [_named_bounds(f"{name}.{key}", part) for key, part in bounds.items()]
    elif isinstance(bounds, spaces.Tuple):
        parts = [_named_bounds(f"{name}[{at}]", part) for at, part in enumerate(bounds)]
    elif isinstance(bounds, spaces.Box):
        return {name: (bounds.low, bounds.high)}
    elif bounds is None or isinstance(bounds, spaces.Space):
        return {}
    elif isinstance(bounds, tuple | list) and len(bounds) == 2:
        return {name: bounds}
    else:
        raise TypeError(f"bounds= is a space, (low, high) or a dict of those, but got {bounds!r}.")
    return {leaf: box for part in parts for leaf, box in part.items()}


def _like(values: Tensor, example: Tensor) -> Tensor:
    return (values if example.is_floating_point() else values.round()).to(example.dtype)


def _ascend(
    excite: Callable[[Arrays], Tensor], first: Arrays, boxes: Mapping[str, Box], steps: int
) -> Arrays:
    """The best point on each ascent. Steps follow the gradient's sign, whatever its scale.

    Bytes move by fractions, and are rounded for the one pass that gives their score and gradient.
    """
    point = {name: x.to(boxes[name][0].dtype) for name, x in first.items()}
    best, highest = dict(first), torch.tensor(-torch.inf)
    for step in range(steps + 1):
        rounded = {name: _like(x, first[name]) for name, x in point.items()}
        reached, slopes = value_and_gradient(
            excite, {n: x.to(point[n]) for n, x in rounded.items()}
        )
        if all(slope is None for slope in slopes.values()):
            raise NotApplicableError(
                "The feature has no gradient by the observation. Use prototypes."
            )
        is_better, highest = reached > highest, highest.fmax(reached)
        for name, (low, high) in boxes.items():
            best[name] = rounded[name].where(is_better.view(-1, *[1] * low.ndim), best[name])
            if (slope := slopes[name]) is not None:
                if not slope.sum().isfinite():
                    raise DivergedError(
                        f"The gradient by {name} is NaN or infinite. Narrow bounds=."
                    )
                pace = FIRST_STEP * (1 - step / steps)
                point[name] = (
                    point[name].addcmul(high - low, slope.sign(), value=pace).clamp_(low, high)
                )
    return best
