"""A searchable list of a sparse autoencoder's features, with their examples."""

from typing import Any

from markupsafe import Markup
from PIL import Image

from mechrl.report.page import render
from mechrl.report.pictures import data_uris
from mechrl.sae import Card, Cards
from mechrl.sae.charts import summary

ENTRIES_SHOWN, PICTURE_BYTES = 3, 3_000_000


def browser(cards: Cards, on_timeline: bool = False) -> Markup:
    """With `on_timeline`, each example links to its frame in the clip that `clip_name` names."""
    shown = [_shown(card, PICTURE_BYTES // len(cards)) for card in cards]
    measure = cards.settings["measure"]
    return Markup(render("cards.html", cards=shown, measure=measure, on_timeline=on_timeline))


def clip_name(card: Card) -> str:
    return f"Examples of feature {card.feature}"


def _shown(card: Card, most_bytes: int) -> dict[str, Any]:
    effects = card.to_frame().iloc[: len(card.settings["actions"])]
    pictures = [obs.numpy() for name, obs in card.obs.items() if name not in card.leaves]
    films = [
        data_uris(list(map(Image.fromarray, x)), most_bytes // len(pictures)) for x in pictures
    ]
    examples = [
        {name: column[at] for name, column in card.examples.items()}
        | {"pictures": [film[at] for film in films], "entries": _unusual_entries(card, at)}
        for at in range(len(card.examples["row"]))
    ]
    return {
        "feature": card.feature,
        "clip": clip_name(card),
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


def _favours(card: Card) -> str:
    own, control = map(abs, card.largest)
    caveat = ", but a random direction does as much" if control >= own else ""
    return f" Favours {card.favours}{caveat}." if card.favours else ""


def _unusual_entries(card: Card, at: int) -> list[str]:
    """The entries of an example's vectors that are furthest from their usual values."""
    entries: list[tuple[float, str]] = []
    for name, leaf in card.leaves.items():
        obs = card.obs[name][at].double()
        unusual = ((obs - leaf.mean) / leaf.std).nan_to_num(0, 0, 0).flatten().tolist()
        named = zip(unusual, leaf.names or (), obs.flatten().tolist(), strict=True)
        entries += [(-abs(z), f"{entry} {value:.3g} ({z:+.1f} SD)") for z, entry, value in named]
    return [text for _, text in sorted(entries)[:ENTRIES_SHOWN]]
