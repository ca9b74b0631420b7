"""Learning a dictionary from recorded activations."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import torch
from torch import Tensor

from mechrl.core import tree
from mechrl.core.detour import require_in_order
from mechrl.core.errors import UnknownNameError, require_memory, require_positive
from mechrl.core.files import PathLike, Stored
from mechrl.rollouts.play import progress_bar
from mechrl.rollouts.rollout import Rollout
from mechrl.sae.baselines import BASELINES
from mechrl.sae.dictionary import Dictionary
from mechrl.sae.samples import Batch, Read, Samples
from mechrl.sae.trainer import Recipe, Trainer

Kind: TypeAlias = Literal["topk", "batchtopk", "jumprelu", "relu", "pca", "nmf"]
Precision: TypeAlias = Literal["auto", "float32"]

FEATURES_PER_ENTRY, USUAL_K = 8, 32
SAMPLES_TO_START = 4096
SLOWEST = 0.02


@torch.no_grad()
def train(
    activations: Any,
    site: str | None = None,
    *,
    kind: Kind = "topk",
    features: int | None = None,
    k: int | None = None,
    target: Any = None,
    read: Read = "position",
    samples: int = 1_000_000,
    batch_size: int = 1024,
    held_out: float = 0.1,
    learning_rate: float = 1.0,
    penalty: float | None = None,
    precision: Precision = "auto",
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    device: torch.device | str | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Dictionary:
    """Train a sparse autoencoder. A low error does not show that the agent can play: see `evaluate`.

    `activations` is a rollout, in memory or on disk, or a tensor with a row for each step. `site`
    is the recorded site to read, or the one that a tensor came from. `read` makes each "position"
    of a feature map or of tokens a sample, or the "flat" row. `target`, a later site or a tensor of
    its activations, makes a transcoder. A share `held_out` of a rollout's episodes is kept for
    `score` and `evaluate`.

    `kind` is "topk", "batchtopk", "jumprelu" or "relu" (with L1), or a baseline, "pca" or "nmf".
    There are by default 8 `features` for each entry of a vector, and k in a baseline. `k` is how
    many fire in a sample: at most for "topk", and on average for the others. It defaults to 32, or
    a quarter of the entries if that is less. A fixed `penalty` for "jumprelu" or "relu" takes the
    place of one that aims at k.

    Training goes over the data as often as `samples` takes. `learning_rate` is a factor on the
    usual rate, which follows the width and the batch size. `precision="auto"` runs the encoder in
    bfloat16 where the hardware has it, for as long as that adds under 2% to the error. The file
    `checkpoint` is written every `checkpoint_seconds`, and the same call resumes from it. `device`
    defaults to the tensor's, or that of the rollout's agent.
    """
    require_positive(features=features, k=k, samples=samples, batch_size=batch_size)
    require_kind(kind)
    _check(kind, precision, held_out, learning_rate, penalty, seed)
    data = Samples.of(activations, site, target, read)
    if target is not None and data.rollout.agent is not None:
        require_in_order(data.rollout.agent.sites, str(data.source.site), str(data.target.site))
    if isinstance(activations, Rollout) and held_out:
        data = data.split(held_out, seed)[0]
    width, place = data.source.width, torch.device(device or _device_of(activations))
    k = k or min(USUAL_K, max(width // 4, 1), features or USUAL_K)
    if kind in BASELINES:
        if target is not None:
            raise ValueError(f"kind={kind!r} has no transcoder. Drop target=.")
        learned = BASELINES[kind](data, features or k, seed).to(place)
    else:
        count, steps = features or max(FEATURES_PER_ENTRY * width, k), -(-samples // batch_size)
        recipe = Recipe(kind, count, k, steps, batch_size, learning_rate, penalty, precision, seed)
        _require_feasible(recipe, data, place)
        saver = _Saver(checkpoint, checkpoint_seconds, recipe, data)
        learned = _folded(_run(recipe, data, place, saver, progress), data)
    return _described(learned, data, activations, site, kind)


@dataclass(frozen=True, eq=False)
class TrainingCheckpoint(Stored):
    """A trainer's state, and the options and data that led to it."""

    run: Mapping[str, Any]
    state: dict[str, Any]


class _Saver:
    def __init__(self, path: PathLike | None, every: float, recipe: Recipe, data: Samples) -> None:
        self.path, self.every, self.saved_at = path, every, time.monotonic()
        self.run = asdict(recipe) | {"data": path and f"{len(data)} samples, {data.checksum()}"}

    def earlier(self) -> dict[str, Any] | None:
        if self.path is None or not Path(self.path).exists():
            return None
        found = TrainingCheckpoint.load(self.path)
        if differ := [f"{n}={x!r}" for n, x in found.run.items() if x != self.run.get(n)]:
            raise ValueError(
                f"{self.path} belongs to another run, with {', '.join(differ)}. Repeat that call to "
                "resume it, or choose another file."
            )
        return found.state

    def save(self, trainer: Trainer) -> None:
        """At the first step too, so that a file that cannot be written is found out at once."""
        is_due = time.monotonic() - self.saved_at >= self.every
        if self.path is not None and (is_due or trainer.state["step"] in (1, trainer.recipe.steps)):
            TrainingCheckpoint(self.run, trainer.state).save(self.path)
            self.saved_at = time.monotonic()


