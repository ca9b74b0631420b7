"""A recurrent policy with a message channel to itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from mechrl.core import tree
from mechrl.core.agent import Agent
from mechrl.core.errors import UnknownNameError, require_positive
from mechrl.core.inputs import as_tensor
from mechrl.core.output import Output, read_output
from mechrl.core.tree import Tree
from mechrl.core.wrap import wrap_module
from mechrl.selftalk.vocabulary import Vocabulary

# {"memory": the policy's own state, "message": what it said at the step before}
State: TypeAlias = dict[str, Tree]
Message: TypeAlias = Float[Tensor, "*batch word"]


class Decoder(nn.Module):
    """Fills the slots in order, each from the memory and the words before it."""

    def __init__(self, width: int, sizes: Sequence[int], hidden: int) -> None:
        super().__init__()
        self.sizes = list(sizes)
        self.slots = nn.ModuleList(
            nn.Sequential(
                nn.Linear(width + sum(sizes[:at]), hidden), nn.ReLU(), nn.Linear(hidden, size)
            )
            for at, size in enumerate(sizes)
        )

    def forward(self, memory: Float[Tensor, "*batch width"]) -> Message:
        """The likeliest word for each slot. No gradient passes, so only labels shape its meaning."""
        known = memory.detach()
        for slot in self.slots:
            logits = slot(known).detach()
            word = torch.zeros_like(logits).scatter(-1, logits.argmax(-1, keepdim=True), 1.0)
            known = torch.cat([known, word], -1)
        return known[..., memory.shape[-1] :]

    def logits(self, memory: Float[Tensor, "*batch width"], truth: Message) -> list[Tensor]:
        """Each slot's logits, given the true words before it."""
        return [
            slot(torch.cat([memory, truth[..., : sum(self.sizes[:at])]], -1))
            for at, slot in enumerate(self.slots)
        ]


