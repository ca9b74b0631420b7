"""Interventions: functions of a site's tensor, with a say in when they act and what they leave."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool, Shaped
from torch import Tensor

from mechrl.core import tree
from mechrl.core.detour import Detour
from mechrl.core.direction import Direction
from mechrl.core.inputs import Context, as_tensor, wants_second_argument
from mechrl.core.sites import Site, SiteInfo, as_site

Rows: TypeAlias = Shaped[Tensor, "batch *site"]


@dataclass(frozen=True, eq=False)
class Condition:
    """A `when` that tests a site's unedited activations, as a probe does: `test(x) -> [batch]`."""

    site: str | Site
    test: Callable[[Rows], Any]


When: TypeAlias = range | Condition | Callable[[Any], Any] | None


class Edit:
    """Replace a site's tensor with `fn(x)`, or with `fn(x, context)` if `fn` needs two arguments.

    `fn` gets a copy, which it may change in place and not return. Engines repeat and skip rows, so
    `fn` must treat all rows alike or look them up through `context.rows`.

    At a recurrent layer the edit changes this step's readout and leaves memory as it would have
    been; `carry=True` writes it into memory too. `when` limits the edit to a range of steps, to the
    rows where a function of the observation is true, or to those that meet a `Condition`.
    """

    def __init__(
        self, site: str | Site, fn: Callable[..., Any], *, carry: bool = False, when: When = None
    ) -> None:
        if not callable(fn):
            raise TypeError(f"An Edit takes a function, but got {type(fn).__name__}. See Patch.")
        if not (when is None or isinstance(when, range | Condition) or callable(when)):
            raise TypeError(f"when= is a range, a function or a Condition, but got {when!r}.")
        self.site, self.fn, self.carry, self.when = as_site(site), fn, carry, when
        self._wants_context = wants_second_argument(fn)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.site)!r}, carry={self.carry})"

    def check(self, info: SiteInfo) -> None:
        """Raise now if the edit cannot fit the site."""
        self.site.part_shape(info.shape)

    def apply(self, rows: Rows, info: SiteInfo, context: Context) -> Rows:
        """The whole site with the edit made in every row. It shares no memory with anything."""
        part = self.site.select(rows)
        edited = self._transform(part, info, replace(context, name=info.name))
        if not isinstance(edited, Tensor) or edited.shape != part.shape:
            raise ValueError(
                f"The edit at {self.site} must return a tensor of shape {tuple(part.shape)}, but "
                f"returned {tuple(edited.shape) if isinstance(edited, Tensor) else edited!r}."
            )
        edited = edited.to(rows) if rows.is_floating_point() else edited.to(rows.device)
        if self.site.index is None:
            return edited
        whole = rows.to(edited.dtype).flatten(1).clone()
        whole[:, self.site.entries(info.shape).to(rows.device)] = edited
        return whole.view(rows.shape)

    def _transform(self, part: Rows, info: SiteInfo, context: Context) -> Any:
        copy = part.clone()
        edited = self.fn(copy, context) if self._wants_context else self.fn(copy)
        if edited is None or edited is copy:
            return copy
        if not isinstance(edited, Tensor) or edited.shape != copy.shape:
            return edited
        # An in-place ReLU downstream would overwrite a tensor that the user still holds, and a
        # view() there needs the site's own memory layout.
        return torch.empty_like(copy, dtype=edited.dtype).copy_(edited)

    def active(self, context: Context) -> Bool[Tensor, " batch"]:
        """The rows in which `when` holds."""
        when = self.when
        if when is None:
            return torch.ones_like(context.rows, dtype=torch.bool)
        if isinstance(when, range):
            holds = [step in when for step in context.step.tolist()]
        elif isinstance(when, Condition):
            site = as_site(when.site)
            (whole,) = tree.leaves(context.read_unedited((site.name,)).cache)
            holds = when.test(site.select(whole[context.rows]))
        else:
            holds = when(context.obs)
        active = as_tensor(holds)
        if active.dtype != torch.bool or active.shape != context.rows.shape:
            raise ValueError(
                f"when= must give one boolean for each of the {len(context.rows)} rows, but gave "
                f"{active.dtype} of shape {tuple(active.shape)}."
            )
        return active.to(context.rows.device)


class _ValueEdit(Edit):
    """An edit that combines the site with fixed values, laid over a row by `_fit`."""

    def __init__(self, site: str | Site, values: Any, carry: bool, when: When) -> None:
        super().__init__(site, lambda rows: rows, carry=carry, when=when)
        self.values = as_tensor(values)

    def check(self, info: SiteInfo) -> None:
        self._fit(info)

    def _fit(self, info: SiteInfo) -> Tensor:
        values, part = self.values, self.site.part_shape(info.shape)
        if values.shape == (1, *part):
            return values[0]
        if (
            values.ndim == 1
            and len(info.shape) > 1
            and len(values) == info.shape[info.channel_axis]
        ):
            # Plain broadcasting would lay one value per channel along a feature map's columns.
            shape = [-1 if axis == info.channel_axis else 1 for axis in range(len(info.shape))]
            values = values if values.shape == part else values.view(shape)
        if values.ndim == 0 or _broadcasts(values.shape, part):
            return values
        if _broadcasts(values.shape, info.shape):
            return self.site.select(values.expand(1, *info.shape))[0]
        raise ValueError(
            f"{type(self).__name__} at {self.site} needs values of shape {tuple(part)}, or one per "
            f"channel of the whole site, but got shape {tuple(self.values.shape)}."
        )


