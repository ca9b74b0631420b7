"""The result of every Shapley method, and the check that a fitted explainer carries."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.errors import UnknownNameError
from mechrl.core.files import Stored
from mechrl.core.intervals import Estimate, grouped_mean, jackknife, sum_by
from mechrl.core.result import Result
from mechrl.engine.coalitions import margins
from mechrl.shapley.subject import Rows, Subject

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd
    import shap

Action = int | str | None
# An explainer whose error is a larger share of that of answering zero has explained little.
MOST_TRUSTED_ERROR = 0.5


@dataclass(frozen=True, eq=False, repr=False)
class HeldOutCheck(Stored):
    """A fitted explainer against sampled values: mean squares, for each state that was checked.

    `errors` are of the difference between the two. `zeros` are of the sampled values, which is the
    error of answering zero, and `noises` of their standard errors, which even a perfect explainer
    would score. `unseen` is the share of these states that training never saw, and `relies_on` what
    the sampled values rest on. For outcomes, `return_error` is the root mean squared error of the
    learned return, `full`.
    """

    errors: Float[Tensor, " state"]
    zeros: Float[Tensor, " state"]
    noises: Float[Tensor, " state"]
    episode: Int[Tensor, " state"]
    unseen: float
    relies_on: tuple[str, ...]
    return_error: float | None = None

    @property
    def error(self) -> float:
        """The mean squared error."""
        return float(self.errors.mean())

    @property
    def relative(self) -> Estimate:
        """The error as a share of the error of answering zero, with its interval by episode."""
        sums = sum_by(torch.stack([self.errors, self.zeros], dim=1), self.episode)
        share, low, high = jackknife(sums, lambda each: each[..., 0] / each[..., 1])
        return Estimate(float(share), float(low.clamp_min(0)), float(high))

    @property
    def noise(self) -> float:
        """The sampled values' own noise, as a share of the error of answering zero."""
        return float(self.noises.sum() / self.zeros.sum())

    @property
    def failed(self) -> bool:
        """Whether the explainer is not shown to be much better than answering zero."""
        return bool(self.zeros.any()) and self.relative.mean > MOST_TRUSTED_ERROR

    def __repr__(self) -> str:
        share, low, high = self.relative
        verdict = "Do not rely on this explainer. " * self.failed
        interval = "" if math.isnan(high) else f" (95% interval {low:.1%} to {high:.1%})"
        against = (
            f"{share:.1%}{interval} of the error of answering zero. Noise in the sampled values "
            f"accounts for about {self.noise:.1%}"
            if self.zeros.any()
            else "where every sampled value is zero"
        )
        if self.return_error is not None:
            against += f". The learned return, `full`, is off by about {self.return_error:.2g}"
        return (
            f"{verdict}Against sampled values on {len(self.errors)} held-out states, "
            f"{self.unseen:.0%} of them unseen in training, the mean squared error is "
            f"{self.error:.2g}: {against}. The check relies on {'; '.join(self.relies_on)}."
        )


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Result):
    """Each feature's Shapley value in each state. A state's values add up to `full - empty`.

    Behaviour has an action axis. `settings["relies_on"]` lists what the numbers rest on.

    `full` and `empty` are the worths of seeing every feature and none. `actual` is the agent's own
    output, which differs from `full` where the features do not tell all that it sees. `errors` are
    standard errors, where anything was sampled. `shown` has each feature's value, or NaN for a
    group, and `weights` each state's share of the steady state, if the rows do not stand for that
    themselves.

    Amortised values have their explainer's `check`. Where neighbours stand in for matches,
    `control` is the value that an added feature of pure noise gets, in 64 of the states, and NaN in
    the rest.
    """

    values: Float[Tensor, "state feature *action"]
    errors: Float[Tensor, "state feature *action"] | None
    full: Float[Tensor, "state *action"]
    empty: Float[Tensor, "state *action"]
    actual: Float[Tensor, "state *action"]
    features: tuple[str, ...]
    actions: tuple[str, ...]
    shown: Float[Tensor, "state feature"]
    weights: Float[Tensor, " state"] | None = None
    episode: Int[Tensor, " state"] | None = None
    step: Int[Tensor, " state"] | None = None
    check: HeldOutCheck | None = None
    control: Float[Tensor, "state *action"] | None = None

    def __len__(self) -> int:
        return len(self.values)

    @property
    def margins(self) -> Float[Tensor, "state feature *action"] | None:
        """Half the width of each 95% interval, where anything was sampled."""
        return None if self.errors is None else margins(self.errors, self.settings["samples"])

    @property
    def unexplained(self) -> Float[Tensor, "state *action"]:
        """How far each state's sum is from the agent's output less the baseline."""
        return self.actual - self.empty - self.values.sum(1)

    def action_index(self, action: Action = None) -> Int[Tensor, " state"]:
        """An action's number in each state. None is the likeliest, and of several parts the first."""
        if action is not None and not self.actions:
            raise ValueError(f"Only behaviour has actions, and this is {self.settings['kind']}.")
        if action is None and self.actions and self.settings["choices"]:
            return self.actual[:, : self.settings["choices"]].argmax(1)
        if action not in (None, *self.actions, *range(len(self.actions))):
            raise UnknownNameError("action", action, self.actions, "Its number works too.")
        number = self.actions.index(action) if isinstance(action, str) else action or 0
        return torch.full((len(self),), number)

    def pick(self, values: Tensor, action: Action = None) -> Tensor:
        """`values`, `errors`, `full` or `empty` for one action in each state; see `action_index`."""
        index = self.action_index(action)
        return values[torch.arange(len(self)), ..., index] if self.actions else values

    def importance(self, action: Action = None) -> "pd.DataFrame":
        """Each feature's mean absolute value, largest first, with an interval by episode."""
        import pandas as pd

        sizes = self.pick(self.values, action).abs()
        mean = sizes.mean(0) if self.weights is None else self.weights @ sizes / self.weights.sum()
        low = high = mean * math.nan
        if self.episode is not None:
            mean, low, high = grouped_mean(sizes, self.episode)
        columns = {"importance": mean, "low": low.clamp_min(0), "high": high}
        if self.control is not None:
            columns["control"] = self.pick(self.control, action).abs().nanmean().expand_as(mean)
        table = pd.DataFrame(
            {"feature": self.features} | {k: x.numpy() for k, x in columns.items()}
        )
        return table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)

    def to_frame(self) -> "pd.DataFrame":
        """One line for each state, feature and action."""
        import pandas as pd

        state, feature, *action = np.indices(self.values.shape).reshape(self.values.ndim, -1)
        when = {"episode": self.episode, "step": self.step}
        columns = {"state": state} | {k: x.numpy()[state] for k, x in when.items() if x is not None}
        columns["feature"] = np.array(self.features, dtype=object)[feature]
        columns["feature_value"] = self.shown.numpy()[state, feature]
        if action:
            columns["action"] = np.array(self.actions, dtype=object)[action[0]]
        found = {"value": self.values, "error": self.errors}
        return pd.DataFrame(
            columns | {k: x.numpy().ravel() for k, x in found.items() if x is not None}
        )

    def plot(self, action: Action = None) -> "alt.TopLevelMixin":
        """Bars of each feature's importance, or of its signed value if there is only one state."""
        from mechrl.shapley import charts

        return charts.bars(self, 0, action) if len(self) == 1 else charts.importance(self, action)

    def bars(self, state: int = 0, action: Action = None) -> "alt.TopLevelMixin":
        """One state's values, with their intervals."""
        from mechrl.shapley import charts

        return charts.bars(self, state, action)

    def waterfall(self, state: int = 0, action: Action = None) -> "alt.TopLevelMixin":
        """The way from seeing no feature to the agent's output, in one state."""
        from mechrl.shapley import charts

        return charts.waterfall(self, state, action)

    def board(
        self, state: int = 0, action: Action = None, shape: tuple[int, int] | None = None
    ) -> "alt.TopLevelMixin":
        """One state's features in rows and columns, coloured by their values."""
        from mechrl.shapley import charts

        return charts.board(self, state, action, shape)

    def to_shap(self) -> "shap.Explanation":
        """The same values for shap's plots. Behaviour has an output for each action."""
        import shap

        return shap.Explanation(
            self.values.numpy(),
            base_values=self.empty.numpy(),
            data=self.shown.numpy(),
            feature_names=list(self.features),
            output_names=list(self.actions) or None,
            error_std=None if self.errors is None else self.errors.numpy(),
        )

    @property
    def unexplained_share(self) -> float:
        """The squared size of `unexplained`, as a share of that of `actual - empty`."""
        missed = self.unexplained.square().sum()
        return float(missed / (self.actual - self.empty).square().sum()) if missed > 1e-12 else 0.0

    @property
    def notes(self) -> list[str]:
        """What a reader must know before trusting the numbers."""
        notes = [f"They rely on {'; '.join(self.settings['relies_on'])}."]
        if not self.values.any():
            notes.append("Every value is zero: hiding features changes nothing in these states.")
        elif self.control is not None:
            notes.append("The control is the importance that an added feature of pure noise gets.")
        if self.unexplained_share > 1e-6:
            notes.append(
                f"The features leave {self.unexplained_share:.0%} of the output's squared distance "
                "from the baseline unexplained."
            )
        return notes if self.check is None else [*notes, repr(self.check)]

    def __repr__(self) -> str:
        table = self.importance().dropna(axis=1, how="all")
        text = table.to_string(index=False, max_rows=40, float_format="{:.3g}".format)
        title = f"{self.settings['method'].capitalize()} Shapley values of {self.settings['kind']}"
        return "\n".join([f"{title} in {len(self):,} state(s)", text, *self.notes])


