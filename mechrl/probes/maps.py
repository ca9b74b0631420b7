"""A two-dimensional map of the states at a site."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import targets
from mechrl.core.errors import NotApplicableError, UnknownNameError, require_positive
from mechrl.core.result import Result
from mechrl.engine.moments import Moments, mean_and_spread
from mechrl.probes.features import Features, Read, narrowed
from mechrl.probes.labels import Concept, Kind, as_concept
from mechrl.probes.states import whole_steps
from mechrl.rollouts.rollout import Rollout

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

Method: TypeAlias = Literal["pca", "tsne"]

# A site wider than this is first sketched down to its leading components.
EXACT_WIDTH, SKETCH_WIDTH = 1024, 128
TSNE_COMPONENTS, PERPLEXITY = 50, 30
PLAY_COLOURS = ("action", "value", "reward", "episode", "step")


@dataclass(frozen=True, eq=False, repr=False)
class StateMap(Result):
    """A point for each of the rollout's `rows`. `colour` is a number or an index into `classes`.

    `variance` is each axis's share of the site's variance, and None for t-SNE.
    """

    values: Float[Tensor, "point 2"]
    rows: Int[Tensor, " point"]
    episode: Int[Tensor, " point"]
    step: Int[Tensor, " point"]
    colour: Float[Tensor, " point"]
    classes: Sequence[Any] | None
    variance: Sequence[float] | None

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        columns = {"row": self.rows, "episode": self.episode, "step": self.step}
        columns |= {"x": self.values[:, 0], "y": self.values[:, 1], "colour": self.colour}
        frame = pd.DataFrame({name: column.numpy() for name, column in columns.items()})
        if self.classes is None:
            return frame
        return frame.assign(colour=frame["colour"].map(dict(enumerate(self.classes))))

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.probes.representation_charts import map_chart

        return map_chart(self.to_frame(), self.settings, self.variance, self.classes is not None)


def state_map(
    rollout: Rollout,
    site: str,
    colour: Any = "action",
    *,
    method: Method = "pca",
    kind: Kind | None = None,
    read: Read = "flat",
    points: int = 3000,
    seed: int = 0,
) -> StateMap:
    """Lay the states out in two dimensions. It suggests what to probe for, and tests nothing.

    `colour` is a concept's name, "action", "value", "reward", "episode", "step", or a label for each
    step. A cluster that is one episode is no finding, so look at "episode" too. `kind` is "classes"
    or "regression", where the colour's is not the one that `fit` infers.

    The `method` "pca" is fitted to all steps; "tsne" keeps neighbours, and not distances or sizes.
    Only `points` steps are shown, drawn at random.
    """
    require_positive(points=points)
    if method not in get_args(Method):
        raise UnknownNameError("way to map states", method, get_args(Method))
    features, concept = whole_steps(rollout, site, read), _colour(rollout, colour, kind)
    order = torch.randperm(len(rollout), generator=torch.Generator().manual_seed(seed))
    rows = order[:points].sort().values
    if min(features.width, len(rows) - 1) < 2:
        raise NotApplicableError(
            f"A map needs 2 features and 3 points, but got {features.width} and {len(rows)}."
        )
    coordinates, shares = _principal_components(features, rows, seed)
    options = {"site": site, "colour": concept.name, "method": method, "probe_seed": seed}
    return StateMap(
        coordinates[:, :2] if method == "pca" else _tsne(coordinates, seed),
        rows,
        rollout.episode[rows],
        rollout.step[rows],
        concept.values[rows],
        concept.classes,
        shares[:2].tolist() if method == "pca" else None,
        settings={**rollout.settings, **options},
    )


def _colour(rollout: Rollout, colour: Any, kind: Kind | None) -> Concept:
    name, labels = (colour, None) if isinstance(colour, str) else ("label", colour)
    if labels is None and name in rollout.concepts:
        labels = rollout.concepts[name]
    elif labels is None and name not in PLAY_COLOURS:
        raise UnknownNameError("colour", name, [*PLAY_COLOURS, *rollout.concepts])
    elif labels is None and name == "value":
        labels = targets.value(rollout.outputs)
    elif labels is None:
        labels = rollout.read({"action": "actions", "reward": "rewards"}.get(name, name))
        is_choice = name in ("action", "episode") and not labels.is_floating_point()
        kind = kind or ("classes" if is_choice and len(labels.unique()) <= 20 else None)
    array = labels.numpy(force=True) if isinstance(labels, Tensor) else np.asarray(labels)
    if array.shape not in ((len(rollout),), (len(rollout), 1)):
        raise ValueError(
            f"A colour is one label for each of the {len(rollout)} steps, but {name!r} has shape "
            f"{array.shape}. Pass one column, such as rollout.actions[:, 0]."
        )
    return as_concept(name, array.reshape(-1), kind)


@torch.no_grad()
def _principal_components(
    source: Features, rows: Int[Tensor, " point"], seed: int
) -> tuple[Float[Tensor, "point component"], Float[Tensor, " component"]]:
    """The coordinates of `rows`, and each component's share of the variance."""
    _, spread = mean_and_spread(x for _, x in source.batches())
    source.require_finite(torch.tensor(spread))
    if spread == 0:
        raise NotApplicableError(f"{source.name!r} never changes, so there is nothing to map.")
    features = narrowed(source, SKETCH_WIDTH if source.width > EXACT_WIDTH else None, seed)
    moments = Moments.of((x, x[:, :0]) for _, x in features.batches())
    variances, axes = torch.linalg.eigh(moments.x_scatter() / moments.count)
    axes = axes.flip(1)[:, :TSNE_COMPONENTS]
    # An axis's sign is arbitrary, so fix it by its largest weight.
    axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    coordinates = [(x - moments.x_mean) @ axes for _, x in features.batches(rows)]
    return torch.cat(coordinates), variances.flip(0).clamp_min(0) / spread**2


def _tsne(coordinates: Float[Tensor, "point component"], seed: int) -> Float[Tensor, "point 2"]:
    from sklearn.manifold import TSNE

    tsne = TSNE(perplexity=min(PERPLEXITY, (len(coordinates) - 1) / 3), random_state=seed)
    return torch.from_numpy(tsne.fit_transform(coordinates.numpy())).double()