class SelfTalk(nn.Module):
    """Decodes a message from a policy's memory at each step, and lets it hear that at the next.

    Causal Self-Talk: Roy, Kim and Rabinowitz, 2022 (arXiv 2211.09937). The call is
    `talk(obs, state) -> Output`, whose state is `{"memory": ..., "message": ...}`.

    The policy is called as `policy(obs, memory)`, and returns `outputs`, named as in `mechrl.wrap`.
    `state` is one environment's initial memory, with no batch axis. A rollback goes to a fixed copy of
    it. `batch_axis` is where the policy's memory has its batch: 1 for `nn.LSTM` and `nn.GRU`. In the
    state it is always first. `hidden` is the width of the decoder's hidden layers.

    `hear` is where the message goes in. "state" adds a learned embedding to the memory's first tensor.
    That starts at zero, so it suits any policy as it is, trained or not. "obs" appends the message to
    a vector observation, or puts it in a dict under "message", and the policy must have room for it.
    None only reads the message out, as the plain decoder does.
    """

    def __init__(
        self,
        policy: nn.Module,
        vocabulary: Vocabulary,
        *,
        state: Tree,
        outputs: Sequence[str | None] = ("logits", "value", "state"),
        hear: Literal["state", "obs"] | None = "state",
        batch_axis: int = 0,
        hidden: int = 64,
    ) -> None:
        super().__init__()
        require_positive(hidden=hidden)
        if not isinstance(vocabulary, Vocabulary):
            raise TypeError(f"Expected a Vocabulary(room=[...]), but got {vocabulary!r}.")
        if hear not in ("state", "obs", None):
            raise UnknownNameError("place to hear at", hear, ("state", "obs"), "None works too.")
        initial = tree.map_leaves(lambda leaf: as_tensor(leaf).detach().clone(), state)
        if "state" not in outputs or not _floats(initial):
            raise ValueError(
                "Self-talk needs a recurrent policy: give one environment's initial memory as "
                "state=, and name the next one 'state' in outputs=."
            )
        self.policy, self.vocabulary, self.outputs, self.hear = policy, vocabulary, outputs, hear
        self._initial, self.batch_axis = initial, batch_axis
        sizes = [leaf.numel() for leaf in _floats(initial)]
        self.decoder = Decoder(sum(sizes), vocabulary.sizes, hidden)
        if hear == "state":
            self.embedding = nn.Parameter(torch.zeros(vocabulary.size, sizes[0]))
        self.message = nn.Identity()  # A site for what is said.
        weight = next(policy.parameters(), _floats(initial)[0])
        self.to(weight.device, weight.dtype)

    def initial_state(self, batch: int) -> State:
        """The initial memory and silence, for `batch` environments."""
        state = self.placed({"memory": self._initial, "message": torch.zeros(self.vocabulary.size)})
        return tree.map_leaves(torch.clone, tree.repeat(state, batch))

    def placed(self, tensors: Tree) -> Tree:
        """On the module's device, with floats in its dtype."""
        weight = next(self.decoder.parameters())
        return tree.map_leaves(
            lambda leaf: leaf.to(weight if leaf.is_floating_point() else weight.device), tensors
        )

    def forward(self, obs: Tree, state: State) -> Output:
        if not (isinstance(state, Mapping) and state.keys() == {"memory", "message"}):
            raise TypeError("The state holds memory and message. Start from initial_state(batch).")
        output = self.listen(obs, state)
        message = self.message(self.decoder(self.flat(output.state)))
        return replace(output, state={"memory": output.state, "message": message})

    def listen(self, obs: Tree, state: State) -> Output:
        """The policy's own step, on hearing the state's message."""
        memory, message = state["memory"], state["message"]
        if self.hear == "obs":
            obs = _appended(obs, message)
        elif self.hear == "state":
            first = _floats(memory)[0]
            nudged = first + (message @ self.embedding).view(first.shape)
            memory = _with_first_float(memory, nudged)
        output = read_output(self._call_policy(obs, memory), self.outputs)
        if output.mean is not None and output.std is not None:  # One std may serve every row.
            output = replace(output, std=output.std.expand_as(output.mean))
        # In the initial memory's order, since a dict's first tensor is the one that hears.
        memory = tree.map_leaves(lambda _, leaf: leaf, self._initial, output.state)
        return replace(output, state=_moved(memory, self.batch_axis, 0))

    def _call_policy(self, obs: Tree, memory: Tree) -> Any:
        memory = _moved(memory, 0, self.batch_axis)
        try:
            return self.policy(obs, memory)
        except RuntimeError as error:
            seen, held = ([tuple(x.shape) for x in tree.leaves(each)] for each in (obs, memory))
            error.add_note(
                f"SelfTalk gave the policy observations {seen} and a memory {held}. state= has no "
                "batch axis: for nn.LSTM and nn.GRU it is [layer, unit], with batch_axis=1. With "
                f"hear='obs' the policy needs {self.vocabulary.size} more inputs."
            )
            raise

    def flat(self, memory: Tree, batch_axes: int = 1) -> Float[Tensor, "*batch width"]:
        """All of the memory's floats side by side."""
        leaves = [leaf.reshape(*leaf.shape[:batch_axes], -1) for leaf in _floats(memory)]
        return leaves[0] if len(leaves) == 1 else torch.cat(leaves, -1)

    def reset(self, state: State, where: Bool[Tensor, " batch"]) -> State:
        """The state with new episodes begun in the rows `where`."""
        return _chosen(where, self.initial_state(tree.row_count(state)), state)

    def roll_back(self, state: State, where: Bool[Tensor, " batch"]) -> State:
        """The state with the memory of the rows `where` back at its start, and the message kept."""
        return {"memory": self.reset(state, where)["memory"], "message": state["message"]}

    def wrap(self, example: Any, **options: Any) -> Agent:
        """An Agent, given a batch of observations. The options are those of `mechrl.wrap`."""
        options = {"name": type(self.policy).__name__, **options}
        return wrap_module(self, example, state=tree.take(self.initial_state(1), 0), **options)


def channel_of(agent: Agent) -> SelfTalk:
    module = getattr(agent, "module", None)
    if not isinstance(module, SelfTalk):
        raise TypeError(
            f"{getattr(agent, 'name', type(agent).__name__)} is not an agent with a message channel. "
            "Train its policy inside a mechrl.selftalk.SelfTalk, and pass talk.wrap(example)."
        )
    return module


def _floats(memory: Tree) -> list[Tensor]:
    return [leaf for leaf in tree.leaves(memory) if leaf.is_floating_point()]


def _moved(memory: Tree, source: int, destination: int) -> Tree:
    if source == destination:
        return memory
    return tree.map_leaves(lambda leaf: leaf.movedim(source, destination).contiguous(), memory)


def _with_first_float(memory: Tree, new: Tensor) -> Tree:
    waiting = [new]
    return tree.map_leaves(
        lambda leaf: waiting.pop() if waiting and leaf.is_floating_point() else leaf, memory
    )


def _appended(obs: Tree, message: Message) -> Tree:
    if isinstance(obs, Mapping) and "message" not in obs:
        return {**obs, "message": message}
    if not (isinstance(obs, Tensor) and obs.ndim == 2):
        raise ValueError(
            "hear='obs' needs observations of shape [batch, feature], or a dict without a "
            "'message'. For any other kind, use hear='state'."
        )
    return torch.cat([obs, message], -1)


def _chosen(where: Any, new: Tree, old: Tree) -> Tree:
    rows, batch = as_tensor(where).bool(), tree.row_count(old)
    if rows.shape != (batch,):
        raise ValueError(f"Expected a flag for each of {batch} rows, not {tuple(rows.shape)}.")
    return tree.map_leaves(
        lambda a, b: torch.where(rows.to(b.device).view(-1, *[1] * (b.ndim - 1)), a, b), new, old
    )
