"""What each feature responds to, and what it does."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, require_memory, require_positive
from mechrl.core.intervals import grouped_mean, jackknife, sum_by
from mechrl.core.result import Result
from mechrl.probes.exemplars import Leaf, best_of_each_episode
from mechrl.rollouts.rollout import Rollout
from mechrl.sae import firing, pictures
from mechrl.sae.dictionary import Dictionary
from mechrl.sae.effects import describe_outputs, feature_effects
from mechrl.sae.fidelity import agent_of
from mechrl.sae.matching import Concepts, match
from mechrl.sae.samples import Samples, permutation

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

TOP, QUANTILES, BINS = 6, 6, 24
STEPS_FOR_RANKING, STEPS_FOR_SCALE = 4000, 256
# A dueling network's value stream moves its advantages by rounding errors.
ROUNDING = 1e-6


@dataclass(frozen=True, eq=False, repr=False)
class Card(Result):
    """One feature. At a feature map, its activation at a step is that of its strongest position.

    `examples` has a column each for the kind, row, episode, step, position and activation, and `obs`
    their observations, with pictures drawn. `effects` holds, for steps at which the feature fires,
    what it and a random direction add to each action and to the value. `match` is a row of `Matches`.
    """

    feature: int
    frequency: float
    edges: Float[Tensor, " edge"]
    counts: Int[Tensor, " bin"]
    examples: dict[str, list[Any]]
    obs: dict[str, Tensor]
    leaves: dict[str, Leaf]
    effects: Float[Tensor, "state 2 output"]
    episode: Int[Tensor, " state"]
    match: dict[str, Any] | None

    @property
    def values(self) -> Float[Tensor, "state action"]:
        return self.effects[:, 0, :-1]

    @property
    def favours(self) -> str | None:
        """The action that the feature raises most, if it surely does, allowing for their number.

        A continuous action can also be lowered.
        """
        at = self._strongest(self.values)
        counted = torch.stack([self.values[:, at], torch.ones(len(self.values))], dim=1).double()
        mean, low, high = jackknife(
            sum_by(counted, self.episode), lambda x: x[..., 0] / x[..., 1], self.values.shape[1]
        )
        if not (low > ROUNDING or (self._is_signed and high < -ROUNDING)):
            return None
        side = "higher " if mean > 0 else "lower "
        return f"{side * self._is_signed}{self.settings['actions'][at]}"

    @property
    def largest(self) -> tuple[float, float]:
        """Its mean effect on the action that it favours most, and the control's on its own."""
        own, control = (x[:, self._strongest(x)].mean() for x in self.effects[..., :-1].unbind(1))
        return float(own), float(control)

    @property
    def _is_signed(self) -> bool:
        """To lower one choice is to raise another, which is not so of a continuous output."""
        return self.settings["measure"] in ("action", "value")

    def _strongest(self, effects: Float[Tensor, "state action"]) -> int:
        return int((effects.mean(0).abs() if self._is_signed else effects.mean(0)).argmax())

    def to_frame(self) -> "pd.DataFrame":
        """The mean effect on each action and on the value, beside a random direction's."""
        import pandas as pd

        mean, low, high = (x.numpy() for x in grouped_mean(self.effects, self.episode))
        columns = {"effect": mean[0], "low": low[0], "high": high[0], "control": mean[1]}
        frame = pd.DataFrame({"output": [*self.settings["actions"], "value"]} | columns)
        return frame.dropna(subset="effect")

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.sae.charts import card_chart

        return card_chart(self)


@dataclass(frozen=True, eq=False, repr=False)
class Cards(Result):
    """`cards[feature]` is a `Card`. Features that were asked for but never fire are `dead`."""

    cards: list[Card]
    dead: list[int]

    def __getitem__(self, feature: int) -> Card:
        for card in self.cards:
            if card.feature == feature:
                return card
        why = "never fires here" if feature in self.dead else "has no card; ask with features=[...]"
        raise ValueError(f"Feature {feature} {why}.")

    def __iter__(self) -> Any:
        return iter(self.cards)

    def __len__(self) -> int:
        return len(self.cards)

    @property
    def values(self) -> Float[Tensor, "card action"]:
        """Each feature's mean effect on each action, where it fires."""
        return torch.stack([card.values.mean(0) for card in self.cards])

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            {"feature": card.feature, "frequency": card.frequency, "favours": card.favours}
            | dict(zip(("effect", "control"), card.largest, strict=True))
            | {
                name: x
                for name, x in (card.match or {}).items()
                if name in ("label", "r", "unit_r", "any_unit_r")
            }
            for card in self.cards
        )

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.sae.charts import cards_chart

        return cards_chart(self)


