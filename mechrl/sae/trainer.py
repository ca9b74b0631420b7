"""The steps of training, with gradients written out so that they stay sparse."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from mechrl.core.errors import DivergedError
from mechrl.engine.adam import adam_step
from mechrl.engine.kernels import linear
from mechrl.sae import sparse
from mechrl.sae.samples import Batch
from mechrl.sae.scaling import Scaling
from mechrl.sae.sparsity import RULES

# Adam's step, as a share of a typical entry of a decoder row, at a batch of USUAL_BATCH.
DECODER_RATE, ENCODER_RATE, USUAL_BATCH = 0.3, 0.045, 1024
BETAS = (0.7, 0.99)
# As shares of the run.
WARM_UP, DECAY, REVIVING = 0.02, 0.5, 0.75
# A feature is revived if it fires DEAD times or fewer while the average one fires WINDOW times.
DEAD, WINDOW = 1, 100
START_NOISE = 0.2
# bfloat16 is given up for good once it makes the error this many times larger.
MOST_ROUNDING_COST, PRECISION_CHECKED_EVERY = 1.02, 64


@dataclass(frozen=True)
class Recipe:
    """With the data, this decides the result."""

    kind: str
    features: int
    k: int
    steps: int
    batch_size: int
    learning_rate: float
    penalty: float | None
    precision: str
    seed: int


class Weights(NamedTuple):
    encoder: Float[Tensor, "feature entry"]
    encoder_bias: Float[Tensor, " feature"]
    decoder: Float[Tensor, "feature target_entry"]
    decoder_bias: Float[Tensor, " target_entry"]


class Pass(NamedTuple):
    selected: sparse.Entries
    active: sparse.Entries
    error: Float[Tensor, "sample target_entry"]


class Trainer:
    """Adam on half the squared error, with decoder rows of unit length.

    `state` holds everything that changes, so a trainer made from a copy of it goes on identically.
    """

    def __init__(self, recipe: Recipe, state: dict[str, Any]) -> None:
        self.recipe, self.state = recipe, state
        self.scaling, self.weights = Scaling(*state["scaling"]), Weights(*state["weights"])
        self.rule = RULES[recipe.kind](recipe.k, recipe.penalty, state["rule"])

    @classmethod
    def start(cls, recipe: Recipe, sample: Batch) -> "Trainer":
        """Each feature begins as one of the samples, so that none points where there is no data."""
        scaling = Scaling.of(sample)
        x, y = scaling(sample)
        generator = torch.Generator().manual_seed(recipe.seed)
        noise = torch.randn(recipe.features, max(x.shape[1], y.shape[1]), generator=generator)
        seeds = torch.arange(recipe.features) % len(x)
        encoder, decoder = (
            normalize(
                normalize(part[seeds]) + START_NOISE * normalize(noise[:, : part.shape[1]]).to(x)
            )
            for part in (x, y)
        )
        x, y = x[-USUAL_BATCH // 4 :], y[-USUAL_BATCH // 4 :]
        found = sparse.largest_in_rows(linear(x, encoder), recipe.k)
        decoded = found.times(decoder, len(x))
        # Features that fire together are alike, and would overshoot at full strength.
        strength = max(float((decoded * y).sum() / decoded.square().sum()), 0.1 / recipe.k)
        weights = [encoder * strength, x.new_zeros(recipe.features), decoder, y[0] * 0]
        state = {
            "scaling": list(scaling),
            "weights": weights,
            "moments": [[torch.zeros_like(each) for each in weights] for _ in BETAS],
            "rule": {},
            "firings": x.new_zeros(recipe.features, dtype=torch.long),
            "step": 0,
            "revived": 0,
            "bfloat16": recipe.precision == "auto" and _has_bfloat16(x.device),
        }
        trainer = cls(recipe, state)
        trainer.rule.start(strength * float(found.value.quantile(0.1)), weights[1])
        return trainer

    def step(self, batch: Batch) -> None:
        recipe, state, weights = self.recipe, self.state, self.weights
        x, y = self.scaling(batch)
        selected, active, error = self._forward(x, y, state["bfloat16"])
        if state["step"] % PRECISION_CHECKED_EVERY == PRECISION_CHECKED_EVERY // 2:
            self._check_precision(x, y)
        by_feature = selected.transposed()
        firing = by_feature if active is selected else active.transposed()
        slope = by_feature.dots(weights.decoder, error)
        gradient = self.rule.learn(by_feature, slope, len(x), self._pace)
        # A row's length is fixed, so the part of its gradient along it would only mislead Adam.
        along = by_feature.row_sums(slope * by_feature.value * (gradient != 0), recipe.features)
        decoder = firing.times(error, recipe.features)
        self._descend(
            Weights(
                by_feature._replace(value=gradient).times(x, recipe.features),
                by_feature.row_sums(gradient, recipe.features),
                decoder.addcmul_(weights.decoder, along[:, None], value=-1),
                error.sum(0),
            )
        )
        weights.decoder.div_(weights.decoder.norm(dim=1, keepdim=True))
        state["step"] += 1
        state["firings"] += firing.row.bincount(minlength=recipe.features)
        state["unexplained"] = float(error.square().sum()) / len(x)
        if not state["unexplained"] < torch.inf:
            raise DivergedError(f"Training diverged at step {state['step']}. Lower learning_rate.")
        window = max(WINDOW * recipe.features // (recipe.k * len(x)), 10)
        if state["step"] % window == 0 and state["step"] < REVIVING * recipe.steps:
            self._revive(x, error)

    @property
    def _pace(self) -> float:
        """The share of the full learning rate: it rises, holds, and falls to zero."""
        step, steps = self.state["step"], self.recipe.steps
        return min((step + 1) / max(WARM_UP * steps, 5), 1, (1 - step / steps) / DECAY)

    def _forward(self, x: Tensor, y: Tensor, bfloat16: bool) -> Pass:
        weights, dtype = self.weights, torch.bfloat16 if bfloat16 else torch.float32
        operands = (x, weights.encoder, weights.encoder_bias - self.rule.floor)
        selected = self.rule.select(linear(*(each.to(dtype) for each in operands)))
        active = self.rule.activations(selected)
        decoded = active.times(weights.decoder, len(x)).add_(weights.decoder_bias)
        return Pass(selected, active, decoded.sub_(y))

    def _descend(self, gradients: Weights) -> None:
        recipe, (first, second) = self.recipe, self.state["moments"]
        pace = self._pace * recipe.learning_rate * min(recipe.batch_size / USUAL_BATCH, 1) ** 0.5
        rates, step = (ENCODER_RATE * self.rule.encoder_pace, DECODER_RATE), self.state["step"] + 1
        for layer, rate in zip((slice(2), slice(2, 4)), rates, strict=True):
            weights, slopes = list(self.weights)[layer], list(gradients)[layer]
            scaled = rate * pace / weights[0].shape[1] ** 0.5
            adam_step(weights, slopes, first[layer], second[layer], step, scaled, BETAS)

    def _revive(self, x: Tensor, error: Tensor) -> None:
        """Point each dead feature at one of the worst samples, to write what is missing there."""
        weights, state = self.weights, self.state
        squares = error.square().sum(1)
        dead = (state["firings"] <= DEAD).nonzero()[: int((squares > 0).sum()) // 2, 0]
        worst = squares.topk(len(dead)).indices
        weights.encoder[dead] = normalize(x[worst]) * weights.encoder.norm(dim=1).median()
        weights.encoder_bias[dead] = self.rule.revived_bias(weights.encoder_bias)
        weights.decoder[dead] = -error[worst] / squares[worst, None].sqrt()
        for momentum in state["moments"][0][:3]:
            momentum[dead] = 0
        state["firings"].zero_()
        state["revived"] += len(dead)

    def _check_precision(self, x: Tensor, y: Tensor) -> None:
        if self.state["bfloat16"]:
            rough, exact = (self._forward(x, y, low).error.square().sum() for low in (True, False))
            self.state["bfloat16"] = bool(rough <= MOST_ROUNDING_COST * exact)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