def _broadcasts(shape: torch.Size, onto: torch.Size) -> bool:
    return len(shape) == len(onto) and all(a in (1, b) for a, b in zip(shape, onto, strict=True))


class Steer(_ValueEdit):
    """Add `strength` times a vector: `Steer(site, vector)` or `Steer(direction)`.

    A Direction's strength is in units of its site's spread; a bare tensor is added as it is.
    """

    def __init__(
        self,
        site: str | Site | Direction,
        vector: Any = None,
        strength: float = 1.0,
        *,
        carry: bool = False,
        when: When = None,
    ) -> None:
        if isinstance(site, Direction):
            if vector is not None:
                raise TypeError("Steer(direction) takes its strength by name: strength=2.0.")
            site, vector = site.site, site
        if vector is None:
            raise TypeError("Steer needs a vector or a Direction to add.")
        if isinstance(vector, Direction):
            vector = vector.vector * vector.spread
        super().__init__(site, as_tensor(vector) * strength, carry, when)
        self._offsets: dict[tuple[Any, ...], Tensor] = {}

    def apply(self, rows: Rows, info: SiteInfo, context: Context) -> Rows:
        if self.site.index is not None or self.values.requires_grad or not rows.is_floating_point():
            return super().apply(rows, info, context)
        # The usual case is one addition. On a single row, the general checks would outweigh it.
        key = (info.shape, info.channel_axis, rows.device, rows.dtype)
        if key not in self._offsets:
            self._offsets[key] = self._fit(info).to(rows)
        return rows + self._offsets[key]

    def _transform(self, part: Rows, info: SiteInfo, context: Context) -> Rows:
        offset = self._fit(info)
        return part + offset.to(
            part.device, part.dtype if part.is_floating_point() else torch.float
        )


class Ablate(_ValueEdit):
    """Hold a site at `value`: a number, one per channel, or a whole row such as its mean."""

    def __init__(
        self, site: str | Site, value: Any = 0.0, *, carry: bool = False, when: When = None
    ) -> None:
        super().__init__(site, value, carry, when)

    def _transform(self, part: Rows, info: SiteInfo, context: Context) -> Rows:
        return _like(self._fit(info).expand(part.shape), part)


class Patch(Edit):
    """Replace a site with activations from another run: a cache, or a tensor with a batch axis.

    The source has one row, for any batch, or a row for each row of the batch. For a narrowed site
    it may hold the whole site or just that part.
    """

    def __init__(
        self, site: str | Site, source: Any, *, carry: bool = False, when: When = None
    ) -> None:
        super().__init__(site, lambda rows: rows, carry=carry, when=when)
        self.source = as_tensor(source[self.site.name] if isinstance(source, Mapping) else source)

    def check(self, info: SiteInfo) -> None:
        self._source_rows(info)

    def _source_rows(self, info: SiteInfo) -> Rows:
        source, part = self.source, self.site.part_shape(info.shape)
        if source.shape == part:
            return source[None]
        if source.shape[1:] == info.shape:
            return self.site.select(source)
        if source.shape[1:] == part:
            return source
        raise ValueError(
            f"Patch at {self.site} needs rows of shape {tuple(part)}, but got a source of shape "
            f"{tuple(source.shape)}."
        )

    def _transform(self, part: Rows, info: SiteInfo, context: Context) -> Rows:
        source = self._source_rows(info)
        if len(source) == 1:
            return _like(source.expand(part.shape), part)
        if context.source.episode is not None or len(source) != len(context.source):
            raise ValueError(
                f"Patch at {self.site} holds {len(source)} rows, so it needs a batch of as many. "
                "To patch any batch, or to play, give it one row."
            )
        return _like(source[context.rows.to(source.device)], part)


class Splice(Ablate):
    """Route a site through a dictionary, whose features and error become sites of the agent.

    Made by `sae.splice()`. With the `error` kept the agent is unchanged; without it, this edit
    holds the error at zero.
    """

    def __init__(self, detour: Detour, *, error: bool, carry: bool, when: When) -> None:
        super().__init__(detour.names.error, carry=carry, when=when)
        self.detour, self.keeps_error = detour, error

    def __repr__(self) -> str:
        return f"Splice({self.detour.target!r}, error={self.keeps_error}, carry={self.carry})"


def _like(values: Tensor, part: Tensor) -> Tensor:
    """A copy on the site's device and in its dtype, unless that would round pixels' values."""
    exact = part.is_floating_point() or bool((values == values.to(part.dtype)).all())
    copy = torch.empty_like(part, dtype=part.dtype if exact else torch.float)
    return copy.copy_(values)