def explanation(
    subject: Subject,
    rows: Rows,
    values: Float[Tensor, "state feature value"],
    full: Float[Tensor, "state value"],
    empty: Float[Tensor, "state value"],
    errors: Float[Tensor, "state feature value"] | None,
    settings: Mapping[str, Any],
    actual: Float[Tensor, "state value"] | None = None,
    check: HeldOutCheck | None = None,
) -> Explanation:
    features, actions = subject.features, subject.features.actions
    if actual is None:
        is_full = subject.kind == "outcome" or (subject.complete and not subject.agent.edits)
        actual = full if is_full else subject.quantity(rows.source)
    if len(actions) != subject.width or len(set(actions)) != len(actions):
        actions = _numbered_actions(subject.width, subject.choices or subject.width)
    if subject.kind != "behaviour":
        actions, parts = (), (values, errors, full, empty, actual)
        values, errors, full, empty, actual = tree.take(parts, (..., 0))
    about = subject.settings | {"board": features.board} | dict(settings)
    shown = features.shown(subject.entries(rows.keys))
    rest = (features.names, actions, shown, rows.weights, rows.episode, rows.step, check)
    return Explanation(values, errors, full, empty, actual, *rest, settings=about)


def _numbered_actions(width: int, choices: int) -> tuple[str, ...]:
    if width == choices:
        return tuple(f"action {number}" for number in range(width))
    return tuple(f"part {n // choices}, action {n % choices}" for n in range(width))
