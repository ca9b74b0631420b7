"""Putting words in an agent's mouth, as edits of its state."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.edits import Edit, Patch, When
from mechrl.selftalk.channel import Message, SelfTalk, channel_of
from mechrl.selftalk.vocabulary import SILENT, Said, Vocabulary

HEARD = "state.message"


@dataclass(frozen=True)
class Inject:
    """Make the agent hear `message` in place of its own: `agent.edited(Inject("north"))`.

    `message` is a sentence, or `{slot: word}`, which leaves the other slots as the agent filled them.
    `forget` rolls its memory back at the same steps, which is when self-talk has taught it to listen.
    `when` is an `Edit`'s; by default, every step.
    """

    message: Said
    _: KW_ONLY
    forget: bool = True
    when: When = None

    def edits_for(self, agent: Agent) -> Sequence[Edit]:
        talk = channel_of(agent)
        words = talk.vocabulary.parse(self.message)
        told = Edit(HEARD, lambda heard: reworded(talk.vocabulary, heard, words), when=self.when)
        blank = initial_memory(talk) if self.forget else {}
        return [told, *(Patch(site, row, when=self.when) for site, row in blank.items())]


def reworded(vocabulary: Vocabulary, heard: Message, words: Int[Tensor, "*batch slot"]) -> Message:
    """`heard` with new words in the slots where `words` is not SILENT."""
    given = (words != SILENT).repeat_interleave(torch.tensor(vocabulary.sizes), dim=-1)
    return torch.where(given.to(heard.device), vocabulary.encode(words).to(heard), heard)


def initial_memory(talk: SelfTalk) -> dict[str, Tensor]:
    """One row for each of the memory's sites."""
    return tree.named_leaves("state.memory", talk.initial_state(1)["memory"])