def _run(
    recipe: Recipe, data: Samples, device: torch.device, saver: _Saver, progress: bool
) -> Trainer:
    if state := saver.earlier():
        trainer = Trainer(recipe, tree.map_leaves(lambda x: _moved(x, device), state))
    else:
        sample = data.draw(max(recipe.features + 256, SAMPLES_TO_START), recipe.seed)
        trainer = Trainer.start(recipe, Batch(*(part.to(device) for part in sample)))
    done, size = trainer.state["step"], recipe.batch_size
    batches = data.shuffled(size, recipe.seed, done)
    with progress_bar(recipe.steps * size, "sample", "Training", progress) as bar:
        bar.update(done * size)
        for _ in range(done, recipe.steps):
            trainer.step(next(batches))
            saver.save(trainer)
            bar.set_postfix_str(f"{1 - trainer.state['unexplained']:.1%} explained", refresh=False)
            bar.update(size)
    return trainer


def _moved(leaf: Any, device: torch.device) -> Any:
    return leaf.to(device) if isinstance(leaf, Tensor) else leaf


def _folded(trainer: Trainer, data: Samples) -> Dictionary:
    """The weights for raw activations. Features come out in the target's own units."""
    weights, scaling, rule = trainer.weights, trainer.scaling, trainer.rule
    is_transcoder, spread = data.source != data.target, scaling.spread
    encoder = scaling.whitened(weights.encoder) * spread
    b_dec = weights.decoder_bias * spread + scaling.target_mean
    shift = -scaling.mean if is_transcoder else b_dec - scaling.mean
    return Dictionary(
        rule.activation,
        encoder.T.contiguous(),
        weights.encoder_bias * spread + encoder @ shift,
        weights.decoder,
        b_dec,
        data.source,
        data.target,
        is_transcoder,
        centred=not is_transcoder,
        k=rule.k if rule.activation == "topk" else None,
        threshold=None if rule.threshold is None else rule.threshold * spread,
        spread=float(spread),
        settings=asdict(trainer.recipe) | {x: trainer.state[x] for x in ("revived", "bfloat16")},
    )


def _described(
    learned: Dictionary, data: Samples, given: Any, site: str | None, kind: str
) -> Dictionary:
    settings = {**learned.settings, "kind": kind}
    if isinstance(given, Rollout):
        pooled = given.settings.get("pooled", ())
        settings |= {
            "origin": data.origin,
            "episodes": data.rollout.episode.unique().tolist(),
            "recording_seed": given.settings.get("seed"),
            "pooled": data.source.site in pooled and _lost_positions(given, str(data.source.site)),
        }
        return replace(learned, settings=settings)
    source = replace(learned.source, site=site)
    written = replace(learned.target, site=None) if learned.is_transcoder else source
    return replace(learned, source=source, target=written, settings=settings)


def _lost_positions(rollout: Rollout, site: str) -> bool:
    return rollout.agent is None or rollout.agent.sites[site] != rollout.sites[site]


def _device_of(activations: Any) -> torch.device | str:
    holder = activations.agent if isinstance(activations, Rollout) else activations
    return getattr(holder, "device", "cpu")


def require_kind(kind: str) -> None:
    if kind not in get_args(Kind):
        raise UnknownNameError("kind of dictionary", kind, get_args(Kind))


def _check(
    kind: str, precision: str, held_out: float, rate: float, penalty: float | None, seed: int
) -> None:
    if precision not in get_args(Precision):
        raise UnknownNameError("precision", precision, get_args(Precision))
    if not 0 <= held_out < 1:
        raise ValueError(f"held_out is a share of the episodes, below 1, but got {held_out!r}.")
    # Adam's own 3e-4 would train next to nothing, and the starting features would hide that.
    if not SLOWEST <= rate < torch.inf:
        raise ValueError(
            f"learning_rate is a factor on the usual rate, such as 0.5 or 2, and not Adam's own. It "
            f"is at least {SLOWEST}, but got {rate!r}."
        )
    if penalty is not None and not (kind in ("jumprelu", "relu") and penalty > 0):
        raise ValueError("penalty= is a positive number, for kind='jumprelu' or kind='relu' only.")
    if seed < 0:
        raise ValueError(f"seed must not be negative, but got {seed}.")


def _require_feasible(recipe: Recipe, data: Samples, device: torch.device) -> None:
    if recipe.k > recipe.features:
        raise ValueError(f"k={recipe.k} features cannot fire out of features={recipe.features}.")
    if device.type == "cpu":
        # Weights, two moments, gradients and what starting takes; and a batch's scores.
        entries = 7 * (data.source.width + data.target.width) + recipe.batch_size
        job = f"Training {recipe.features:,} features of {data.source.width:,} entries"
        require_memory(4 * recipe.features * entries, job, "Use fewer features.")
