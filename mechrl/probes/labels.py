"""Concept labels made ready for probing: their kind, their folds and their shuffled twin."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import NotApplicableError, UnknownNameError
from mechrl.rollouts.rollout import Rollout

Kind: TypeAlias = Literal["regression", "classes"]
Kinds: TypeAlias = Kind | Mapping[str, Kind] | None
ConceptChoice: TypeAlias = str | Sequence[str] | Mapping[str, Any] | None

# Integers with more distinct values than this are taken for a quantity, such as a position.
MOST_INFERRED_CLASSES, MOST_CLASSES = 10, 256


@dataclass(frozen=True, eq=False)
class Concept:
    """One label per sample: a number, or the index of one of `classes`. NaN where it is missing."""

    name: str
    values: Float[Tensor, " sample"]
    classes: list[Any] | None = None

    def why_unusable(self, episode: Int[Tensor, " sample"]) -> str | None:
        present = ~np.isnan(self.values.numpy())
        labelled, episodes = self.values.numpy()[present], episode.numpy()[present]
        if not len(labelled):
            return "it has no labels in these steps"
        if labelled.min() == labelled.max():
            return "it never changes"
        if episodes.min() == episodes.max():
            return (
                "it is labelled in one episode only, and a probe must be scored on other episodes "
                "than it was fitted to. Record more steps, or shorter episodes with max_steps="
            )
        return None

    def columns(self) -> Float[Tensor, "sample column"]:
        """The values as a column, or a one-hot column for each class but the first."""
        if self.classes is None:
            return self.values[:, None]
        one_hot = (self.values[:, None] == torch.arange(1, len(self.classes))).double()
        return one_hot.masked_fill(self.values.isnan()[:, None], torch.nan)


def read_concepts(
    rollout: Rollout, concepts: ConceptChoice, kind: Kinds = None, positions: Sequence[int] = ()
) -> tuple[list[Concept], dict[str, str]]:
    """The concepts to probe, and the reason for each of the rollout's own that cannot be.

    With `positions`, each label is a map of that shape. A concept that the caller named and that
    cannot be probed is an error.
    """
    names = [concepts] if isinstance(concepts, str) else concepts
    if names is None:
        given = {name: x for name, x in rollout.concepts.items() if (x.ndim > 2) == bool(positions)}
    else:
        given = (
            dict(names) if isinstance(names, Mapping) else {n: rollout.concepts[n] for n in names}
        )
    for name in kind.keys() - given.keys() if isinstance(kind, Mapping) else ():
        raise UnknownNameError("concept", name, given)
    episode = rollout.episode.repeat_interleave(torch.Size(positions).numel())
    usable, skipped = [], {}
    for name, labels in given.items():
        declared = kind.get(name) if isinstance(kind, Mapping) else kind
        for column_name, column in _columns(name, labels, len(rollout), tuple(positions)):
            concept = as_concept(column_name, column, declared)
            if (reason := concept.why_unusable(episode)) is None:
                usable.append(concept)
            else:
                skipped[concept.name] = reason
    if not usable or (skipped and names is not None):
        reasons = "; ".join(f"{name!r}: {reason}" for name, reason in list(skipped.items())[:3])
        raise NotApplicableError(
            f"Cannot probe {reasons or 'without concepts. Pass concepts={name: labels}'}."
        )
    return usable, skipped


def one_concept(
    rollout: Rollout, concept: Any, kind: Kind | None = None, positions: Sequence[int] = ()
) -> Concept:
    """A concept given by its name in the rollout, or by its labels."""
    found, _ = read_concepts(rollout, as_choice(concept), kind, positions)
    if len(found) > 1:
        raise ValueError(f"This takes one concept, with one label per step, but got {len(found)}.")
    return found[0]


def as_choice(concept: Any) -> ConceptChoice:
    """Bare labels get a name. A list of distinct strings is names, not a label for each step."""
    if hasattr(concept, "columns"):
        return dict(concept.items())
    is_names = isinstance(concept, list | tuple) and len(set(map(str, concept))) == len(concept)
    is_names = is_names and all(isinstance(name, str) for name in concept)
    return concept if is_names or isinstance(concept, str | Mapping) else {"concept": concept}


def as_concept(name: str, labels: np.ndarray, kind: Kind | None) -> Concept:
    if kind is not None and kind not in get_args(Kind):
        raise UnknownNameError("kind of concept", kind, get_args(Kind))
    missing = np.not_equal(labels, labels)
    if labels.dtype == object:
        missing |= np.equal(labels, np.array(None))
    present = np.array(labels[~missing].tolist()) if labels.dtype == object else labels[~missing]
    if present.dtype.kind == "f" and np.isinf(present).any():
        raise ValueError(f"{name!r} has infinite labels. Use NaN for a label that is missing.")
    values = np.full(len(labels), np.nan)
    if kind == "classes" or (kind is None and _looks_like_classes(present)):
        classes, values[~missing] = np.unique(present, return_inverse=True)
        if len(classes) > MOST_CLASSES:
            raise ValueError(
                f"{name!r} has {len(classes)} classes, and the limit is {MOST_CLASSES}."
            )
        return Concept(name, torch.from_numpy(values), classes.tolist())
    values[~missing] = present
    return Concept(name, torch.from_numpy(values))


def _looks_like_classes(labels: np.ndarray) -> bool:
    if labels.dtype.kind == "f":
        return not len(labels) or bool(((labels == labels.min()) | (labels == labels.max())).all())
    return labels.dtype.kind not in "iu" or len(np.unique(labels)) <= MOST_INFERRED_CLASSES


def _columns(
    name: str, labels: Any, steps: int, positions: tuple[int, ...]
) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(labels, Tensor):
        labels = (labels.double() if labels.is_floating_point() else labels).numpy(force=True)
    elif isinstance(labels, np.ma.MaskedArray):
        labels = np.array(labels.tolist(), dtype=object)
    elif hasattr(labels, "notna"):  # pandas has several spellings of a missing value.
        labels = labels.astype(object).where(labels.notna(), None)
    array = np.asarray(labels)
    if array.dtype.kind == "U" and not isinstance(labels, np.ndarray):
        array = np.array(labels, dtype=object)  # A NaN among strings must not become "nan".
    if array.shape == (steps, *positions) or (array.shape == (steps, 1) and not positions):
        yield name, array.reshape(-1)
    elif array.ndim == 2 and len(array) == steps and not positions:
        yield from ((f"{name}[{entry}]", column) for entry, column in enumerate(array.T))
    else:
        hint = " A map of labels needs read='position'." if array.ndim > 2 and not positions else ""
        raise ValueError(
            f"The labels for {name!r} have shape {array.shape}, but {(steps, *positions)} is needed: "
            f"one for each step of the rollout.{hint}"
        )


@dataclass(frozen=True, eq=False)
class Split:
    """Labelled samples dealt into folds by episode.

    `episode` numbers the samples' episodes from 0, and is -1 for samples that are left out. `donor`
    is the sample whose label each one gets in the shuffled control.
    """

    folds: list[Int[Tensor, " sample"]]
    episode: Int[Tensor, " sample"]
    donor: Int[Tensor, " sample"]

    @classmethod
    def of(cls, episode: Int[Tensor, " sample"], present: Tensor, folds: int, seed: int) -> "Split":
        """The control gives each episode another's labels, in their order.

        That keeps the labels' smoothness and their trend over an episode, which are what fool a
        probe, and breaks only their tie to what the agent saw.
        """
        samples = present.nonzero()[:, 0]
        _, index, lengths = episode[samples].unique(return_inverse=True, return_counts=True)
        ring = torch.randperm(len(lengths), generator=torch.Generator().manual_seed(seed))
        # Dealing the longest episodes first keeps the folds about equal.
        fold_of = torch.empty_like(ring)
        fold_of[ring[lengths[ring].argsort(descending=True, stable=True)]] = (
            torch.arange(len(ring)) % folds
        )
        donor_of = torch.empty_like(ring).index_copy_(0, ring, ring.roll(1))

        grouped, order = index.sort(stable=True)
        starts = lengths.cumsum(0) - lengths
        place, other = torch.arange(len(order)) - starts[grouped], donor_of[grouped]
        donor, numbered = torch.arange(len(episode)), torch.full_like(episode, -1)
        donor[samples[order]] = samples[order[starts[other] + place % lengths[other]]]
        numbered[samples] = index
        dealt = [samples[fold_of[index] == fold] for fold in range(min(folds, len(lengths)))]
        return cls(dealt, numbered, donor)

    @property
    def episodes(self) -> int:
        return int(self.episode.max()) + 1


def by_missingness(concepts: Sequence[Concept]) -> list[list[Concept]]:
    """Concepts that are labelled at the same samples, and so can share a pass over them."""
    groups: dict[bytes, list[Concept]] = {}
    for concept in concepts:
        groups.setdefault(concept.values.isnan().numpy().tobytes(), []).append(concept)
    return list(groups.values())
