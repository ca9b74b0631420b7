"""Which labelled concept a feature follows, and whether one of the site's own units does as well."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import NotApplicableError
from mechrl.core.inputs import as_tensor
from mechrl.core.intervals import jackknife
from mechrl.core.result import Result
from mechrl.engine.correlation import correlation, products
from mechrl.rollouts.rollout import Rollout
from mechrl.sae.dictionary import Dictionary
from mechrl.sae.firing import peaks
from mechrl.sae.ranges import Correlations, Range
from mechrl.sae.samples import Samples, permutation

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

Concepts = Sequence[str] | Mapping[str, Any] | None

# Intervals leave out one group of episodes at a time.
MOST_GROUPS = 50


@dataclass(frozen=True, eq=False, repr=False)
class Matches(Result):
    """Features paired with concepts on half of the episodes, and scored on the other half.

    `sums` give three correlations for each pair: the feature's with the `label`; that of the best
    `unit` with the same label; and that of the best unit of all with any range of the concept.
    """

    feature: Int[Tensor, " pair"]
    concept: list[str]
    label: list[str]
    unit: list[str]
    sums: Float[Tensor, "group pair 3 6"]

    @property
    def values(self) -> Float[Tensor, " pair"]:
        """Each feature's correlation with its label, on episodes that did not choose it."""
        return correlation(self.sums.sum(0))[:, 0]

    def to_frame(self) -> "pd.DataFrame":
        """`lead` is over the better of the two units. Its interval holds for all rows together."""
        import pandas as pd

        def lead(sums: Tensor) -> Tensor:
            r = correlation(sums)
            return r[..., 0] - r[..., 1:].amax(-1)

        r, low, high = (x.numpy() for x in jackknife(self.sums, correlation))
        ahead = (x.numpy() for x in jackknife(self.sums, lead, tests=len(self.feature)))
        return pd.DataFrame(
            {"feature": self.feature.numpy(), "concept": self.concept, "label": self.label}
            | {"r": r[:, 0], "low": low[:, 0], "high": high[:, 0]}
            | {"unit": self.unit, "unit_r": r[:, 1], "any_unit_r": r[:, 2]}
            | dict(zip(("lead", "lead_low", "lead_high"), ahead, strict=True))
        )

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.sae.charts import matches_chart

        return matches_chart(self)


