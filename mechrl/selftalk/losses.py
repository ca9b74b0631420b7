"""The losses that ground a message in labels, and those that make the agent depend on it."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.distributions import Categorical, Normal, kl_divergence
from torch.nn import functional

from mechrl.core import tree
from mechrl.core.errors import UnknownNameError, require_positive
from mechrl.core.inputs import as_tensor
from mechrl.core.output import Output
from mechrl.selftalk.channel import SelfTalk, State
from mechrl.selftalk.trajectory import Trajectory
from mechrl.selftalk.vocabulary import SILENT, Vocabulary

Loss = Float[Tensor, ""]
HORIZON = 4


def grounding_loss(talk: SelfTalk, run: Trajectory, labels: Mapping[str, Any]) -> Loss:
    """The cross-entropy of the true message, per step. It trains the decoder and the memory.

    `labels[slot]` holds the true word's number at each [step, batch]; -1 or NaN where there is none.
    """
    words = true_words(talk.vocabulary, labels, run.shape).to(run.heard.device)
    memory = talk.flat(run.memory, batch_axes=2)
    logits = talk.decoder.logits(memory, talk.vocabulary.encode(words).to(memory))
    means = [
        functional.cross_entropy(
            scores.flatten(0, 1), word.flatten(), ignore_index=SILENT, reduction="sum"
        )
        / (word != SILENT).sum().clamp_min(1)
        for scores, word in zip(logits, words.unbind(-1), strict=True)
    ]
    return torch.stack(means).sum()


def reconstruction_loss(
    talk: SelfTalk, run: Trajectory, at: Bool[Tensor, "step batch"] | None = None
) -> Loss:
    """CST-MR: the mean squared error of the memory one step after a rollback.

    The rollbacks come before the steps `at`; by default, before each. The true memory is the target,
    and gets no gradient.
    """
    step, row, state = _rolled_back(talk, run, at)
    if len(step) == 0:
        return run.heard.new_zeros(())
    rebuilt = talk.listen(tree.take(run.obs, (step, row)), state).state
    true = talk.flat(run.memory, batch_axes=2).detach()[step, row]
    return functional.mse_loss(talk.flat(rebuilt), true)


def distillation_loss(
    talk: SelfTalk,
    run: Trajectory,
    at: Bool[Tensor, "step batch"] | None = None,
    *,
    horizon: int = HORIZON,
    discount: float = 1.0,
) -> Loss:
    """CST-PD: KL(true policy, rolled-back policy), summed over the steps that follow a rollback.

    The rollbacks come before the steps `at`; by default, before each. The rolled-back copy hears the
    true message once and its own after that. The sum stops at `horizon` steps, or with the episode
    or the trajectory. The true policy gets no gradient.
    """
    require_positive(horizon=horizon)
    if not 0 <= discount <= 1:
        raise ValueError(f"discount must be between 0 and 1, but got {discount!r}.")
    step, row, state = _rolled_back(talk, run, at)
    true, total, count = run.output.map(Tensor.detach), run.heard.new_zeros(()), len(step)
    goes_on = functional.pad(~run.first[1:], (0, 0, 0, 1))
    # All rollbacks advance together, so the network is called `horizon` times in all.
    for ahead in range(horizon):
        if len(step) == 0:
            break
        output = talk(tree.take(run.obs, (step, row)), state)
        total = total + discount**ahead * _divergence(true[step, row], output).sum() / count
        kept = goes_on[step, row]
        step, row, state = step[kept] + 1, row[kept], tree.take(output.state, kept)
    return total


def true_words(
    vocabulary: Vocabulary, labels: Mapping[str, Any], shape: torch.Size
) -> Int[Tensor, "*batch slot"]:
    """Checked labels, with SILENT where one is missing."""
    if not isinstance(labels, Mapping):
        raise TypeError(f"Labels are a dict with an entry for each of {list(vocabulary.slots)}.")
    columns = []
    for slot, size in zip(vocabulary.slots, vocabulary.sizes, strict=True):
        if slot not in labels:
            raise UnknownNameError("label", slot, labels, "Each slot needs a label of its name.")
        wanted = (
            f"The label {slot!r} must be a word's number, from 0 to {size - 1}, or else -1 or NaN"
        )
        try:
            values = as_tensor(labels[slot]).float().nan_to_num(SILENT)
        except TypeError as error:
            raise ValueError(f"{wanted}. Convert text with vocabulary.number().") from error
        if values.shape != shape:
            raise ValueError(
                f"The label {slot!r} needs the shape {tuple(shape)}, but has {tuple(values.shape)}."
            )
        if (wrong := (values % 1 != 0) | (values < SILENT) | (values >= size)).any():
            raise ValueError(f"{wanted}, but has {values[wrong][0]:g}.")
        columns.append(values.long())
    return torch.stack(columns, -1)


def _rolled_back(talk: SelfTalk, run: Trajectory, at: Any) -> tuple[Tensor, Tensor, State]:
    """The steps and rows of the rollbacks, and the states that they leave."""
    if talk.hear is None:
        raise ValueError("With hear=None the message goes nowhere, so it cannot restore a memory.")
    # At an episode's first step there is nothing to lose.
    chosen = ~run.first if at is None else ~run.first & run.flags("at", at)
    step, row = chosen.nonzero(as_tuple=True)
    return step, row, talk.initial_state(len(step)) | {"message": run.heard[step, row]}


def _divergence(true: Output, other: Output) -> Float[Tensor, "batch *parts"]:
    if true.logits is not None:
        return kl_divergence(*(Categorical(logits=each.logits) for each in (true, other)))
    if true.mean is not None and true.std is not None:
        gaussians = (each.parts() for each in (true, other))
        return kl_divergence(*(Normal(each["mean"], each["std"]) for each in gaussians))
    raise ValueError(
        "Distillation compares distributions, so the policy must return logits, or a mean and a "
        "std. For Q-values or a deterministic action, use reconstruction or rollbacks."
    )
