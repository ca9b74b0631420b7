"""Finding groups within a team, from a mixer's weights or from the teammates' latents."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.errors import DivergedError, NotApplicableError, require_positive
from mechrl.core.inputs import Inputs, as_tensor
from mechrl.core.result import Result
from mechrl.engine.blocks import run_in_blocks
from mechrl.teams.absence import flags
from mechrl.teams.members import dead_in
from mechrl.teams.team import Team, require_team

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

# Kaufman and Rousseeuw's bound for "no substantial structure".
LEAST_SILHOUETTE, MOST_GROUPS, MOST_STATES, FEWEST_FOR_ALIGNMENT = 0.25, 12, 512, 8


@dataclass(frozen=True, eq=False, repr=False)
class Subteams(Result):
    """Each teammate's group in each window of time. Groups are numbered by their first members.

    `silhouette` runs from 0, where the best split is no better than none, to 1. Without `window=`
    there is one window, and its `episode` and `step` are None.
    """

    names: Sequence[str]
    values: Int[Tensor, "window teammate"]
    silhouette: Float[Tensor, " window"]
    episode: Int[Tensor, " window"] | None
    step: Int[Tensor, " window"] | None

    def groups(self, window: int = 0) -> list[list[str]]:
        """The teammates' names, group by group, in one window."""
        labels = self.values[window].tolist()
        pairs = list(zip(self.names, labels, strict=True))
        return [[name for name, own in pairs if own == label] for label in sorted(set(labels))]

    @property
    def together(self) -> Float[Tensor, "teammate other"]:
        """The share of the windows in which two teammates are in one group."""
        return (self.values[:, :, None] == self.values[:, None]).float().mean(0)

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        windows, count = self.values.shape
        each = {"window": torch.arange(windows), "episode": self.episode, "step": self.step}
        return pd.DataFrame(
            {n: x.repeat_interleave(count).numpy() for n, x in each.items() if x is not None}
            | {"teammate": list(self.names) * windows, "group": self.values.flatten().numpy()}
            | {"silhouette": self.silhouette.repeat_interleave(count).numpy()}
        )

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.teams.structure.charts import groups_chart

        return groups_chart(self)


def mixer_groups(
    source: Any,
    obs: Any = None,
    *,
    state: Any = None,
    count: int | None = None,
    window: int | None = None,
) -> Subteams:
    """Group the teammates that feed the same units of a QMIX mixer, by NMF of its weights |W1(s)|.

    `source` is a Team, with `rollout[rows]` as `obs`, or the weights alone, [state, teammate,
    embed]. `count` fixes the number of groups; by default the silhouette decides, and may find just
    one. `window` groups again for every so many steps of each episode, and short windows also split
    by chance.
    """
    if obs is None:
        weights = as_tensor(source).detach() if hasattr(source, "shape") else None
        if weights is None or weights.ndim != 3 or (weights < 0).any():
            raise ValueError(
                "Pass a Team and its rollout, or a mixer's weights after their absolute value, of "
                "shape [state, teammate, embed]."
            )
        names, alive = [str(number) for number in range(weights.shape[1])], None
    else:
        weights, names = require_team(source).mixing_weights(obs, state=state), list(source.scored)
        alive = _all_alive(source, source.inputs(obs, state))
    method = "NMF of the mixer's weights"
    return _by_window(names, weights, obs, alive, count, window, _factorised, method)


def latent_groups(
    team: Team,
    obs: Any,
    site: str,
    *,
    state: Any = None,
    count: int | None = None,
    window: int | None = None,
) -> Subteams:
    """Group the teammates whose activations at their own `site` are alike at the same moments.

    Teammates that share weights are compared unit by unit. Otherwise their units do not correspond,
    and they are compared by CKA, which leaves out windows of under 8 steps. `count` and `window`
    are as in `mixer_groups`.
    """
    names = list(require_team(team).scored)
    sites = [team.site(name, site) for name in names]
    inputs = team.inputs(obs, state)
    cache = run_in_blocks(team, inputs, sites).cache or {}
    own = [cache[each].reshape(len(cache[each]), -1).float() for each in sites]
    widest = max(x.shape[1] for x in own)
    latents = torch.stack([torch.nn.functional.pad(x, (0, widest - x.shape[1])) for x in own], 1)
    is_shared = len({team[name].network.step.fingerprint() for name in names}) == 1
    cluster, how = (_by_distance, "distance") if is_shared else (_by_alignment, "CKA")
    alive, method = _all_alive(team, inputs), f"Clusters at {site}, by {how}"
    return _by_window(names, latents, obs, alive, count, window, cluster, method)


def _all_alive(team: Team, inputs: Inputs) -> Bool[Tensor, " row"] | None:
    """The dead all see zeros, and would pass for a sub-team."""
    dead = dead_in(inputs.obs, team.names)
    return None if dead is None else ~dead[:, flags(team, team.scored)].any(1).cpu()


