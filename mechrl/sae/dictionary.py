"""A dictionary of features at a site, whichever way it was learned."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Literal, TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from mechrl.core.detour import Detour
from mechrl.core.direction import Direction
from mechrl.core.edits import Splice, When
from mechrl.core.files import PathLike, Stored
from mechrl.core.inputs import as_tensor
from mechrl.core.sites import Site, SiteInfo
from mechrl.sae.layout import SiteLayout

Activation: TypeAlias = Literal["topk", "jumprelu", "relu", "linear", "nonnegative"]

NONNEGATIVE_STEPS = 100
_TENSORS = ("W_enc", "b_enc", "W_dec", "b_dec", "threshold")


@dataclass(frozen=True, eq=False, repr=False)
class Dictionary(Stored):
    """A sparse autoencoder, a transcoder, or a PCA or NMF baseline. It works on raw activations.

    It reads the `source` site and writes the `target`, which differ only in a transcoder. The weights
    are laid out as in SAELens; if it is `centred`, `b_dec` is taken off the input first. `spread` is
    the target vectors' root-mean-square distance from their mean.
    """

    activation: Activation
    W_enc: Float[Tensor, "entry feature"]
    b_enc: Float[Tensor, " feature"]
    W_dec: Float[Tensor, "feature target_entry"]
    b_dec: Float[Tensor, " target_entry"]
    source: SiteLayout
    target: SiteLayout
    is_transcoder: bool = False
    centred: bool = False
    k: int | None = None
    threshold: Float[Tensor, " feature"] | None = None
    spread: float = 1.0
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.W_dec)

    def __repr__(self) -> str:
        sites = [self.source.site, self.target.site][: 1 + self.is_transcoder]
        place = f" at {' -> '.join(map(repr, sites))}" if all(sites) else ""
        kind = self.settings.get("kind", self.activation)
        return f"Dictionary({kind}, {len(self):,} features of {self.source.width:,} entries{place})"

    def __call__(self, x: Any) -> Tensor:
        """The reconstruction."""
        return self.decode(self.encode(x))

    def encode(self, x: Any) -> Tensor:
        """The features of rows of the site, in place of its channels; or of vectors `[..., entry]`."""
        x = as_tensor(x)
        if x.shape[1:] == self.source.shape:
            return self._features.rows(self.encode_vectors(self.source.vectors(x)))
        _require_width("encode", x, self.source)
        return self.encode_vectors(x)

    def decode(self, features: Any) -> Tensor:
        """The activations that features stand for, in the shape that `encode` was given."""
        features = as_tensor(features)
        if features.shape[1:] == self._features.shape:
            return self.target.rows(self.decode_vectors(self._features.vectors(features)))
        _require_width("decode", features, self._features)
        return self.decode_vectors(features)

    def encode_vectors(self, x: Float[Tensor, "*sample entry"]) -> Float[Tensor, "*sample feature"]:
        """`encode` for vectors, whatever the site's shape."""
        x = x.to(self.W_enc.dtype)
        x = x - self.b_dec.to(x) if self.centred else x
        scores = x @ self.W_enc.to(x) + self.b_enc.to(x)
        if self.activation == "nonnegative":
            return _nonnegative_least_squares(scores, self.W_dec.to(x))
        if self.activation == "linear":
            return scores
        # Multiplying by a mask lets a NaN through, where selecting by one would hide it.
        if self.k is not None:
            strongest = scores.topk(self.k, sorted=False).indices
            return scores.relu() * torch.zeros_like(scores).scatter(-1, strongest, 1.0)
        if self.threshold is not None:
            return scores.relu() * (scores > self.threshold.to(x))
        return scores.relu()

    def decode_vectors(
        self, features: Float[Tensor, "*sample feature"]
    ) -> Float[Tensor, "*sample target_entry"]:
        """`decode` for vectors, whatever the site's shape."""
        features = features.to(self.W_dec.dtype)
        return functional.linear(features, self.W_dec.to(features).T, self.b_dec.to(features))

    def direction(self, feature: int) -> Direction:
        """What a feature writes. At a feature map or tokens, it has one entry per channel."""
        vector = self.W_dec[self.checked(feature)]
        shaped = vector.view(self.target.shape) if self.target.axis is None else vector
        return Direction.along(self._sites()[1], shaped, self.spread)

    def feature(self, feature: int) -> Site:
        """One feature, at all positions, as a site of an agent into which this is spliced."""
        ahead = [slice(None)] * (self._features.axis or 0)
        index = (*ahead, self.checked(feature)) if ahead else self.checked(feature)
        return Site(f"{self._sites()[1]}.features", index)

    def splice(
        self,
        site: str | None = None,
        *,
        error: bool = False,
        carry: bool = False,
        when: When = None,
        name: str | None = None,
    ) -> Splice:
        """An edit that replaces the site with its reconstruction, and adds two sites to the agent.

        They are `"<site>.features"` and `"<site>.error"`. Edits at the site itself come after them.

        `site` defaults to where the dictionary was trained, and `name` takes its place in the new
        sites' names. `error` adds back what the features miss, which leaves the agent as it was. At
        a recurrent layer, `carry` writes the reconstruction into memory too.
        """
        if self.settings.get("pooled"):
            raise ValueError(
                "This dictionary was trained on a pooled recording, which no site of the agent holds. "
                "Record the site without pool=, and train again."
            )
        code = self if site is None else self.at(site)
        source, target = code._sites()
        detour = Detour(name or target, code, source, target)
        return Splice(detour, error=error, carry=carry, when=when)

    def at(self, site: str, target: str | None = None) -> "Dictionary":
        """The same weights, for the site of this name. A transcoder needs its target's too."""
        if self.is_transcoder != (target is not None):
            raise ValueError(
                "A transcoder takes two sites, as in sae.at(site, target); others, one."
            )
        source, written = replace(self.source, site=site), replace(self.target, site=target or site)
        return replace(self, source=source, target=written)

    def to(self, device: torch.device | str) -> "Dictionary":
        """The dictionary with its weights on `device`."""
        moved: dict[str, Any] = {name: x.to(device) for name, x in self.tensors().items()}
        return replace(self, **moved)

    def tensors(self) -> dict[str, Tensor]:
        """The weights, by SAELens's names."""
        return {name: x for name in _TENSORS if (x := getattr(self, name)) is not None}

    def save_saelens(self, folder: PathLike) -> None:
        """Write a folder that SAELens's `SAE.load_from_disk` and `mechrl.sae.load` both read."""
        from mechrl.sae.saelens import save

        save(self, folder)

    def checked(self, feature: int) -> int:
        """A feature's number, or an error if there is no such feature."""
        feature = feature.item() if isinstance(feature, Tensor) else feature
        if not isinstance(feature, Integral) or not 0 <= feature < len(self):
            raise ValueError(
                f"The features are numbered 0 to {len(self) - 1}, but got {feature!r}."
            )
        return int(feature)

    def between(self, source: SiteInfo, target: SiteInfo) -> "Dictionary":
        """The dictionary for rows of these sites, or an error if they do not fit."""
        read, written = (
            layout.found_at(info.name, info.shape, info.channel_axis)
            for layout, info in ((self.source, source), (self.target, target))
        )
        if read.positions != written.positions:
            raise ValueError(f"{source.name!r} and {target.name!r} do not have the same positions.")
        return replace(self, source=read, target=written)

    @property
    def row_of_features(self) -> tuple[torch.Size, int]:
        """The shape of one step's features, and the axis that runs over them."""
        return torch.Size(self._features.shape), self._features.axis or 0

    @property
    def _features(self) -> SiteLayout:
        return self.source.holding(len(self))

    def _sites(self) -> tuple[str, str]:
        if self.source.site is None or self.target.site is None:
            raise ValueError(
                "This dictionary does not know which site it belongs to. Name it with sae.at(site)."
            )
        return self.source.site, self.target.site


def _require_width(job: str, given: Tensor, layout: SiteLayout) -> None:
    if given.shape[-1:] != (layout.width,):
        rows = f", or rows of shape {layout.shape}" if len(layout.shape) > 1 else ""
        raise ValueError(
            f"{job} takes vectors of {layout.width} entries{rows}, but got shape {tuple(given.shape)}."
        )


def _nonnegative_least_squares(
    projections: Float[Tensor, "*sample feature"], basis: Float[Tensor, "feature entry"]
) -> Float[Tensor, "*sample feature"]:
    """Projected gradient descent with Nesterov's momentum, for a fixed number of steps."""
    overlap = basis @ basis.T
    rate = 1 / overlap.sum(1).max()  # No eigenvalue of a non-negative matrix is larger.
    found = ahead = (projections * rate).relu()
    for step in range(NONNEGATIVE_STEPS):
        before, found = found, (ahead + (projections - ahead @ overlap) * rate).relu()
        ahead = found + (found - before) * (step / (step + 3))
    return found
