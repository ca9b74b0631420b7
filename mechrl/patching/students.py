"""What a policy can be distilled into: the user's network, or a decision tree."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechrl.core import tree
from mechrl.core.actions import ILLEGAL, Act
from mechrl.core.agent import Agent
from mechrl.core.errors import DivergedError
from mechrl.core.inputs import Inputs
from mechrl.core.output import Output
from mechrl.core.step import forked_random_state
from mechrl.core.tree import Tree
from mechrl.core.wrap import wrap_module
from mechrl.patching.copying import copied

BATCH = 64


class TreePolicy(nn.Module):
    """A fitted scikit-learn tree as a module, over an observation's entries laid end to end.

    It returns a leaf's action, or the log of each action's weight in the leaf.
    """

    feature: Tensor
    threshold: Tensor
    branches: Tensor
    answer: Tensor

    def __init__(self, estimator: Any, shape: Sequence[int]) -> None:
        super().__init__()
        self.estimator, nodes = estimator, estimator.tree_
        answer = torch.tensor(nodes.value).float().flatten(1)
        if hasattr(estimator, "classes_"):
            by_action = answer.new_zeros(len(answer), *shape)
            by_action[:, estimator.classes_] = answer
            answer = by_action.clamp_min(torch.finfo().tiny).log()
        branches = torch.stack(
            [torch.tensor(x) for x in (nodes.children_left, nodes.children_right)]
        )
        # A leaf leads to itself, so that all rows can take the same number of steps.
        self.register_buffer("branches", branches.where(branches >= 0, torch.arange(len(answer))))
        self.register_buffer("feature", torch.tensor(nodes.feature).clamp_min(0))
        self.register_buffer("threshold", torch.tensor(nodes.threshold))
        self.register_buffer("answer", answer.view(-1, *shape))

    def forward(self, obs: Tree) -> Float[Tensor, "batch *answer"]:
        entries = _flat(obs)
        node = entries.new_zeros(len(entries), dtype=torch.long)
        for _ in range(self.estimator.get_depth()):
            tested = entries.gather(1, self.feature[node, None])[:, 0]
            node = self.branches[(tested > self.threshold[node]).long(), node]
        return self.answer[node]

    def rules(self, names: Sequence[str] | None = None) -> str:
        """The tree as text, with a name for each entry of the observation."""
        from sklearn.tree import export_text

        depth = self.estimator.get_depth()
        return export_text(self.estimator, feature_names=names, max_depth=depth, decimals=3)


@dataclass(frozen=True, eq=False)
class TreeLearner:
    """VIPER: each state counts for as much as the worst action would lose there."""

    teacher: Agent
    template: Any
    seed: int

    def __post_init__(self) -> None:
        from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

        scores = _example_output(self.teacher).scores
        needed = DecisionTreeRegressor if scores is None else DecisionTreeClassifier
        if not isinstance(self.template, needed):
            raise TypeError(
                f"This agent's student is a torch.nn.Module or a {needed.__name__}, but got "
                f"{type(self.template).__name__}."
            )
        if scores is not None and scores.ndim > 2:
            raise ValueError("A tree cannot learn actions of several parts. Distil into a network.")

    def fit(self, states: Inputs, wanted: Output) -> Agent:
        from sklearn.base import clone

        estimator, scores, actions = clone(self.template), wanted.scores, _answer(wanted, "action")
        if estimator.random_state is None:
            estimator.set_params(random_state=self.seed)
        labels = actions.reshape(len(actions), -1).squeeze(1).numpy()
        weights = None if scores is None else stakes(scores).numpy()
        estimator.fit(_flat(states.obs).numpy(), labels, sample_weight=weights)
        policy = TreePolicy(estimator, _answer(wanted).shape[1:])
        return _as_agent(self.teacher, policy, 1, "greedy")


def stakes(scores: Float[Tensor, "state action"]) -> Float[Tensor, " state"]:
    """The best legal action's Q-value less the worst's. Logits are Q-values up to a constant."""
    best = scores.amax(1, keepdim=True)
    return best[:, 0] - scores.where(scores > ILLEGAL, best).amin(1)


class NetworkLearner:
    """Trains a copy of the user's module, which goes on from one round to the next."""

    def __init__(
        self, teacher: Agent, module: nn.Module, epochs: int, learning_rate: float, seed: int
    ) -> None:
        self.teacher, self.epochs, self.module = teacher, epochs, copied(module)[0]
        self.generator = torch.Generator().manual_seed(seed)
        self.optimiser = torch.optim.Adam(self.module.parameters(), lr=learning_rate)
        self.device = next(self.module.parameters()).device
        example = tree.map_leaves(
            lambda x: x.to(self.device, copy=True), teacher.network.example.obs
        )
        with forked_random_state(self.device), torch.no_grad():
            returned = self.module.eval()(example)
        self.items = len(returned) if isinstance(returned, tuple | list) else 1
        given = _answer(_example_output(self._agent())).shape[1:]
        needed = _answer(_example_output(teacher)).shape[1:]
        if given != needed:
            raise ValueError(
                f"The student must return logits or actions of shape {tuple(needed)} for each row, "
                f"first if it returns several things, but returned shape {tuple(given)}."
            )

    def fit(self, states: Inputs, wanted: Output) -> Agent:
        for_dropout = int(torch.randint(2**31, (), generator=self.generator))
        with forked_random_state(self.device, for_dropout), torch.enable_grad():
            self.module.train()
            for _ in range(self.epochs):
                order = torch.randperm(len(states), generator=self.generator)
                # Equal batches, since batch norm cannot train on a last one of a single row.
                for rows in order.tensor_split(max(len(states) // BATCH, 1)):
                    self.optimiser.zero_grad()
                    self._loss(states[rows], wanted[rows]).backward()
                    self.optimiser.step()
        self.optimiser.zero_grad()
        return self._agent()

    def _loss(self, states: Inputs, wanted: Output) -> Float[Tensor, ""]:
        obs, mask = tree.map_leaves(lambda x: x.to(self.device), (states.obs, states.mask))
        returned, goal = tree.leaves(self.module(obs))[0], _answer(wanted).to(self.device)
        if wanted.scores is None:
            loss = nn.functional.mse_loss(returned.reshape(goal.shape), goal)
        else:
            logits = _answer(self.teacher.actions.complete(Output(logits=returned), mask))
            best = nn.functional.one_hot(goal.argmax(-1), goal.shape[-1])
            chances = best if wanted.logits is None else goal.softmax(-1)
            loss = -(chances * logits.log_softmax(-1)).sum(-1).mean()
        if not loss.isfinite():
            raise DivergedError("The student's loss became NaN or infinite. Lower learning_rate=.")
        return loss

    def _agent(self) -> Agent:
        samples = self.teacher.act == "sample" and _example_output(self.teacher).logits is not None
        module = copied(self.module)[0]
        return _as_agent(self.teacher, module.eval(), self.items, "sample" if samples else "greedy")


def _as_agent(teacher: Agent, module: nn.Module, items: int, act: Act) -> Agent:
    """Only the first thing that the module returns was trained, so the rest are skipped."""
    first = "mean" if _example_output(teacher).scores is None else "logits"
    student = wrap_module(
        module,
        teacher.network.example.obs,
        outputs=(first, *[None] * (items - 1)),
        act=act,
        action_space=teacher.actions.space,
        masked=teacher.actions.masked,
    )
    return replace(
        student, name=f"student of {teacher.name}", env=teacher.env, make_env=teacher.make_env
    )


def _example_output(agent: Agent) -> Output:
    return agent(agent.network.example.obs)


def _answer(output: Output, part: str = "scores") -> Tensor:
    """The scores of a discrete agent, or else the action."""
    return next(x for x in (getattr(output, part), output.action) if x is not None)


def _flat(obs: Tree) -> Float[Tensor, "batch entry"]:
    return torch.cat([leaf.reshape(len(leaf), -1).float() for leaf in tree.leaves(obs)], dim=1)
