"""What the agent represents, whether it uses that, and where its decision forms."""

from collections.abc import Iterator, Sequence

from mechrl.core.errors import NotApplicableError
from mechrl.report.page import Finding, Panel
from mechrl.report.study import Study
from mechrl.report.tracing import MECHRL, Traced, finding, interval, panel
from mechrl.rollouts.concepts import KNOWN_ONLY_AFTERWARDS

MOST_FEATURES, MOST_ERASED, MAP_POINTS, MOST_NAMED = 256, 2, 1000, 4


def scores(study: Study) -> Iterator[Panel]:
    options = {"max_features": MOST_FEATURES, "seed": study.seed}
    fitted = MECHRL.probes.fit(study.rollout, **options).named("scores")
    study.scores = fitted.actual
    study.skipped |= {f"Probing {name}": f"{why}." for name, why in fitted.actual.skipped.items()}
    caption = (
        "Linear probes, scored on held-out episodes: 0 is chance and 1 is perfect. A concept that "
        "untrained copies show as well was not put there by training, and one that can be read need "
        f"not be used. A wide site is read through {MOST_FEATURES} principal components, "
        "and a concept with more than two values is read as an amount."
    )
    yield panel("What it represents", [_best_probe(fitted)], fitted, caption)


def _best_probe(fitted: Traced) -> Finding:
    table = fitted.to_frame()
    frame = table.actual
    learned = frame[frame["learned"]].sort_values("gain", ascending=False)
    ranked = frame.sort_values(["decodable", "score"], ascending=False)
    at = (learned if len(learned) else ranked).index[0]
    concept, site = frame.loc[at, ["concept", "site"]]
    taught, readable = (
        x["concept"].unique().tolist() for x in (learned, ranked[ranked["decodable"]])
    )
    claim = (
        f"No probe surely beats chance and shuffled episodes. The best reads {concept} in {site}."
    )
    if taught:
        claim = f"Training made {concept} easier to read in layer {site}."
        claim += f" So too {_listed(taught[1:])}." if taught[1:] else ""
        if others := [name for name in readable if name not in taught]:
            claim += (
                f" Readable, but not surely more so than in untrained copies: {_listed(others)}."
            )
    elif readable:
        claim = (
            f"Training is not shown to have made any concept easier to read. A probe reads "
            f"{_listed(readable)}; the best is {concept} in layer {site}."
        )
    row = table.set_index(["site", "concept"]).loc[site, concept].named("row")
    controls = {"Untrained": "untrained", "Raw observation": "observation", "Shuffled": "shuffled"}
    by_label = {label: row[column] for label, column in controls.items()}
    return finding(claim, {"Probe's score": interval(row, "score")}, by_label, taught, ".2f")


def erasure(study: Study) -> Iterator[Panel]:
    site = study.last_site
    for concept in best_read(study)[:MOST_ERASED]:
        given = (study.agent, study.rollout, site, concept, study.env)
        trial = MECHRL.probes.amnesic(*given, **study.play).named("trial")
        _, erased, same_rank, same_size = trial.actual.arms
        verdict = "uses" if trial.actual.matters else "is not shown to use"
        found = finding(
            f"It {verdict} {concept} in layer {site}: this is how erasing it there changes the return.",
            {"Erased": trial.change(erased)},
            {"Random subspace": trial.change(same_rank), "Same size": trial.change(same_size)},
            trial.actual.matters,
            "+.3g",
        )
        caption = (
            "The same seeds: intact, with the concept erased by LEACE, with a random subspace of the "
            "same rank erased, and with a change of the erasure's size along that subspace."
        )
        yield panel(f"Whether it uses {concept}", [found], trial, caption)


def lens(study: Study) -> Iterator[Panel]:
    options = {"max_features": MOST_FEATURES, "seed": study.seed}
    lenses = MECHRL.probes.tuned_lens(study.rollout, study.acting_sites, **options).named("lens")
    table = lenses.to_frame().set_index("site").named("table")
    effects, controls = (
        {name: interval(table.loc[name], "explained", "explained_") for name in names}
        for names in (lenses.actual.sites, lenses.actual.controls)
    )
    claim = "A linear map recovers this much of the decision from each layer."
    caption = "A tuned lens at each layer, scored on held-out episodes beside a constant guess."
    found = finding(claim, effects, controls, spec=".0%")
    yield panel("Where the decision forms", [found], lenses, caption)


def state_map(study: Study) -> Iterator[Panel]:
    site = study.last_site
    states = MECHRL.probes.state_map(study.rollout, site, points=MAP_POINTS, seed=study.seed)
    caption = f"States on the first two principal components of {site}, coloured by action."
    yield panel("A map of its states", [], states, caption)


def best_read(study: Study) -> list[str]:
    """The user's concept, or those that can be measured in play, by their score at the last site."""
    if study.concept:
        return [study.concept]
    fitted = study.scores
    if fitted is None or {*fitted.concepts} <= {*KNOWN_ONLY_AFTERWARDS}:
        raise NotApplicableError(
            "This environment has no concepts to work with. Give it a concept_labels() method that "
            "returns a dict of numbers."
        )
    order = fitted.values[fitted.sites.index(study.last_site)].argsort(descending=True)
    return [fitted.concepts[i] for i in order if fitted.concepts[i] not in KNOWN_ONLY_AFTERWARDS]


def _listed(names: Sequence[str]) -> str:
    if len(names) > MOST_NAMED + 1:
        names = [*names[:MOST_NAMED], f"{len(names) - MOST_NAMED} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
