"""Which channels drive the agent's actions, and how few of them make a circuit."""

from collections.abc import Iterator
from functools import partial

from mechrl.core.errors import NotApplicableError
from mechrl.report.page import Panel
from mechrl.report.study import Study
from mechrl.report.tracing import MECHRL, Figure, Traced, estimate, finding, panel


def channels(study: Study) -> Iterator[Panel]:
    sites = study.agent.actual.sites
    # A feature map has few channels, and each does a lot.
    maps = [site for site in study.acting_sites if len(sites[site]) == 3]
    site = study.site or (maps or study.acting_sites)[-1]
    # Channels that were picked on the pairs that measure them would look stronger than they are.
    picking = _sweep(study, [site], study.seed + 1).actual
    total = picking.values[site].shape[1]
    chosen = picking.top(site, max(total // 8, 1))
    if not chosen:
        raise NotApplicableError(f"Patching {site} does not change the action.")
    study.channels = site, chosen
    yield _patching(_sweep(study, study.acting_sites, study.seed), site, chosen)


def knockout(study: Study) -> Iterator[Panel]:
    if study.channels is None:
        raise NotApplicableError("Patching picked no channels.")
    site, chosen = study.channels
    given = (study.agent, study.rollout, site, chosen, study.env)
    trial = MECHRL.patching.knockout(*given, **study.play).named("trial")
    _, own, random = trial.actual.arms
    verdict = "needs" if trial.actual.matters else "is not shown to need"
    found = finding(
        f"It {verdict} those channels more than others: this is how holding them at their mean "
        "changes the return.",
        {"Those channels": trial.change(own)},
        {"Random channels": trial.change(random)},
        trial.actual.matters,
        "+.3g",
    )
    caption = (
        f"The same seeds, intact and with {len(chosen)} channels of {site} held at their mean."
    )
    yield panel("Whether it needs them", [found], trial, caption)


def _sweep(study: Study, sites: list[str], seed: int) -> Traced:
    pairs = MECHRL.patching.pairs_by_action(study.rollout, study.budget.states, seed=seed)
    clean, corrupt = pairs.unpacked("clean", "corrupt")
    return MECHRL.patching.sweep(study.agent, clean, corrupt, sites=sites).named("effects")


def _patching(effects: Traced, site: str, chosen: list[int]) -> Panel:
    values = effects.values[site].named("values")
    pairs, total = values.actual.shape
    own = _numbers(effects.share(values[:, chosen].sum(1)).named("own"))
    typical = _numbers(effects.share(values.mean(1).mul(len(chosen))).named("typical"))
    found = finding(
        f"Patched one at a time, {len(chosen)} of the {total} channels of layer {site} add up to this "
        "share of what turns one action into another.",
        {"The strongest": own},
        {"Average ones": typical},
        estimate(own).low > estimate(typical).high,
        ".0%",
    )
    caption = (
        f"{pairs} pairs of similar states in which the agent acts differently. Each cell takes one "
        "channel from the other state, and shows how far that moves the agent toward the other "
        f"action. The strongest of {site} were picked on other pairs: {', '.join(map(str, chosen))}."
    )
    return panel("Which channels drive its actions", [found], effects, caption)


def _numbers(share: Traced) -> Figure:
    return share[0].item(), share[1].item(), share[2].item()


def circuit(study: Study) -> Iterator[Panel]:
    if all(study.agent.actual.sites.info(site).kind == "input" for site in study.acting_sites):
        raise NotApplicableError("The agent has no hidden layer.")
    rows = study.spread(2 * study.budget.states)  # Half of them are held out.
    options = {"sites": study.acting_sites, "by": "node", "seed": study.seed}
    find = partial(MECHRL.patching.find_circuit, study.agent, rows, **options)
    try:
        study.circuit = find().named("circuit")
    except NotApplicableError:  # Whole-number observations have no line to integrate along.
        study.circuit = find(method="attribution").named("circuit")
    own, random = study.circuit.faithfulness, study.circuit.random_faithfulness
    size, total = study.circuit.actual.size, study.circuit.actual.sizes[-1]
    found = finding(
        f"A circuit of {size:,} of {total:,} channels restores this much of the policy on "
        "held-out states, with all others held at their mean.",
        {"The circuit": own},
        {"Random circuits": random},
        own.actual.low > random.actual.high,
        ".0%",
    )
    caption = (
        f"The channels of {', '.join(study.acting_sites)}, ranked by attribution on some episodes, "
        "and the fewest that restore 90% of the policy there. The curve is from the other episodes. "
        "It is about single steps: a circuit that is faithful here may still play badly."
    )
    yield panel("Its circuit", [found], study.circuit, caption)


def circuit_in_play(study: Study) -> Iterator[Panel]:
    if study.circuit is None:
        raise NotApplicableError("No circuit was found.")
    given = (study.agent, study.circuit, study.env)
    trial = MECHRL.patching.play_circuit(*given, **study.play).named("trial")
    _, own, random, uniform = trial.actual.arms
    verdict = "plays better" if trial.actual.matters else "is not shown to play better"
    found = finding(
        f"That circuit alone {verdict} than both random circuits and random actions: this is how "
        "each changes the return.",
        {"The circuit": trial.change(own)},
        {"Random circuits": trial.change(random), "Random actions": trial.change(uniform)},
        trial.actual.matters,
        "+.3g",
    )
    caption = (
        "The same seeds: intact, with each kind of circuit, and with uniformly random actions."
    )
    yield panel("Whether the circuit can play", [found], trial, caption)
