"""The report's panels on a sparse autoencoder: whether the agent plays through it, and its features."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from markupsafe import Markup
from PIL import Image

from mechrl import sae
from mechrl.core.agent import Agent
from mechrl.report.page import Panel, keywords, render
from mechrl.report.timeline import action_names, data_uri
from mechrl.rollouts.environments import EnvSource
from mechrl.sae import Card, Cards, Fidelity
from mechrl.sae.charts import summary

if TYPE_CHECKING:
    from mechrl.report.study import Study

SAMPLES, MOST_FEATURES, CARDS, ENTRIES_SHOWN = 200_000, 1024, 36, 4


def dictionary(study: "Study") -> Iterator[Panel]:
    agent, rollout, site = study.agent, study.rollout, study.site or study.policy_sites[-1]
    info = agent.sites.info(site)
    features = min(8 * (info.shape[info.channel_axis] if info.shape else 1), MOST_FEATURES)
    learned = sae.train(rollout, site, features=features, samples=SAMPLES, seed=study.seed)
    code = f"{site!r}, features={features}, samples={SAMPLES}, seed={study.seed}"
    played = sae.evaluate(learned, rollout, study.env, **study.play)
    yield fidelity(played, f"sae = mechrl.sae.train(rollout, {code})", study.play)
    actions = names_of_actions(agent, study.env)
    cards = sae.cards(learned, rollout, CARDS, actions=actions, seed=study.seed)
    yield browser(cards, study.timeline.steps)


def names_of_actions(agent: Agent, env: EnvSource) -> list[str] | None:
    scores = agent.run(agent.network.example).scores
    return None if scores is None or scores.ndim != 2 else action_names(agent, env, scores.shape[1])


def fidelity(found: Fidelity, made_by: str, play: Mapping[str, Any]) -> Panel:
    rebuilt = found.reconstruction
    finding = (
        f"A dictionary of {len(rebuilt.frequency):,} features at {found.settings['site']} explains "
        f"{rebuilt.variance_explained:.1%} of the held-out variance with {rebuilt.l0.mean:.3g} active. "
        f"Spliced in, {_outcome(found, 'spliced')}; with the site ablated, "
        f"{_outcome(found, 'ablated')}."
    )
    if "spliced, carried" in found.arms:
        finding += f" Written into memory too, {_outcome(found, 'spliced, carried')}."
    if not found.change("ablated").high < 0:
        finding += " Ablation does not surely cost anything here, so play says little about it."
    if play["max_steps"] and found.cut.any():
        finding += f" Episodes were cut at {play['max_steps']:,} steps."
    caption = (
        "The same seeds with the site replaced by its reconstruction, with an error of the same size "
        "in random directions, and held at its mean. Features say little about an agent that cannot "
        "play through them."
    )
    options = keywords(play)
    code = f"{made_by}\nmechrl.sae.evaluate(sae, rollout, env, {options})"
    return Panel("Whether it plays through a sparse autoencoder", [finding], found, caption, code)


def browser(cards: Cards, linked_rows: int = 0) -> Panel:
    """A click on an example from the first `linked_rows` rows moves the timeline there."""
    matched = [card for card in cards if card.match]
    findings = []
    if matched:
        best = max(matched, key=lambda card: (card.match or {})["r"])
        match = best.match or {}
        verdict = "surely above" if match["lead_low"] > 0 else "not surely above"
        verdict = "surely below" if match["lead_high"] < 0 else verdict
        findings.append(
            f"Of the {len(cards)} strongest features, number {best.feature} follows a concept best: "
            f"{match['label']}, with a correlation of {match['r']:.2f} on held-out episodes. That is "
            f"{verdict} the best single unit's {max(match['unit_r'], match['any_unit_r']):.2f}."
        )
    caption = (
        "What each feature adds to each action at the steps where it fires. Its card shows the "
        "strongest steps of different episodes, then one step from each sixth of its activations. "
        "At a feature map, a box marks the receptive field."
    )
    extra = render(
        "features.html",
        cards=list(map(_shown, cards)),
        measure=cards.settings["measure"],
        linked_rows=linked_rows,
    )
    asked, seed = len(cards) + len(cards.dead), cards.settings["seed"]
    code = f"mechrl.sae.cards(sae, rollout, {asked}, seed={seed})"
    return Panel("Its features", findings, cards, caption, code, extra=Markup(extra))


def _outcome(found: Fidelity, arm: str) -> str:
    if count := found.diverged[arm]:
        return f"the agent reaches NaN in {count} of {found.returns.shape[1]} episodes"
    kept = found.kept(arm)
    if kept.mean != kept.mean:  # The agent is not surely better than a random policy.
        return f"the return changes by {found.change(arm):+.3g}"
    return f"the share that the agent keeps of its lead over random play is {kept:.0%}"


def _favours(card: Card) -> str:
    own, control = map(abs, card.largest)
    caveat = ", but a random direction does as much" if control >= own else ""
    return f" Favours {card.favours}{caveat}." if card.favours else ""


def _shown(card: Card) -> dict[str, Any]:
    effects = card.to_frame().iloc[: len(card.settings["actions"])]
    examples = [
        {name: column[at] for name, column in card.examples.items()} | _observation(card, at)
        for at in range(len(card.examples["row"]))
    ]
    return {
        "feature": card.feature,
        "summary": summary(card) + _favours(card),
        "frequency": card.frequency,
        "match": card.match["r"] if card.match else 0,
        "effect": float(effects["effect"].abs().max()),
        "limit": float(effects[["effect", "control"]].abs().max().max()) or 1.0,
        "effects": effects.to_dict("records"),
        "heights": (card.counts / card.counts.max()).tolist(),
        "ends": card.edges[[0, -1]].tolist(),
        "examples": examples,
        "has_tokens": len(card.settings["positions"]) == 1,
    }


def _observation(card: Card, at: int) -> dict[str, list[str]]:
    """Its pictures, and the entries of its vectors that are furthest from their usual values."""
    pictures, entries = [], list[tuple[float, str]]()
    for name, obs in card.obs.items():
        if (leaf := card.leaves.get(name)) is None:
            pictures.append(data_uri(Image.fromarray(obs[at].numpy())))
            continue
        unusual = ((obs[at].double() - leaf.mean) / leaf.std).nan_to_num(0, 0, 0).flatten().tolist()
        named = zip(unusual, leaf.names or (), obs[at].flatten().tolist(), strict=True)
        entries += [(-abs(z), f"{entry} {value:.3g} ({z:+.1f} SD)") for z, entry, value in named]
    return {"pictures": pictures, "entries": [text for _, text in sorted(entries)[:ENTRIES_SHOWN]]}
