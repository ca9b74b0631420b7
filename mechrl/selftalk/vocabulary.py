"""What an agent can say: one word from a list, or a sentence with a word in each of its slots."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from string import Formatter
from typing import TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechrl.core.errors import UnknownNameError

Said: TypeAlias = str | Mapping[str, str | int]
SILENT = -1


class Vocabulary:
    """A template and the words that may fill each slot. A slot is named after its label.

    `Vocabulary(room=ROOMS)` is a one-hot message, and
    `Vocabulary("the {tag} duck is {room}", tag=TAGS, room=ROOMS)` is a sentence. As a tensor, a
    message is one one-hot block for each slot, in the template's order. All zeros is silence.
    """

    def __init__(self, template: str | None = None, /, **slots: Sequence[str]) -> None:
        if not slots or not isinstance(template, str | None):
            raise TypeError("Name each slot after its label: Vocabulary(room=['north', 'south']).")
        self.template = template or " ".join(f"{{{slot}}}" for slot in slots)
        self._parts = [(text, slot) for text, slot, *_ in Formatter().parse(self.template)]
        order = [slot for _, slot in self._parts if slot is not None]
        if sorted(order) != sorted(slots):
            raise ValueError(
                f"The template must use each of the slots {list(slots)} once, but uses {order}."
            )
        self.slots = {slot: _distinct_words(slot, slots[slot]) for slot in order}
        self.sizes = [len(words) for words in self.slots.values()]
        self.size = sum(self.sizes)

    def __repr__(self) -> str:
        slots = ", ".join(f"{slot}={list(words)}" for slot, words in self.slots.items())
        return f"Vocabulary({self.template!r}, {slots})"

    def position(self, slot: str) -> int:
        if slot not in self.slots:
            raise UnknownNameError("slot", slot, self.slots)
        return list(self.slots).index(slot)

    def number(self, slot: str, word: str | int) -> int:
        """A word's place in its slot's list."""
        self.position(slot)
        words = self.slots[slot]
        if isinstance(word, Integral) and 0 <= int(word) < len(words):
            return int(word)
        if word not in words:
            raise UnknownNameError(f"word for {slot!r}", word, words)
        return words.index(word)

    def parse(self, said: Said) -> Int[Tensor, " slot"]:
        """The words of a sentence, or of `{slot: word}`. A slot that is left out is SILENT."""
        given = self._match(said) if isinstance(said, str) else said
        if not isinstance(given, Mapping) or not given:
            raise TypeError(f"A message is a sentence or {{slot: word}}, but got {said!r}.")
        words = torch.full((len(self.slots),), SILENT)
        for slot, word in given.items():
            words[self.position(slot)] = self.number(slot, word)
        return words

    def encode(self, words: Int[Tensor, "*batch slot"]) -> Float[Tensor, "*batch word"]:
        blocks = [
            word[..., None] == torch.arange(size, device=words.device)
            for word, size in zip(words.unbind(-1), self.sizes, strict=True)
        ]
        return torch.cat(blocks, -1).float()

    def words(self, messages: Float[Tensor, "*batch word"]) -> Int[Tensor, "*batch slot"]:
        if messages.shape[-1:] != (self.size,):
            raise ValueError(
                f"A message has {self.size} entries, but got shape {tuple(messages.shape)}."
            )
        best = [block.max(-1) for block in messages.split(self.sizes, -1)]
        return torch.stack([word.where(height > 0, SILENT) for height, word in best], -1)

    def read(self, messages: Float[Tensor, "batch word"]) -> list[str]:
        """Each message as text. Silence is the empty string."""
        rows = self.words(messages).reshape(-1, len(self.slots)).tolist()
        return [self._sentence(row) if max(row) > SILENT else "" for row in rows]

    def _sentence(self, row: Sequence[int]) -> str:
        pairs = zip(self.slots.items(), row, strict=True)
        filled = {slot: "?" if at == SILENT else words[at] for (slot, words), at in pairs}
        return "".join(text + filled.get(slot or "", "") for text, slot in self._parts)

    def _match(self, sentence: str) -> dict[str, str]:
        choices = {slot: "|".join(map(re.escape, words)) for slot, words in self.slots.items()}
        pattern = "".join(
            re.escape(text) + (f"({choices[slot]})" if slot else "") for text, slot in self._parts
        )
        found = re.fullmatch(pattern, sentence)
        if found is None:
            raise ValueError(f"The agent cannot say {sentence!r}. It has {self}.")
        return dict(zip(self.slots, found.groups(), strict=True))


def _distinct_words(slot: str, given: Sequence[str]) -> tuple[str, ...]:
    is_list = hasattr(given, "__len__") and not isinstance(given, str | set | frozenset)
    words = tuple(map(str, given)) if is_list else ()
    if len(words) < 2 or len(set(words)) < len(words):
        raise ValueError(
            f"The slot {slot!r} needs a list of two or more different words: {given!r}."
        )
    return words
