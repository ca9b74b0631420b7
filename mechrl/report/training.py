"""The report of a monitored training run."""

from typing import Any

from mechrl.core.intervals import Estimate
from mechrl.report.page import Finding, Panel, Report
from mechrl.teams.roster import CRITIC
from mechrl.training.history import History
from mechrl.training.measurement import ALONE

MOST_FINDINGS = 6
ON_FIXED_STATES = (
    "Every step is measured on the same states, so a change is in the network and not in where it "
    "goes. A policy that has moved far from those states is seen off its own distribution. The "
    "intervals cover the choice of episodes, and not other training seeds."
)


def of_training(history: History) -> Report:
    """A monitor's history as findings and their evidence. `save` writes one offline HTML file."""
    if not isinstance(history, History):
        raise TypeError(f"This takes a monitor's history(), but got a {type(history).__name__}.")
    measures, panels = set(history.to_frame()["measure"]), []
    for wanted, panel in (
        (["probe"], _probes),
        (["drift", "dead", "dormant"], _layers),
        (["credit_share", "credit"], _credit),
    ):
        if present := [measure for measure in wanted if measure in measures]:
            panels.append(
                panel(history.select(measure=present), f"history.select(measure={present})")
            )
    span = f"{len(history.steps)}, from step {history.steps[0]:,} to {history.steps[-1]:,}"
    return Report(
        f"Training {history.settings['agent']}",
        panels,
        notes=[ON_FIXED_STATES],
        skipped=history.skipped,
        settings={**history.settings, "measurements": span},
    )


def _probes(history: History, code: str) -> Panel:
    table = history.emergence()
    last = _last(history).set_index(["agent", "site", "concept"])
    emerged = table[table["emerged"].notna()].drop_duplicates(["agent", "concept"])
    findings: list[Finding | str] = [
        Finding(
            f"{row.concept} emerged at {_place(row)} by step {row.emerged:,}: from then on it "
            "reads better than at the start and than in untrained copies.",
            {"last probe score": _estimate(last.loc[row.agent, row.site, row.concept])},
            {
                "first score": row.start,
                "untrained copies": row.untrained,
                "raw observation": row.observation,
                "shuffled episodes": row.shuffled,
            },
            code="print(history.emergence())",
            holds=True,
            spec=".2f",
        )
        for row in emerged.head(MOST_FINDINGS).itertuples()
    ]
    if len(emerged) > MOST_FINDINGS:
        findings.append(f"{len(emerged) - MOST_FINDINGS} more emerged, by less.")
    if others := [x for x in table["concept"].unique() if x not in set(emerged["concept"])]:
        named = ", ".join(others[:MOST_FINDINGS]) + (" and others" * (len(others) > MOST_FINDINGS))
        findings.append(
            f"No site ends surely above both its first score and untrained copies for {named}."
        )
    caption = (
        "Linear probes, scored on held-out episodes: 0 is chance and 1 is perfect. A concept that can "
        "be read need not be used."
    )
    return Panel("Concepts", findings, history, caption, code)


def _layers(history: History, code: str) -> Panel:
    last, findings = _last(history), list[Finding | str]()
    worst = {row.measure: row for row in last.sort_values("value").itertuples()}
    if row := worst.get("drift"):
        effects, controls = {"drift": _estimate(row)}, {"untrained copies": row.untrained}
        claim = f"The geometry that moved most is at {_place(row)}."
        findings.append(Finding(claim, effects, controls, code=f"print({code})", spec=".2f"))
    for measure in ("dead", "dormant"):
        if (row := worst.get(measure)) and row.value:
            findings.append(
                f"Up to {row.value:.0%} of a site's units end {measure}, at {_place(row)}, against "
                f"{row.untrained:.0%} in untrained copies."
            )
        elif row:
            findings.append(f"No unit ends {measure}.")
    caption = (
        "Drift is 1 minus the linear CKA with the first weights. A dead unit, or channel, is the same "
        "in every state. A dormant one's mean size is at most a tenth of its layer's."
    )
    return Panel("Drift and idle units", findings, history, caption, code)


def _credit(history: History, code: str) -> Panel:
    shares = _last(history).query("measure == 'credit_share'").dropna(subset="value")
    findings: list[Finding | str] = ["No teammate moves the critic's value."]
    if len(shares):
        top = shares.nlargest(MOST_FINDINGS, "value")
        findings[0] = Finding(
            "How much each teammate moves the critic's value, at the last step.",
            {f"share of {row.agent}": _estimate(row) for row in top.itertuples()},
            {f"share of {top['agent'].iloc[0]} in untrained copies": top["untrained"].iloc[0]},
            code=f"print({code})",
            spec=".2f",
        )
    caption = (
        "Shapley values of the critic, which may be wrong about the team. A share of their size says "
        "whose inputs vary the value, and not who helps."
    )
    return Panel("Teammates' credit", findings, history, caption, code)


def _last(history: History) -> Any:
    frame = history.to_frame()
    return frame[frame["step"] == frame["step"].max()]


def _estimate(row: Any) -> Estimate:
    return Estimate(float(row.value), float(row.low), float(row.high))


def _place(row: Any) -> str:
    return row.site if row.agent in (ALONE, CRITIC) else f"{row.site} of {row.agent}"
