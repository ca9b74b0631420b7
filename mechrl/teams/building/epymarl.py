"""Plain modules in the manner of PyMARL and EPyMARL."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, Unpack

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from mechrl.core.agent import Agent
from mechrl.core.errors import UnknownNameError
from mechrl.core.inputs import wants_second_argument
from mechrl.core.output import Output
from mechrl.core.tree import Tree
from mechrl.core.wrap import wrap_module
from mechrl.teams.building.wrap import TeamOptions, by_teammate, example_of, opened, wrap
from mechrl.teams.critics import Mixer, Value, side_by_side
from mechrl.teams.team import Team


def from_epymarl(
    agent: Any,
    *,
    env: Any,
    critic: Any = None,
    mixer: nn.Module | Literal["vdn"] | None = None,
    outputs: Literal["logits", "q"] | None = None,
    obs_agent_id: bool = True,
    obs_last_action: bool = False,
    global_state: bool = False,
    **options: Unpack[TeamOptions],
) -> Team:
    """A team of `RNNAgent`s, with a `CentralVCritic` or a mixer. Other options are `teams.wrap`'s.

    `agent` is one module for all, or a list with one each (`RNNNSAgent.agents`). It is called as
    `agent(inputs, hidden)`, or as `agent(inputs)` if it takes one argument. Observations and
    actions are padded to the largest, as EPyMARL pads them. Set `obs_agent_id` and
    `obs_last_action` as in the training run, and `global_state=True` if the state is the game's
    `state()` and not the observations side by side.

    `critic` is one for all, or a list. Its input is the state, then the teammate's one-hot index if
    it is shared; it is called with that, or else has the layers fc1, fc2 and fc3. `mixer` is called
    as `mixer(q, state)`, or is "vdn" for the sum. `outputs` is "q" with a mixer and "logits" with a
    critic; with neither, say which. A team with logits samples its actions.
    """
    if (critic is None) == (mixer is None) and (outputs is None or critic is not None):
        raise TypeError("Give critic= or mixer=, or neither and outputs='logits' or outputs='q'.")
    outputs = outputs or ("logits" if mixer is None else "q")
    if outputs not in ("logits", "q"):
        raise UnknownNameError("output of an EPyMARL agent", outputs, ("logits", "q"))
    with opened(env) as game:
        names, example = game.names, example_of(game)
    inputs = _Inputs(names, example, game.joint.own, obs_agent_id, obs_last_action)
    actors = {
        name: inputs.actor(name, module, outputs)
        for name, module in by_teammate("agent", agent, names).items()
    }
    reads, judge = ["state"] if global_state else [], None
    if mixer == "vdn":
        judge = Mixer.additive()
    elif isinstance(mixer, nn.Module):
        judge = Mixer(
            mixer, lambda obs, q: mixer(q[:, None], inputs.state(obs)[:, None]), reads=reads
        )
    elif mixer is not None:
        raise TypeError(f"mixer= is a module or 'vdn', but got {mixer!r}.")
    critics = {
        name: Value(module, partial(inputs.value, module, name, module is critic), reads=reads)
        for name, module in ({} if critic is None else by_teammate("critic", critic, names)).items()
    }
    return wrap(actors, critics or judge, env=env, **options)


class _Inputs:
    """What EPyMARL's controller and critic build from the observations."""

    def __init__(
        self,
        names: Sequence[str],
        example: Tree,
        own: Mapping[str, Any],
        with_id: bool,
        with_last_action: bool,
    ) -> None:
        if not all(isinstance(space, spaces.Discrete) for space in own.values()):
            raise ValueError(f"EPyMARL's agents have discrete actions, but the game has {own}.")
        self.names, self.example, self.own = names, example, own
        self.with_id, self.with_last_action = with_id, with_last_action
        self.width = max(side_by_side(example[name]).shape[1] for name in names)
        self.choices = max(int(space.n) for space in own.values())

    def actor(self, name: str, module: nn.Module, outputs: str) -> Agent:
        # RNNAgent takes a hidden state even with use_rnn off, and then never reads it.
        cells = [layer for layer in module.modules() if isinstance(layer, nn.GRUCell)]
        state = {"hidden": torch.zeros(cells[0].hidden_size)} if cells else {}
        state |= {"last_action": torch.zeros(self.choices)} if self.with_last_action else {}
        return wrap_module(
            module,
            self.example[name],
            step=partial(self._step, name, module, outputs, wants_second_argument(module)),
            state=state or None,
            feedback=self._remember_action if self.with_last_action else None,
            act="sample" if outputs == "logits" else "greedy",
        )

    def _step(
        self,
        name: str,
        module: Any,
        outputs: str,
        takes_hidden: bool,
        obs: Tree,
        state: Tree = None,
    ) -> Output:
        parts, state = [self._padded(obs)], dict(state or {})
        parts += [state["last_action"]] if self.with_last_action else []
        parts += [self._index(name, parts[0])] if self.with_id else []
        inputs = torch.cat(parts, dim=1)
        if not takes_hidden:
            scores = module(inputs)
        elif "hidden" in state:
            scores, state["hidden"] = module(inputs, state["hidden"])
        else:
            scores, _ = module(inputs, module.init_hidden().expand(inputs.shape[0], -1))
        return Output(**{outputs: scores[:, : int(self.own[name].n)]}, state=state or None)

    def _remember_action(self, state: Tree, action: Tensor, reward: Tensor) -> Tree:
        taken = functional.one_hot(action.long(), self.choices).to(state["last_action"])
        return {**state, "last_action": taken}

    def state(self, obs: Tree) -> Tensor:
        if "state" in obs:
            return side_by_side(obs["state"])
        return torch.cat([self._padded(obs[name]) for name in self.names], dim=1)

    def value(self, critic: Any, name: str, is_shared: bool, obs: Tree) -> Tensor:
        inputs = self.state(obs)
        inputs = torch.cat([inputs, self._index(name, inputs)], dim=1) if is_shared else inputs
        if not hasattr(critic, "_build_inputs"):
            return critic(inputs)
        # CentralVCritic's forward takes a whole batch of episodes, and builds these inputs from it.
        return critic.fc3(functional.relu(critic.fc2(functional.relu(critic.fc1(inputs)))))

    def _padded(self, obs: Tree) -> Tensor:
        flat = side_by_side(obs)
        spare = self.width - flat.shape[1]
        return functional.pad(flat, (0, spare)) if spare else flat

    def _index(self, name: str, like: Tensor) -> Tensor:
        one_hot = torch.eye(len(self.names), dtype=like.dtype, device=like.device)
        return one_hot[self.names.index(name)].expand(like.shape[0], -1)
