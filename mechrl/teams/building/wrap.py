"""Making a Team of actors, a critic and a game."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypedDict

import torch
from gymnasium import spaces
from torch import Tensor, nn

from mechrl.adapters.pettingzoo import make_game, team_env
from mechrl.core import tree
from mechrl.core.actions import Act, Generators
from mechrl.core.agent import Agent
from mechrl.core.errors import UnknownNameError
from mechrl.core.inputs import as_tensor
from mechrl.core.output import Output
from mechrl.core.step import Step
from mechrl.core.tree import Tree
from mechrl.core.wrap import tensors_for, wrap_module
from mechrl.rollouts.environments import env_name, is_instance, require_fit
from mechrl.rollouts.play import chooser
from mechrl.rollouts.team_env import ACTIVE, MASK, STATE, Rules, TeamEnv
from mechrl.teams.critics import Mixer, Value
from mechrl.teams.lineup import Lineup, TeamActions
from mechrl.teams.members import Member, agent_fields, entries_read
from mechrl.teams.moving import splices_of
from mechrl.teams.roster import ACTED, CRITIC, Roster
from mechrl.teams.team import Team

RESERVED_NAMES = (ACTIVE, STATE, MASK, CRITIC, ACTED, "obs")


class TeamOptions(TypedDict, total=False):
    """The options of `wrap` that do not depend on the library."""

    act: Act | None
    masked: bool
    opponents: Collection[str]
    shows: Mapping[str, Mapping[str, Any]] | None
    name: str | None


def wrap(
    actors: Any,
    critic: Any = None,
    *,
    env: Any,
    outputs: str | Sequence[str | None] | None = None,
    act: Act | None = None,
    masked: bool = True,
    opponents: Collection[str] = (),
    shows: Mapping[str, Mapping[str, Any]] | None = None,
    name: str | None = None,
) -> Team:
    """Make a Team. Its modules are not changed, and their weights are not copied.

    `actors` is one for all teammates, or a dict or a list with one each. An actor is an agent from
    `mechrl.wrap` or `mechrl.load`, or a module that takes a teammate's observation and returns its
    `outputs`: by default logits, or a continuous action. An agent whose observation is a dict with
    teammates' names as keys gets those teammates'. `critic` is a `Value`, `Q` or `Mixer`, or a dict
    or a list with one for each teammate.

    `env` is a PettingZoo game, parallel or turn-based, or a Gymnasium one with tuples for spaces:
    an id, a function that makes one, or the game itself. `masked` applies its action masks, where
    it has any. By default each teammate acts in its actor's usual way. `opponents` play, but their
    rewards and critics are not the team's. `shows` gives, for each teammate, the entries that
    describe it in others' observations and in the state, as in `{"agent_1": {"agent_0": [10, 11],
    "state": range(18, 36)}}`.
    """
    with opened(env) as game:
        _require_names(game.names, opponents)
        seen = example_of(game)
        given = by_teammate("actor", actors, game.names)
        for missing in set(game.names) - set(given):
            raise ValueError(f"{missing} has no actor. Every player in the game needs one.")
        agents = {
            n: _as_agent(n, given[n], seen[n], game.joint.own[n], outputs) for n in game.names
        }
        critics = _critics(critic, game.names)
        read = [each.reads for each in critics.values()]
        read += [entries_read(agent, game.names) for agent in agents.values()]
        has_state = any(STATE in keys for keys in read)
        rules = Rules(has_state, game.offers_masks() if masked else (), tuple(opponents))
        game = team_env(game, rules)
        example = example_of(game)
        members = {n: _member(n, agent, game, example) for n, agent in agents.items()}
        roster, name = Roster(members, critics, rules), name or f"{env_name(game)} team"
    _require_mixable(roster)
    state = roster.initial_state()
    for member in members.values():  # Each observation takes the types that its actor was given.
        own = member.agent.inputs(
            replace(member.agent.network.example, obs=member.sees(example))
        ).obs
        example |= own if member.reads else {member.name: own}
    _require_critics_fit(roster, example, state)
    agent = wrap_module(
        roster.module(roster.names, list(critics)),
        example,
        step=roster,
        state=state or None,
        feedback=roster.feedback if ACTED in state else None,
        act=act or _usual_act(roster.lineup),
        env=_source(env, rules),
        make_env=lambda game_id: team_env(make_game(game_id), rules),
        name=name,
    )
    parts = agent_fields(agent)
    parts["actions"] = TeamActions(game.action_space, lineup=roster.lineup)
    team = Team(**parts, roster=roster, shows=_entries_shown(shows or {}, game.names, example))
    edits = {n: [*splices_of(agent), *agent.edits] for n, agent in agents.items()}
    return team.edited(*(team.on(n, edit) for n, own in edits.items() for edit in own))


@contextmanager
def opened(env: Any) -> Iterator[TeamEnv]:
    """The game, for a look at its spaces. One that is made here is closed afterwards."""
    source = _source(env, Rules())
    game = source if is_instance(source) else source()
    try:
        yield game
    finally:
        if not is_instance(source):
            game.close()


def example_of(game: TeamEnv) -> Tree:
    """One row of the team's observation, in which everyone is active and may do anything."""
    obs = game.reset(seed=0)[0]
    obs |= tree.map_leaves(
        lambda flags: flags | True, {key: obs[key] for key in (ACTIVE, MASK) if key in obs}
    )
    return tree.map_leaves(
        lambda leaf: leaf if isinstance(leaf, str) else as_tensor(leaf)[None], obs
    )


def by_teammate(what: str, given: Any, names: Sequence[str]) -> dict[str, Any]:
    """One for all, or a dict or a list of them, as a dict."""
    if isinstance(given, Mapping | nn.ModuleDict):
        for name in set(map(str, given.keys())) - set(names):
            raise UnknownNameError("teammate", name, names, f"These are the keys for each {what}.")
        return {str(name): each for name, each in given.items()}
    if not isinstance(given, list | tuple | nn.ModuleList):
        return dict.fromkeys(names, given)
    if len(given) != len(names):
        raise ValueError(
            f"Got {len(given)} {what}s for {len(names)} teammates: {', '.join(names)}."
        )
    return dict(zip(names, given, strict=True))


def _source(env: Any, rules: Rules) -> Any:
    if is_instance(env):
        return team_env(env, rules)
    if not (isinstance(env, str) or callable(env)):
        raise TypeError(f"env= is a game's id, a function that makes one, or a game, not {env!r}.")
    return lambda: team_env(make_game(env) if isinstance(env, str) else env(), rules)


def _require_names(names: Sequence[str], opponents: Collection[str]) -> None:
    for name in names:
        if name in RESERVED_NAMES or hasattr(nn.Module, name) or set(name) & set("@["):
            raise ValueError(f"A teammate cannot be named {name!r}. Rename it in the game.")
    for name in {opponents} if isinstance(opponents, str) else set(opponents) - set(names):
        raise UnknownNameError("teammate", name, names, "opponents= takes a list of them.")
    if set(opponents) == set(names):
        raise ValueError("Everyone is among the opponents, which leaves no team to score.")


def _as_agent(name: str, actor: Any, obs: Tree, space: Any, outputs: Any) -> Agent:
    if isinstance(actor, Agent):
        return actor
    usual = "action" if isinstance(space, spaces.Box) else "logits"
    if isinstance(obs, Tensor) and obs.ndim > 1:  # A board or a picture may come as integers.
        obs = obs.float()
    try:
        return wrap_module(actor, obs, outputs=outputs or usual, action_space=space)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}'s actor: {error}") from error


def _member(name: str, agent: Agent, game: TeamEnv, example: Tree) -> Member:
    member = Member(name, Agent(**agent_fields(agent.unedited())), game.joint.own[name], game.names)
    alone = replace(member.agent, name=f"{name}'s actor", actions=member.actions)
    first = replace(agent.network.example, obs=member.sees(example))
    require_fit(alone, game, lambda: first, member.space)
    if agent.actions.masked and name not in game.rules.masked:
        raise ValueError(f"{name}'s actor acts under a mask, but the game gives it none.")
    if agent.feedback:
        output: Any = alone.run(alone.inputs(first))
        told = [alone.after_step(output.state, output.action, torch.tensor([r])) for r in (0, 1)]
        if not all(map(torch.equal, *map(tree.leaves, told))):
            raise ValueError(f"{name}'s actor remembers its reward, which a team does not pass on.")
    return member


def _critics(critic: Any, names: Sequence[str]) -> dict[str, Value]:
    if critic is None:
        return {}
    is_several = isinstance(critic, Mapping | list | tuple)
    critics = by_teammate("critic", critic, names) if is_several else {CRITIC: critic}
    for each in critics.values():
        if not isinstance(each, Value) or (is_several and isinstance(each, Mixer)):
            raise TypeError(
                "critic= takes teams.Value(module), teams.Q(module) or teams.Mixer(module), or a "
                f"Value or a Q for each teammate, but got {type(each).__name__}."
            )
    return critics


def _require_mixable(roster: Roster) -> None:
    if roster.critics and CRITIC not in roster.critics:
        for name in set(roster.scored) - set(roster.critics):
            raise ValueError(f"{name} has no critic. Give it one, or name it in opponents=.")
    for name in roster.scored if roster.mixes else ():
        member = roster.members[name]
        if member.decides_by != "q" or not isinstance(member.space, spaces.Discrete):
            raise ValueError(
                f"A mixer takes the Q-value of one discrete action, but {name}'s actor returns "
                f"{member.decides_by}. If those are Q-values, pass outputs='q'."
            )


def _require_critics_fit(roster: Roster, example: Tree, state: Tree) -> None:
    step = Step(roster.module(roster.names, list(roster.critics)), roster)
    obs, state = tensors_for(example, step), tree.take(tensors_for(state, step), None)
    try:
        with step.borrowed(grad=False):
            roster(obs, state)
    except (RuntimeError, IndexError) as error:
        shapes = {key: tuple(x.shape[1:]) for key, x in tree.named_leaves("obs", example).items()}
        raise ValueError(
            f"The critic fails on rows of {shapes}: {error}. Say how it is called with a function, "
            "as in teams.Value(critic, lambda obs: critic(...))."
        ) from error


def _usual_act(lineup: Lineup) -> Act:
    acts = {member.agent.act for member in lineup.members.values()}
    if len(acts) == 1 and isinstance(only := acts.pop(), str):
        return only
    choosers: dict[str, Callable[..., Any]] = {
        name: chooser(replace(member.agent, actions=member.actions), member.agent.act)
        for name, member in lineup.members.items()
    }

    def each_in_its_way(output: Output, generators: Generators) -> Tensor:
        chosen = {n: choose(lineup.narrow(output, n), generators) for n, choose in choosers.items()}
        return lineup.joint.join({name: as_tensor(x).cpu() for name, x in chosen.items()})

    return each_in_its_way


def _entries_shown(
    shows: Mapping[str, Mapping[str, Any]], names: Sequence[str], example: Tree
) -> dict[str, dict[str, Tensor]]:
    found: dict[str, dict[str, Tensor]] = {}
    for name, places in by_teammate("entry of shows=", shows, names).items():
        for key, entries in places.items():
            if key not in example or key in (ACTIVE, MASK):
                raise UnknownNameError("observation", key, set(example) - {ACTIVE, MASK})
            size = example[key].numel()
            try:
                index = entries if isinstance(entries, slice) else torch.as_tensor(list(entries))
                found.setdefault(name, {})[key] = torch.arange(size)[index]
            except IndexError as error:
                raise ValueError(
                    f"shows= names entries that {key} lacks: it has {size}."
                ) from error
    return found