def _by_window(
    names: list[str],
    features: Float[Tensor, "row teammate feature"],
    obs: Any,
    alive: Bool[Tensor, " row"] | None,
    count: int | None,
    window: int | None,
    cluster: Any,
    method: str,
) -> Subteams:
    require_positive(count=count, window=window)
    if len(names) < 3 or (count or 0) > len(names):
        raise NotApplicableError(
            f"Groups need at least 3 teammates, and one for each group, but there are {len(names)}."
        )
    if not features.isfinite().all():
        raise DivergedError("The weights or activations to be grouped hold NaN or infinity.")
    rows = torch.arange(len(features)) if alive is None else alive.nonzero()[:, 0]
    if not len(rows):
        raise NotApplicableError("Groups need states in which every teammate is alive.")
    spans, episode, step = [rows], None, None
    if window is not None:
        episodes = obs.episode[rows] if hasattr(obs, "episode") else torch.zeros_like(rows)
        starts = (obs.step[rows] if hasattr(obs, "step") else rows) // window * window
        places, which = torch.stack([episodes, starts], 1).unique(dim=0, return_inverse=True)
        spans = list(rows[which.argsort(stable=True)].split(which.bincount().tolist()))
        episode, step = places.T
    # A window that is too short to judge, as an episode's last may be, is no evidence of one group.
    kept = [
        len(rows) >= (FEWEST_FOR_ALIGNMENT if cluster is _by_alignment else 1) for rows in spans
    ]
    if not any(kept):
        raise NotApplicableError(
            f"Teammates with weights of their own are compared over at least {FEWEST_FOR_ALIGNMENT} "
            "steps. Give more rows, or a longer window=."
        )
    episode, step = tree.take((episode, step), kept)
    found = [cluster(features[_thinned(x)].cpu().double(), count) for x in compress(spans, kept)]
    labels, scores = zip(*found, strict=True)
    numbered = [[list(dict.fromkeys(each)).index(x) for x in each] for each in labels]
    settings = {"method": method, "count": count, "window": window}
    return Subteams(
        names, torch.tensor(numbered), torch.tensor(scores), episode, step, settings=settings
    )


def _thinned(rows: Int[Tensor, " row"]) -> Int[Tensor, " kept"]:
    return rows[torch.linspace(0, len(rows) - 1, min(len(rows), MOST_STATES)).long()]


def _factorised(weights: Tensor, count: int | None) -> tuple[list[int], float]:
    """Rows are scaled to one length, so that a teammate with small weights counts as much."""
    from sklearn.decomposition import NMF
    from sklearn.exceptions import ConvergenceWarning

    rows = torch.nn.functional.normalize(weights.transpose(0, 1).flatten(1), dim=1)
    distances = (1 - rows @ rows.T).clamp_min(0)
    labels, score = _linked(distances, count)
    if len(set(labels)) == 1:
        return labels, score
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model = NMF(len(set(labels)), init="nndsvda", max_iter=300, random_state=0)
        loadings = model.fit_transform(rows.numpy())
    labels = (loadings * np.linalg.norm(model.components_, axis=1)).argmax(1).tolist()
    return labels, _silhouette(distances, labels)


def _by_distance(latents: Tensor, count: int | None) -> tuple[list[int], float]:
    rows = latents.transpose(0, 1).flatten(1)
    return _linked(torch.cdist(rows, rows), count)


def _by_alignment(latents: Tensor, count: int | None) -> tuple[list[int], float]:
    centred = (latents - latents.mean(0)).transpose(0, 1)
    kernels = torch.nn.functional.normalize((centred @ centred.mT).flatten(1), dim=1)
    return _linked((1 - kernels @ kernels.T).clamp_min(0), count)


def _linked(distances: Tensor, count: int | None) -> tuple[list[int], float]:
    """Average linkage, cut where the silhouette is best."""
    from scipy.cluster.hierarchy import cut_tree, linkage

    size = len(distances)
    distances[distances < 1e-6] = 0  # Rounding must not pass for structure.
    merges = linkage(distances[tuple(torch.triu_indices(size, size, 1))].numpy(), "average")
    counts = [count] if count else range(2, min(size, MOST_GROUPS + 1))
    splits = cut_tree(merges).T[[size - each for each in counts]].tolist()
    score, labels = max((_silhouette(distances, each), each) for each in splits)
    return labels if count or score >= LEAST_SILHOUETTE else [0] * size, score


def _silhouette(distances: Tensor, labels: list[int]) -> float:
    """As in scikit-learn, whose checks take many times as long as a team's few sums."""
    if len(set(labels)) == 1:
        return 0.0
    is_in = np.equal.outer(labels, np.unique(labels))
    sums, sizes = distances.fill_diagonal_(0).numpy() @ is_in, is_in.sum(0)
    others = is_in @ sizes - 1
    within, beyond = sums[is_in] / others.clip(1), np.where(is_in, np.inf, sums / sizes).min(1)
    scores = (beyond - within) / np.maximum(within, beyond).clip(1e-300)
    return float((scores * (others > 0)).mean())
