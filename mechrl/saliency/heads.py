"""The same steps explained twice: for the actor, and for the critic."""

from typing import Any

from mechrl.core import targets
from mechrl.core.agent import Agent
from mechrl.core.errors import UnknownNameError
from mechrl.core.tree import Tree
from mechrl.saliency.masking import Masker
from mechrl.saliency.methods import METHODS
from mechrl.saliency.perturbation.spots import blur_each, policy_change
from mechrl.saliency.question import Question
from mechrl.saliency.result import Saliency


def actor_and_critic(
    agent: Agent, obs: Any, method: str | None = None, *, state: Tree = None, **options: Any
) -> dict[str, Saliency]:
    """A method's result for its default target, as "actor", and for the value, as "critic".

    An agent without a value or Q-values has no critic, and neither has SARFA. The default method is
    `usual_method`'s, and `options` go to it. Blur gets both from the same passes.
    """
    method = method or usual_method(agent, obs, state=state)
    if method not in METHODS:
        raise UnknownNameError("method", method, METHODS)
    if "target" in options:
        raise ValueError(
            "The targets here are the actor and the critic. For another, call the method."
        )
    first = agent.run(agent.inputs(obs, state)[:1])
    has_critic = (first.value is not None or first.q is not None) and method != "sarfa"
    if method == "blur":
        each: list[targets.Target] = [policy_change, targets.value]
        found = blur_each(agent, obs, each[: 1 + has_critic], state, **options)
    else:
        heads: list[dict[str, Any]] = [{}, {"target": targets.value}][: 1 + has_critic]
        found = [METHODS[method](agent, obs, state=state, **head, **options) for head in heads]
    return dict(zip(("actor", "critic"), found, strict=False))


def usual_method(agent: Agent, obs: Any, *, state: Tree = None) -> str:
    """Blur for a picture of pixels, and occlusion for a vector, a small grid or codes."""
    is_pixels = Masker(Question(agent, obs, state, targets.chosen_action)).is_pixels
    return "blur" if is_pixels else "occlusion"
