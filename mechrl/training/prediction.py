"""Scoring a world model, and edits of it, against what really came next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.edits import Edit
from mechrl.core.errors import DivergedError, NotApplicableError, UnknownNameError
from mechrl.core.inputs import Context, as_tensor
from mechrl.core.intervals import Estimate, grouped_mean
from mechrl.core.result import Result
from mechrl.core.step import forked_random_state
from mechrl.core.tree import Tree
from mechrl.rollouts.replay import replay
from mechrl.rollouts.rollout import Rollout, row_bytes
from mechrl.training.modes import at_the_mode
from mechrl.training.world_model import WorldModel

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

RANDOM_EDITS = 3
INTACT, EDITED, RANDOM = "intact", "edited", "random, same size"


@dataclass(frozen=True, eq=False, repr=False)
class PredictionErrors(Result):
    """The error at each step, for each of the `arms`. The first is the model without edits."""

    arms: Sequence[str]
    values: Float[Tensor, "step arm"]
    episode: Int[Tensor, " step"]
    metric: str

    def difference(self, arm: str, other: str = INTACT) -> Estimate:
        """One arm's mean error minus another's on the same steps, with an interval by episode."""
        for name in {arm, other} - set(self.arms):
            raise UnknownNameError("arm", name, self.arms)
        first, second = (self.values[:, self.arms.index(name)] for name in (arm, other))
        return Estimate(*map(float, grouped_mean(first - second, self.episode)))

    def to_frame(self) -> "pd.DataFrame":
        """A row for each arm. `change` is its error minus the intact model's."""
        import pandas as pd

        names = ("error", "low", "high", "change", "change_low", "change_high")
        errors = grouped_mean(self.values, self.episode)
        changes = grouped_mean(self.values - self.values[:, :1], self.episode)
        columns = {name: x.numpy() for name, x in zip(names, (*errors, *changes), strict=True)}
        return pd.DataFrame({"arm": self.arms, **columns, "metric": self.metric})

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.training.monitor_charts import errors_chart

        return errors_chart(self.to_frame(), findings=[INTACT, EDITED])


def prediction_errors(
    model: WorldModel,
    rollout: Rollout,
    *,
    truth: Callable[[Tree], Tensor] | None = None,
    seed: int = 0,
) -> PredictionErrors:
    """How far each one-step prediction is from the next observation in the rollout.

    The controls are an untrained copy, and the guess that nothing changes. An edited model also
    stands beside the intact one, and beside edits that make changes of the same size in random
    directions. `truth` turns observations into what the model predicts, such as an encoder's latent.
    """
    if not isinstance(model, WorldModel):
        raise TypeError(
            f"This takes a model from training.wrap_world_model, but got {model!r}. An agent that "
            "acts is scored by mechrl.evaluate."
        )
    now, following = _transitions(model.view(rollout))
    arms: dict[str, list[Agent]] = {INTACT: [model.unedited()]}
    if model.edits:
        generator = torch.Generator().manual_seed(seed)
        arms[EDITED] = [model]
        arms[RANDOM] = [_with_random_edits(model, generator) for _ in range(RANDOM_EDITS)]
    arms["untrained"] = [model.untrained(seed)]
    scores = model.run(model.network.example).logits
    classes = None if scores is None else scores.shape[1:]

    def actual(steps: Rollout) -> Tensor:
        seen = steps.obs["observation"]
        if truth is not None:
            # It is often the model's encoder, which must not drop units or update its statistics.
            with model.network.step.borrowed(grad=False), forked_random_state(model.device):
                seen = at_the_mode(truth, tree.to(seen, model.device))
        return _as_truth(seen, classes)

    spans = list(now.spans(4 * max(map(row_bytes, now.columns.values()))))

    def errors(guess: Callable[[slice], Tensor]) -> Float[Tensor, " step"]:
        return torch.cat([_error(guess(x), actual(following[x]), bool(classes)) for x in spans])

    columns = [
        torch.stack([errors(_predictions(each, now).__getitem__) for each in models]).mean(0)
        for models in arms.values()
    ]
    values = torch.stack([*columns, errors(lambda span: actual(now[span]))], dim=1)
    metric = "share of entries wrong" if classes else "squared error"
    settings = {**now.settings, "edits": list(map(repr, model.edits)), "control_seed": seed}
    return PredictionErrors([*arms, "no change"], values, now.episode, metric, settings=settings)


def _transitions(rollout: Rollout) -> tuple[Rollout, Rollout]:
    """The steps whose next one was recorded, and those next ones."""
    whole = rollout.whole
    rows = torch.arange(len(whole)) if rollout.rows is None else rollout.rows
    following = whole.future(torch.arange(len(whole)).double(), 1)[rows]
    known = ~following.isnan()
    if not known.any():
        raise NotApplicableError("No step in this rollout is followed by another of its episode.")
    return whole[rows[known]], whole[following[known].long()]


def _predictions(model: Agent, steps: Rollout) -> Tensor:
    outputs = replay(model, steps, sites=[], progress=False).outputs
    raw = as_tensor(outputs.mean if outputs.logits is None else outputs.logits)
    if not raw.isfinite().all():
        raise DivergedError(
            f"{model.name} predicts a NaN or an infinity. An edit may be too strong, or feed on itself."
        )
    return raw if outputs.logits is None else raw.argmax(-1)


def _as_truth(seen: Tree, classes: torch.Size | None) -> Tensor:
    if not isinstance(seen, Tensor):
        raise ValueError(
            "The observation has several parts. Say what the model predicts with truth=, a function "
            "from a batch of observations to one tensor."
        )
    if classes is None:
        return seen.cpu()
    labels = seen.argmax(-1) if seen.shape[1:] == classes else seen
    if not ((labels % 1 == 0) & (labels >= 0) & (labels < classes[-1])).all():
        raise ValueError(
            f"The model chooses among {classes[-1]} classes for each entry, but the observation has "
            "other values. Turn it into classes with truth=."
        )
    return labels.cpu()


def _error(guess: Tensor, actual: Tensor, is_choice: bool) -> Float[Tensor, " step"]:
    if guess.shape != actual.shape and (guess.ndim > 2 or guess.numel() != actual.numel()):
        raise ValueError(
            f"The model predicts rows of shape {tuple(guess.shape[1:])}, and the observation's are "
            f"{tuple(actual.shape[1:])}. Turn it into what is predicted with truth=."
        )
    gap = guess.double().reshape(len(guess), -1) - actual.double().reshape(len(guess), -1)
    return ((gap != 0).double() if is_choice else gap.square()).mean(1)


def _with_random_edits(model: Agent, generator: torch.Generator) -> Agent:
    """Each edit's change with its entries permuted and their signs flipped, which keeps its size."""

    def scrambled(edit: Edit) -> Edit:
        width = model.sites[edit.site.name].numel()
        order = torch.randperm(width, generator=generator).to(model.device)
        signs = (2 * torch.randint(2, (width,), generator=generator) - 1).to(model.device)

        def change(rows: Tensor, context: Context) -> Tensor:
            made = model.apply_edit(edit, rows, context) - rows
            return rows + (made.reshape(len(rows), -1)[:, order] * signs).view_as(rows)

        return Edit(edit.site.name, change, carry=edit.carry)

    return model.unedited().edited(*map(scrambled, model.edits))
