"""Bar, waterfall and board charts of Shapley values."""

import math

import altair as alt
import numpy as np
import pandas as pd

from mechrl.core.charts import CONTROL, FINDING, SECOND, signed_scale
from mechrl.shapley.explanation import Action, Explanation

MOST_BARS, WIDTH, CELL = 16, 380, 52
# As on the board's scale: orange raises, and blue lowers.
EFFECTS = alt.Scale(domain=["raises", "lowers", "neither"], range=[SECOND, FINDING, CONTROL])


def importance(result: Explanation, action: Action) -> alt.TopLevelMixin:
    table = result.importance(action)
    rows = alt.Chart(table[:MOST_BARS]).encode(alt.Y("feature:N", title=None, sort=None))
    layers = rows.mark_bar(color=FINDING).encode(
        alt.X("importance:Q", title="Mean absolute Shapley value")
    )
    if table["low"].notna().any():
        layers += rows.mark_rule().encode(x="low:Q", x2="high:Q")
    more = f", the largest {MOST_BARS} of {len(table)} features" if len(table) > MOST_BARS else ""
    if "control" in table:
        layers += alt.Chart(table[:1]).mark_rule(strokeDash=[4, 3]).encode(x="control:Q")
        more += "; dashed: a feature of noise"
    title = _title(result, None, action, f"{len(result):,} states{more}")
    return layers.properties(width=WIDTH, height=alt.Step(22), title=title)


def bars(result: Explanation, state: int, action: Action) -> alt.TopLevelMixin:
    table = _largest(_one_state(result, state, action))
    rows = alt.Chart(table).encode(alt.Y("label:N", title=None, sort=None))
    layers = rows.mark_bar().encode(alt.X("value:Q", title="Shapley value"), _effect())
    if result.errors is not None:
        layers += rows.mark_rule().encode(x="low:Q", x2="high:Q")
    return layers.properties(width=WIDTH, height=alt.Step(22), title=_title(result, state, action))


def waterfall(result: Explanation, state: int, action: Action) -> alt.TopLevelMixin:
    table = _largest(_one_state(result, state, action))[["label", "value", "effect"]]
    empty, actual, rest = (
        float(result.pick(x, action)[state])
        for x in (result.empty, result.actual, result.unexplained)
    )
    if abs(rest) > 1e-6 * max(abs(actual), abs(empty), 1):
        table.loc[len(table)] = "unexplained", rest, "neither"
    table["end"] = empty + table["value"].cumsum()
    table["start"] = table["end"] - table["value"]
    table["right"] = table[["start", "end"]].max(axis=1)
    table["text"] = [f"{value:+.3g}" for value in table["value"]]
    rows = alt.Chart(table).encode(alt.Y("label:N", title=None, sort=None))
    scale = alt.Scale(zero=False, padding=44)
    axis = alt.X("start:Q", title=f"From {empty:.3g} with no feature to {actual:.3g}", scale=scale)
    ends = alt.Chart(pd.DataFrame({"start": [empty, actual]}))
    layers = (
        rows.mark_bar().encode(axis, _effect(), x2="end:Q")
        + ends.mark_rule(color=CONTROL, strokeDash=[3, 3]).encode(axis)
        + rows.mark_text(align="left", dx=4).encode(x="right:Q", text="text:N")
    )
    return layers.properties(width=WIDTH, height=alt.Step(24), title=_title(result, state, action))


def board(
    result: Explanation, state: int, action: Action, shape: tuple[int, int] | None
) -> alt.TopLevelMixin:
    table = _one_state(result, state, action)
    shape = shape or result.settings["board"] or (1, len(table))
    if len(shape) != 2 or math.prod(shape) != len(table):
        raise ValueError(f"shape= is the rows and columns of {len(table)} features, not {shape}.")
    table["row"], table["column"] = np.indices(shape).reshape(2, -1)
    limit = float(table["value"].abs().max())
    table["ink"] = np.where(table["value"].abs() > 0.7 * limit, "white", "black")
    # A column is named by what its features' names end with, as "peg1" for "guess2_peg1".
    names = np.reshape([name.rpartition("_")[2] for name in result.features], shape)
    is_named = (names == names[0]).all() and len(set(names[0])) == shape[1]
    if shape[0] == 1 or is_named:
        table["column"] = result.features if shape[0] == 1 else names.ravel()
    cells = alt.Chart(table).encode(
        alt.X("column:N", title=None, sort=None, axis=alt.Axis(labelAngle=0, orient="top")),
        alt.Y("row:O", axis=None),
    )
    layers = cells.mark_rect(stroke="white", strokeWidth=2).encode(
        alt.Color("value:Q", title="Shapley value", scale=signed_scale(limit))
    ) + cells.mark_text(fontSize=13).encode(alt.Color("ink:N", scale=None), text="shown:N")
    sizes = {"width": alt.Step(CELL), "height": alt.Step(CELL * 0.75)}
    return layers.resolve_scale(color="independent").properties(
        title=_title(result, state, action), **sizes
    )


def _one_state(result: Explanation, state: int, action: Action) -> pd.DataFrame:
    if not -len(result) <= state < len(result):
        raise ValueError(f"There are {len(result)} explained state(s), and none numbered {state}.")
    values, margins = result.pick(result.values, action)[state].numpy(), result.margins
    margin = 0 if margins is None else result.pick(margins, action)[state].numpy()
    shown = ["" if math.isnan(x) else f"{x:.3g}" for x in result.shown[state].tolist()]
    labels = [
        f"{name} = {x}" if x else name for name, x in zip(result.features, shown, strict=True)
    ]
    columns = {"value": values, "low": values - margin, "high": values + margin}
    return pd.DataFrame({"label": labels, "shown": shown} | columns)


def _largest(table: pd.DataFrame) -> pd.DataFrame:
    """The features by size, with the smallest summed into one."""
    table = table.sort_values("value", key=abs, ascending=False, kind="stable", ignore_index=True)
    kept = min(max(int((table["value"] != 0).sum()), 1), MOST_BARS - 1)
    if len(table) > kept + 1:
        rest = {"label": f"{len(table) - kept} others", "value": table["value"][kept:].sum()}
        table = pd.concat([table[:kept], pd.DataFrame([rest])], ignore_index=True)
    return table.assign(effect=np.where(table["value"] > 0, "raises", "lowers"))


def _effect() -> alt.Color:
    return alt.Color("effect:N", scale=EFFECTS, legend=None)


def _title(result: Explanation, state: int | None, action: Action, where: str = "") -> alt.Title:
    kind, what = result.settings["kind"], ""
    if result.actions and action is None and state is None and result.settings["choices"]:
        has_parts = len(result.actions) > result.settings["choices"]
        what = ": the likeliest action" + " of the first part" * has_parts
    elif result.actions:
        what = f": {result.actions[result.action_index(action)[state or 0]]}"
    lines = [f"{result.settings['method'].capitalize()} values, {where or f'state {state}'}"]
    if result.check is not None:
        lines.append(f"Held-out error: {result.check.relative.mean:.0%} of that of answering zero")
    return alt.Title(kind.capitalize() + what, subtitle=lines, anchor="start")
