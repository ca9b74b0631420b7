"""Ranking the saliency methods on one agent."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.errors import NotApplicableError, UnknownNameError, require_positive
from mechrl.core.intervals import Estimate
from mechrl.core.result import Result
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.play import progress_bar
from mechrl.rollouts.recording import record
from mechrl.rollouts.rollout import Rollout
from mechrl.rollouts.trial import Trial
from mechrl.saliency.boxes import Boxes, object_boxes
from mechrl.saliency.faithfulness.blinkers import masked_play
from mechrl.saliency.faithfulness.curves import STEPS, Curves, counts_for, keeps_action, trace
from mechrl.saliency.faithfulness.maps import (
    Maps,
    Method,
    by_episode,
    explain,
    masker_for,
    method_name,
    resolved,
    with_interval,
)
from mechrl.saliency.faithfulness.pointing import covered, pointing_game
from mechrl.saliency.faithfulness.sanity import MOST_SIMILAR, sanity_check
from mechrl.saliency.methods import METHODS
from mechrl.saliency.question import Question

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

USUAL, CONTROL = "usual", "edges"
QUICK_METHODS = ("gradient", "integrated_gradients", "lrp", "occlusion", "blur", "object_masking")
ROWS, QUICK_ROWS, ROWS_FOR_SANITY = 128, 48, 16
STEPS_RECORDED, LONGEST_EPISODE = 4000, 250


@dataclass(frozen=True, eq=False, repr=False)
class Ranking(Result):
    """Each method's scores in each set of states, row by row. "edges" is a control.

    `scores` has, by set of states and method, the gain over a random order in "deletion" and
    "insertion", and where objects are known the "pointing" hit and its "chance". By method,
    `similarity` is how alike its maps stay when the weights are random, `seconds` the time for one
    map, and `play` what masking its most salient locations costs, if that was asked for. `skipped`
    has the methods that do not apply to this agent, and why.
    """

    scores: Mapping[str, Mapping[str, Mapping[str, Float[Tensor, " row"]]]]
    episode: Mapping[str, Int[Tensor, " row"]]
    similarity: Mapping[str, float]
    seconds: Mapping[str, float]
    play: Mapping[str, Trial]
    skipped: Mapping[str, str]

    @property
    def methods(self) -> list[str]:
        """From the highest score to the lowest, with those that fail the sanity check last."""
        return sorted(self.seconds, key=lambda x: (not self.is_sane(x), -self.score(x).mean))

    @property
    def values(self) -> Float[Tensor, "method row"]:
        return torch.stack([self._rows(method, USUAL) for method in self.methods])

    @property
    def best(self) -> str | None:
        """The first method that is both sane and surely better than a random order, if any is."""
        scores = {method: self.score(method) for method in self.methods if self.is_sane(method)}
        # One episode gives no interval, and then the mean has to do.
        return next((name for name, x in scores.items() if x.mean > 0 and not x.low <= 0), None)

    def score(self, method: str, states: str = USUAL) -> Estimate:
        """The mean of the deletion and insertion gains. A random order scores zero."""
        return by_episode(self._rows(method, states), self.episode[states])

    def lead(self, method: str, over: str, states: str = USUAL) -> Estimate:
        """One method's score less another's, paired by row."""
        gaps = self._rows(method, states) - self._rows(over, states)
        return by_episode(gaps, self.episode[states])

    def is_sane(self, method: str) -> bool:
        return self.similarity[method] < MOST_SIMILAR

    def _rows(self, method: str, states: str) -> Float[Tensor, " row"]:
        if states not in self.scores:
            raise UnknownNameError("set of states", states, self.scores)
        if method not in self.scores[states]:
            raise UnknownNameError(
                "method", method, self.scores[states], self.skipped.get(method, "")
            )
        scores = self.scores[states][method]
        return (scores["deletion"] + scores["insertion"]) / 2

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            {"states": states, "method": method}
            | with_interval("score", self.score(method, states))
            | {name: float(rows.nanmean()) for name, rows in scores[method].items()}
            | {"similarity": self.similarity[method], "sane": self.is_sane(method)}
            | (self._returns(method) if states == USUAL and method in self.play else {})
            | {"ms_per_map": 1000 * self.seconds[method]}
            for states, scores in self.scores.items()
            for method in self.methods
            if method in scores
        )

    def _returns(self, method: str) -> dict[str, float]:
        trial = self.play[method]
        lost = with_interval("return_lost", trial.change("intact", "most salient"))
        return lost | {"lost_elsewhere": trial.change("intact", "elsewhere").mean}

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.saliency.faithfulness.charts import ranking_chart

        return ranking_chart(self.to_frame())

    def __repr__(self) -> str:
        table = self.to_frame().to_string(index=False, float_format="{:.3g}".format)
        skipped = "".join(f"\nLeft out {name}: {why}" for name, why in self.skipped.items())
        return f"Ranking, best: {self.best}\n{table}{skipped}"


def benchmark(
    agent: Agent,
    env: EnvSource = None,
    *,
    rollout: Rollout | None = None,
    methods: Sequence[Method] | Mapping[str, Method] | None = None,
    shifted: Mapping[str, EnvSource] | None = None,
    rows: int | None = None,
    quick: bool = False,
    episodes: int = 0,
    fill: Any = None,
    max_steps: int | None = 500,
    seed: int = 0,
    act: Act | None = None,
    envs: int | None = None,
    n_jobs: int = 1,
    progress: bool = True,
) -> Ranking:
    """Rank saliency methods by how well their maps predict this agent's decisions, with their cost.

    `methods` are names or functions, or those by a name of your own; the default is all that apply.
    They explain `rows` steps of `rollout`, which by default is recorded in `env`. `quick` uses fewer
    rows, and by default only the cheaper methods. `shifted` has more environments to score in, by
    name, as from `counterfactuals.variant`.

    `fill` is as in `deletion`, and favours the methods that use the same one. With `episodes`, each
    method also gets that many of `masked_play`, of at most `max_steps`.
    """
    require_positive(rows=rows, episodes=episodes or None)
    chosen, count = _chosen(methods, quick), rows or (QUICK_ROWS if quick else ROWS)
    if USUAL in (shifted or {}):
        raise ValueError(
            f"{USUAL!r} names the agent's own states. Give the shifted ones another name."
        )
    places = {USUAL: env, **(shifted or {})}
    scores: dict[str, dict[str, Any]] = {states: {} for states in places}
    episode, similarity, seconds, play, skipped = {}, {}, {}, {}, {}
    recorded = partial(record, agent, steps=STEPS_RECORDED, sites=[], max_steps=LONGEST_EPISODE)
    playing: dict[str, Any] = {"seed": seed, "act": act, "envs": envs, "progress": False}
    masked = partial(masked_play, episodes=episodes, max_steps=max_steps, fill=fill, n_jobs=n_jobs)
    with progress_bar(len(places) * len(chosen), "method", "Ranking", progress) as bar:
        for states, place in places.items():
            given = rollout if states == USUAL else None
            steps = recorded(place, **playing) if given is None else given
            sample = _Sample(agent, place, steps, count, fill, seed)
            episode[states] = sample.rows.episode
            for name, method in chosen.items():
                bar.update()
                if states != USUAL and name not in seconds:
                    continue
                try:
                    maps, took = sample.explain(method)
                    scored = sample.score(maps)
                    if states == USUAL:
                        similarity[name], seconds[name] = sample.similarity(method), took
                    scores[states][name] = scored
                    if states == USUAL and episodes:
                        play[name] = masked(agent, env, method, **playing)
                except NotApplicableError as reason:
                    where = " in play" if states == USUAL else f" in {states}"
                    skipped[name + where * (name in seconds)] = str(reason)
    if not seconds:
        raise NotApplicableError(f"No method could be scored. {skipped[CONTROL]}")
    settings = {"agent": agent.name, "seed": seed, "rows": count, "quick": quick}
    return Ranking(scores, episode, similarity, seconds, play, skipped, settings=settings)


def _chosen(methods: Sequence[Method] | Mapping[str, Method] | None, quick: bool) -> dict[str, Any]:
    if methods is None:
        methods = QUICK_METHODS if quick else list(METHODS)
    if not isinstance(methods, Mapping):
        listed = [methods] if isinstance(methods, str) or callable(methods) else list(methods)
        methods = {method_name(method): method for method in listed}
        if len(methods) < len(listed):
            raise ValueError("Two methods have one name. Pass a dict of them by names of your own.")
    return {name: resolved(method) for name, method in {**methods, CONTROL: CONTROL}.items()}


class _Sample:
    """Some rows of play, with what the scores of every method in them share."""

    def __init__(
        self, agent: Agent, env: EnvSource, rollout: Rollout, count: int, fill: Any, seed: int
    ) -> None:
        self.agent, self.fill, self.seed = agent, fill, seed
        self.rows = rollout[np.random.default_rng(seed).permutation(len(rollout))[:count]]
        self.question = Question(agent, self.rows, None, keeps_action)
        self._random: dict[str, Tensor] = {}
        try:
            self.boxes: Boxes | None = object_boxes(self.rows, env)
        except NotApplicableError:
            self.boxes = None

    def explain(self, method: Method) -> tuple[Maps, float]:
        start = time.perf_counter()
        maps = explain(method, self.agent, self.question.inputs, self.boxes)
        return maps, (time.perf_counter() - start) / len(maps)

    def similarity(self, method: Method) -> float:
        few = slice(ROWS_FOR_SANITY)
        boxes = self.boxes and {name: box[few] for name, box in self.boxes.items()}
        check = partial(sanity_check, boxes=boxes, cascade=False, seed=self.seed)
        return check(self.agent, self.rows[few], method).similarity.mean

    def score(self, maps: Maps) -> dict[str, Tensor]:
        masker, scores = masker_for(self.question, maps, self.fill), {}
        counts, rng = counts_for(maps[0].numel(), STEPS, "log"), np.random.default_rng
        for kind in ("deletion", "insertion"):
            if kind not in self._random:
                self._random[kind] = trace(kind, masker, 0 * maps, counts, rng([self.seed, 1]))
            values = trace(kind, masker, maps, counts, rng(self.seed))
            settings = {"kind": kind, "spacing": "log"}
            curves = Curves(
                counts, values, self._random[kind], self.rows.episode, settings=settings
            )
            scores[kind] = curves.gains
        inside = covered(self.boxes or {}, maps)
        if inside.any() and not inside.all():
            pointing = pointing_game(maps, self.boxes)
            scores |= {"pointing": pointing.values, "chance": pointing.chance}
        return scores