@torch.no_grad()
def match(
    sae: Dictionary,
    rollout: Rollout,
    concepts: Concepts = None,
    *,
    features: Sequence[int] | None = None,
    seed: int = 0,
) -> Matches:
    """The feature that best follows each concept, beside the site's best units.

    A feature is correlated with the concept itself and with being in each range of it, since most
    features fire over a part of a concept's values. At a feature map it counts by its strongest
    position, and a unit is a channel at one position or at its highest or lowest.

    `concepts` are names, or a number for each step by name; by default, the rollout's. With
    `features`, it finds the best concept for each of those, and not the reverse.
    """
    data, labels = Samples.read_by(sae, rollout), _labels(rollout, concepts)
    chosen = torch.tensor(
        [sae.checked(x) for x in (range(len(sae)) if features is None else features)]
    )
    ids, episode = rollout.episode.unique(return_inverse=True)
    if len(ids) < 2:
        raise NotApplicableError(
            "Concepts are matched on some episodes and scored on others, but there is only one. "
            "Record more, as with record(max_steps=...)."
        )
    place = permutation(len(ids), seed)[episode] - len(ids) // 2
    fitted, tested = (place < 0).nonzero()[:, 0], (place >= 0).nonzero()[:, 0]
    found = Correlations(labels)
    for steps, columns in _columns(sae, data, chosen, fitted):
        found.add(steps, columns)
    pairs = _pairs(found, len(chosen), by_feature=features is not None)
    sums = torch.zeros(min(len(ids) - len(ids) // 2, MOST_GROUPS), 3 * len(pairs), 6).double()
    ranges = [each for pair in pairs for each in pair]
    for steps, columns in _columns(sae, data, chosen, tested):
        x = columns[:, [each.column for each in ranges]]
        y = torch.stack([each.of(labels[each.concept][steps]) for each in ranges], dim=1)
        sums.index_add_(0, place[steps] % len(sums), products(x, y))
    return Matches(
        chosen[[pair.feature.column for pair in pairs]],
        [pair.feature.concept for pair in pairs],
        [str(pair.feature) for pair in pairs],
        [_unit_name(data, pair.unit.column - len(chosen)) for pair in pairs],
        sums.unflatten(1, (-1, 3)),
        settings={"dictionary": repr(sae), "seed": seed},
    )


class _Pair(NamedTuple):
    feature: Range
    unit: Range
    any_unit: Range


def _pairs(found: Correlations, count: int, by_feature: bool) -> list[_Pair]:
    """The first `count` columns are features, and the others units."""
    best: dict[str | int, tuple[float, _Pair]] = {}
    for concept in found.labels:
        r = found.of(concept)
        strength, units = r.abs(), r[:, count:].abs()

        def at(row: int, column: int, concept: str = concept, r: Tensor = r) -> Range:
            return found.range(concept, row, column, bool(r[row, column] < 0))

        row, column = divmod(int(units.argmax()), units.shape[1])
        any_unit, (scores, rows) = at(row, count + column), strength[:, :count].max(0)
        for column in range(count) if by_feature else [int(scores.argmax())]:
            key, row, score = column if by_feature else concept, int(rows[column]), scores[column]
            if key not in best or score > best[key][0]:
                unit = at(row, count + int(units[row].argmax()))
                best[key] = float(score), _Pair(at(row, column), unit, any_unit)
    return [pair for _, pair in best.values()]


def _columns(
    sae: Dictionary, data: Samples, chosen: Tensor, steps: Tensor
) -> Iterator[tuple[Tensor, Float[Tensor, "step column"]]]:
    """The chosen features and then the units, at the given steps."""
    each = data.source.positions.numel()
    for span, batch, features, _ in peaks(sae, data.part(steps), chosen):
        units = batch.x.view(-1, each, data.source.width)
        # A feature can fire on a unit's negative side, so a unit gets its lowest position too.
        strongest = [units.amax(1), units.amin(1)] if each > 1 else []
        yield steps[span], torch.cat([features, units.flatten(1), *strongest], dim=1).double()


def _unit_name(data: Samples, column: int) -> str:
    positions = data.source.positions
    position, channel = divmod(column, data.source.width)
    if not positions or position >= positions.numel():
        return f"{data.source.site}[{channel}]"
    at = [int(x) for x in torch.unravel_index(torch.tensor(position), positions)]
    at.insert(data.source.axis or 0, channel)
    return f"{data.source.site}{at}"


def _labels(rollout: Rollout, concepts: Concepts) -> dict[str, Float[Tensor, " step"]]:
    if concepts is None:
        given = {name: x for name, x in rollout.concepts.items() if x.ndim == 1}
    elif isinstance(concepts, Mapping):
        given = {name: as_tensor(x).cpu() for name, x in concepts.items()}
    else:
        names = [concepts] if isinstance(concepts, str) else concepts
        given = {name: rollout.concepts[name] for name in names}
    for name, x in given.items():
        if x.shape != (len(rollout),):
            raise ValueError(
                f"The concept {name!r} needs one number for each of the {len(rollout)} steps, but has "
                f"shape {tuple(x.shape)}."
            )
    labels = {
        name: x.double().nan_to_num(torch.nan, torch.nan, torch.nan) for name, x in given.items()
    }
    varying = {name: x for name, x in labels.items() if len(x[~x.isnan()].unique()) > 1}
    if not varying:
        raise NotApplicableError("No concept varies in this rollout. Pass some with concepts=.")
    return varying
