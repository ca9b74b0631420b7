"""The steady state: the distinct states that an agent visits, and the share of its time in each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.files import Stored
from mechrl.core.inputs import Inputs, as_tensor
from mechrl.core.tree import Tree
from mechrl.shapley.subject import Rows, Subject, part_of

# A state that was seen once matches only itself, which spreads its credit evenly. These are the
# largest shares of such rows at which exact matches are allowed, and at which they are chosen.
LONE_ALLOWED, LONE_CHOSEN, LONE_CHOSEN_FOR_CONCEPTS = 0.9, 0.6, 0.2
LONE_FELT = 0.2
# A feature whose value is one of a kind in more rows than this, and in most, is continuous.
FEW = 64


@dataclass(frozen=True, eq=False)
class SteadyState(Stored):
    """Observations with the share of time spent in each. It stands in for `states` anywhere."""

    obs: Tree
    weights: Float[Tensor, " state"]

    def __post_init__(self) -> None:
        obs = tree.map_leaves(
            as_tensor, np.array(self.obs) if isinstance(self.obs, list) else self.obs
        )
        weights = as_tensor(self.weights).cpu().double()
        if (
            weights.shape != (tree.row_count(obs),)
            or not (weights.isfinite() & (weights > 0)).all()
        ):
            raise ValueError("A steady state needs one positive weight for each observation.")
        object.__setattr__(self, "obs", obs)
        object.__setattr__(self, "weights", weights / weights.sum())

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.obs)


def distinct(keys: Float[Tensor, "row key"]) -> tuple[Int[Tensor, " state"], Int[Tensor, " row"]]:
    """The first row of each distinct key, and each row's place among those."""
    flat = np.ascontiguousarray((keys + 0.0).numpy())  # Adding zero turns -0.0 into 0.0.
    as_bytes = flat.view(np.dtype((np.void, flat.itemsize * flat.shape[1]))).ravel()
    _, first, inverse = np.unique(as_bytes, return_index=True, return_inverse=True)
    return torch.from_numpy(first), torch.from_numpy(inverse)


@dataclass(frozen=True, eq=False)
class Population:
    """Each distinct state's key, probability and quantity. `state_of` gives each row's state."""

    subject: Subject
    rows: Rows
    keys: Float[Tensor, "state key"]
    weights: Float[Tensor, " state"]
    quantity: Float[Tensor, "state value"]
    first_row: Int[Tensor, " state"]
    state_of: Int[Tensor, " row"]

    @classmethod
    def of(cls, subject: Subject, rows: Rows) -> "Population":
        first, state_of = distinct(rows.keys)
        shares = torch.ones(len(rows)).double() if rows.weights is None else rows.weights
        weights = state_of.bincount(shares)
        if subject.complete and not subject.agent.edits:  # An edit may depend on the step.
            quantity = subject.quantity(part_of(rows.source, first))
        else:
            by_row, share = subject.quantity(rows.source), shares + 1e-300
            quantity = by_row.new_zeros(len(first), by_row.shape[1])
            quantity.index_add_(0, state_of, by_row * share[:, None])
            quantity /= state_of.bincount(share)[:, None]
        return cls(
            subject, rows, rows.keys[first], weights / weights.sum(), quantity, first, state_of
        )

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def x(self) -> Float[Tensor, "state entry"]:
        return self.subject.entries(self.keys)

    @cached_property
    def mean(self) -> Float[Tensor, " value"]:
        return self.weights @ self.quantity

    @cached_property
    def live(self) -> Int[Tensor, " player"]:
        """The features that vary, and two at least. Leaving the others out changes no value."""
        features = self.subject.features
        varies = features.owner.bincount((self.x != self.x[0]).any(0), len(features)) > 0
        most_varied = varies.byte().argsort(descending=True, stable=True)
        return most_varied[: max(int(varies.sum()), 2)].sort().values

    @cached_property
    def codes(self) -> Int[Tensor, "state player"]:
        """Each live feature's value, as its place among the values that the feature takes."""
        owner = self.subject.features.owner
        return torch.stack([distinct(self.x[:, owner == each])[1] for each in self.live], dim=1)

    @cached_property
    def lone_share(self) -> float:
        """The share of rows whose state occurs once, which estimates the chance of an unseen one."""
        return float((self.state_of.bincount() == 1).sum() / len(self.rows))

    @cached_property
    def can_match(self) -> bool:
        """Whether states recur at all, so that conditioning can go by exact matches."""
        if self.rows.is_steady_state:
            return True
        if self.lone_share > LONE_ALLOWED:
            return False
        visits = self.state_of.bincount()
        lone = max(int((column.bincount(visits) == 1).sum()) for column in self.codes.T)
        return lone <= max(len(self.rows) / 2, FEW)

    @cached_property
    def repeats(self) -> bool:
        """Whether they recur enough for exact matches to beat nearest neighbours."""
        most = LONE_CHOSEN_FOR_CONCEPTS if self.subject.features.concepts else LONE_CHOSEN
        is_rare = self.lone_share <= max(most, FEW / len(self.rows))
        return self.can_match and (is_rare or self.rows.is_steady_state)

    def locate(self, keys: Float[Tensor, "row key"]) -> Int[Tensor, " row"]:
        """Each key's state, or -1 where it was never visited."""
        first, place = distinct(torch.cat([self.keys, keys]))
        found = first[place[len(self) :]]
        return found.where(found < len(self), -1)

    def describe(self) -> str:
        if self.rows.is_steady_state:
            return f"the given steady state of {len(self):,} states"
        lone = f", {self.lone_share:.0%} of them in states seen once" if self.can_match else ""
        if self.repeats and self.lone_share > LONE_FELT:
            lone += ", which evens out the features' values"
        return f"a steady state taken from {len(self.rows):,} steps{lone}"

    def spread_out(
        self, values: Float[Tensor, "row player *value"]
    ) -> Float[Tensor, "row feature *value"]:
        """Values for the live features, with zeros for the others."""
        shape = (len(values), len(self.subject.features), *values.shape[2:])
        return values.new_zeros(shape).index_copy_(1, self.live, values)