@torch.no_grad()
def cards(
    sae: Dictionary,
    rollout: Rollout,
    features: int | Sequence[int] = 48,
    *,
    agent: Agent | None = None,
    concepts: Concepts = None,
    actions: Sequence[str] | None = None,
    states: int = 64,
    seed: int = 0,
) -> Cards:
    """Examples, a histogram, the effect on each action and the best concept, for each feature.

    An effect is on one step, from the true state. Steer along `sae.direction` to test it in play.

    `features` says which ones, or how many of those whose activation varies most. Effects are
    measured at up to `states` of the steps where a feature fires. `agent` defaults to the
    rollout's, `concepts` are as in `match`, and `actions` are the actions' names.
    """
    require_positive(states=states)
    agent, data = agent_of(rollout, agent), Samples.read_by(sae, rollout)
    sae = replace(sae, source=data.source, target=data.target)
    agent.edited(sae.splice())  # A dictionary that does not fit is refused before the work.
    measure, names = describe_outputs(agent, actions)
    asked = _chosen(sae, data, features)
    peaks, places = _peaks(sae, data, asked)
    alive = [at for at in range(len(asked)) if peaks[:, at].any()]
    if not alive:
        raise NotApplicableError(f"None of the features {asked} fires in this rollout.")
    live, episode = [asked[at] for at in alive], rollout.episode
    matches: list[Any] = [None] * len(live)
    with suppress(*[NotApplicableError] * (concepts is None)):
        matches = (
            match(sae, rollout, concepts, features=live, seed=seed).to_frame().to_dict("records")
        )
    fires = [peaks[:, at].nonzero()[:, 0] for at in alive]
    tested = [steps[permutation(len(steps), seed)[:states]] for steps in fires]
    sizes = [len(steps) for steps in tested]
    owners = torch.tensor(live).repeat_interleave(torch.tensor(sizes))
    effects = feature_effects(agent, sae, rollout[torch.cat(tested)], owners, seed).split(sizes)
    examples = [_examples(rollout, peaks[:, at], places[:, at]) for at in alive]
    obs, leaves = _observations(agent, data, examples)
    settings = {"dictionary": repr(sae), "measure": measure, "actions": names, "seed": seed}
    settings["positions"] = list(data.source.positions)
    made = []
    for n, at in enumerate(alive):
        counts, edges = torch.histogram(peaks[fires[n], at], BINS)
        seen = (len(fires[n]) / len(rollout), edges, counts.long(), examples[n], obs[n], leaves)
        made.append(
            Card(live[n], *seen, effects[n], episode[tested[n]], matches[n], settings=settings)
        )
    return Cards(made, [x for x in asked if x not in live], settings=settings)


def _chosen(sae: Dictionary, data: Samples, features: int | Sequence[int]) -> list[int]:
    if not isinstance(features, int):
        return list(dict.fromkeys(map(sae.checked, features)))
    require_positive(features=features)
    steps = min(STEPS_FOR_RANKING, 20_000_000 // len(sae))
    spaced = data.part(slice(None, None, -(-len(data.rollout) // steps)))
    variance = _peaks(sae, spaced, list(range(len(sae))))[0].var(0, correction=0)
    return variance.argsort(descending=True, stable=True)[:features].tolist()


def _peaks(
    sae: Dictionary, data: Samples, chosen: list[int]
) -> tuple[Float[Tensor, "step feature"], Int[Tensor, "step feature"]]:
    """Each feature's strongest activation at each step, and the position that has it."""
    shape = (len(data.rollout), len(chosen))
    require_memory(8 * shape[0] * shape[1], "These cards", "Ask for fewer features or steps.")
    peaks, places = torch.empty(shape), torch.empty(shape, dtype=torch.int32)
    for steps, _, strongest, place in firing.peaks(
        sae, data, torch.tensor(chosen, dtype=torch.long)
    ):
        peaks[steps], places[steps] = strongest, place
    return peaks, places


def _examples(
    rollout: Rollout, peaks: Float[Tensor, " step"], places: Int[Tensor, " step"]
) -> dict[str, list[Any]]:
    """The strongest step of several episodes, then the middle one of each quantile of firing."""
    episode, fires = rollout.episode, peaks.nonzero()[:, 0]
    top = best_of_each_episode(peaks, episode)[:TOP]
    ordered = fires[peaks[fires].argsort(descending=True, stable=True)]
    shares = (torch.arange(QUANTILES) + 0.5) / QUANTILES
    rows = torch.cat([top, ordered[(shares * len(ordered)).long()]])
    kinds = ["top"] * len(top) + [f"{1 - share:.0%} quantile" for share in shares.tolist()]
    columns = {"episode": episode, "step": rollout.step, "position": places, "activation": peaks}
    return {"kind": kinds, "row": rows.tolist()} | {n: x[rows].tolist() for n, x in columns.items()}


def _observations(
    agent: Agent, data: Samples, examples: Sequence[dict[str, list[Any]]]
) -> tuple[list[dict[str, Tensor]], dict[str, Leaf]]:
    """Each card's observations, and the scale of each part that is a vector."""
    rollout, sizes = data.rollout, [len(each["row"]) for each in examples]
    rows, places = (
        torch.tensor([x for each in examples for x in each[n]]) for n in ("row", "position")
    )
    typical, shown, leaves = rollout[:: -(-len(rollout) // STEPS_FOR_SCALE)], {}, {}
    for name in tree.leaves(rollout.trees["obs"]):
        leaf, obs = Leaf.of(typical, name), rollout.column(name)[rows]
        if leaf.names:
            leaves[name] = leaf
        else:
            obs = pictures.drawn(obs, leaf)
            if data.source.positions:
                fields = pictures.receptive_fields(agent, data.source, places, name, leaf)
                pictures.outline(obs, fields)
        shown[name] = obs.split(sizes)
    return [{name: x[n] for name, x in shown.items()} for n in range(len(sizes))], leaves
