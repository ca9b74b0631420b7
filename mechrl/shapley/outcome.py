"""The return of a policy that sees only some features in one state, and all of them elsewhere."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from mechrl.core import tree
from mechrl.core.actions import Generators
from mechrl.core.errors import NotApplicableError
from mechrl.core.output import Output
from mechrl.engine.coalitions import Game, Present, Worths
from mechrl.rollouts.concepts import time_order
from mechrl.rollouts.environments import EnvPool
from mechrl.rollouts.play import Episode, Player, Tick, progress_bar
from mechrl.rollouts.rollout import Rollout
from mechrl.shapley.conditional import resampled
from mechrl.shapley.experience import NeverEndsError, draw
from mechrl.shapley.features import flatten
from mechrl.shapley.model import Returns
from mechrl.shapley.population import Population
from mechrl.shapley.subject import Rows, Subject

REPEATS, ENVS_AT_ONCE = 8, 64
# A branch stops once the discount has fallen this far, and counts as endless at this length.
NEGLIGIBLE, LONGEST_BRANCH = 1e-3, 20_000
REMEDY = "Pass gamma=0.99, or the discount that the agent was trained with."


def outcome_game(policies: Game, returns: Returns, subject: Subject, keys: Tensor) -> Game:
    """The masked policy acts at every visit, so its return solves v = reward + again x v."""

    def game(block: slice, present: Present) -> Worths:
        policy = policies(block, present)
        policy = policy / policy.sum(-1, keepdim=True)  # Or rounding would pass for an effect.
        reward, again, endless = (part[block] for part in returns)
        chance = (policy * again[:, None]).sum(-1, keepdim=True)
        lost = (policy[:, :, 0] > 1e-20) & endless[:, None]
        stuck = lost.any(-1) | (chance[:, :, 0, 0] > 1 - 1e-12)
        if stuck.any():
            number, coalition = stuck.nonzero()[0].tolist()
            action = int((lost[number, coalition] + policy[number, coalition, 0] / 2).argmax())
            raise NeverEndsError(
                f"In the state {subject.entries(keys[block])[number].tolist()}, the policy takes "
                f"action {action} when some features are hidden, and may then never end its episode. "
                f"Its undiscounted return does not exist. {REMEDY}"
            )
        return (policy * reward[:, None]).sum(-1, keepdim=True) / (1 - chance)

    return game


def played_game(
    policies: Game, population: Population, explained: Rows, seed: int
) -> tuple[Game, str]:
    """Outcomes from replaying each state's episode up to it, and taking another action there."""
    subject, branches = population.subject, Branches(population, explained, seed)
    relies_on = (
        f"{branches.repeats} run(s) from each state and action to the episode's end or time limit, "
        "with the environment's own randomness as it was in the recording"
    )
    if subject.choices:
        tried = subject.restrict(population.mean.expand(len(explained), -1), explained.keys) > 1e-20
        numbers, actions = tried.nonzero().T
        shape = (2, *tried.shape, len(branches.weights))
        found = torch.zeros(shape, dtype=torch.double)
        found[:, numbers, actions] = branches.play(numbers, actions)
        returns = Returns(found[0].mT, found[1].mT, torch.zeros_like(tried))
        return outcome_game(policies, returns, subject, explained.keys), relies_on

    def game(block: slice, present: Present) -> Worths:
        actions = policies(block, present)[:, :, 0]
        numbers = torch.arange(block.start, block.stop).repeat_interleave(actions.shape[1])
        return branches.play(numbers, actions.flatten(0, 1))[0].view(*actions.shape[:2], -1, 1)

    return game, relies_on


@dataclass(eq=False)
class _Branch:
    """One run: the recorded actions up to a row, then `action`, then the agent's own."""

    row: int
    repeat: int
    recorded: Tensor
    action: Tensor
    reward: float = 0.0
    again: float = 0.0


class Branches:
    """Plays on from recorded states. Runs that differ only in the action share their randomness."""

    def __init__(self, population: Population, explained: Rows, seed: int) -> None:
        self.subject, self.seed, source = population.subject, seed, explained.source
        if not isinstance(source, Rollout) or "seed" not in source.settings:
            raise NotApplicableError(
                "Outcomes in these states are played out by replaying their episodes, so pass "
                "rows of a rollout that mechrl.record made."
            )
        self.whole, self.watches = source.whole, population.repeats and self.subject.complete
        is_random = self.subject.act == "sample" or self.subject.epsilon or self.watches
        self.repeats = REPEATS if is_random else 1
        self.weights = resampled(self.repeats, seed) if is_random else torch.ones(1, 1).double()
        self.rows = _row_numbers(source)[:, None].repeat(1, self.repeats)
        if self.watches:
            self._vary_rows(population, explained)
        order = time_order(self.whole.episode, self.whole.step)
        self._actions, self._place = self.whole.actions[order], order.argsort()

    def _vary_rows(self, population: Population, explained: Rows) -> None:
        """Other visits to the same state differ in what is hidden from the agent, as a code is."""
        visited, generator = population.rows.source, np.random.default_rng(self.seed)
        if isinstance(visited, Rollout) and visited.columns is self.whole.columns:
            for rows, state in zip(self.rows, population.locate(explained.keys), strict=True):
                visits = _row_numbers(visited)[population.state_of == state].numpy()
                rows[:] = torch.from_numpy(np.resize(generator.permutation(visits), self.repeats))

    def play(
        self, numbers: Int[Tensor, " branch"], actions: Shaped[Tensor, "branch *parts"]
    ) -> Float[Tensor, "2 branch replicate"]:
        """The reward before the state comes again, and the discounted chance that it does."""
        steps, branches = self.whole.step, []
        for number, action in zip(numbers, actions, strict=True):
            for repeat, row in enumerate(self.rows[number].tolist()):
                recorded = self._actions[self._place[row] - steps[row] : self._place[row]]
                branches.append(_Branch(row, repeat, recorded, action.view(recorded.shape[1:])))
        with EnvPool(self.subject.agent, self.subject.env, ENVS_AT_ONCE) as pool:
            player = Player(self.subject.agent, pool, self.whole.settings["seed"], self._act)
            with progress_bar(
                len(branches), "run", "Playing outcomes", self.subject.progress
            ) as bar:
                for _ in self._run(player, branches[::-1]):
                    bar.update()
        found = torch.tensor([(each.reward, each.again) for each in branches], dtype=torch.double)
        return found.T.view(2, -1, self.repeats) @ (self.weights.T / self.weights.sum(1))

    def _act(self, output: Output, generators: Generators) -> Tensor:
        return draw(self.subject, self.subject.quantity_of(output), generators)

    def _run(self, player: Player, waiting: list[_Branch]) -> Iterator[None]:
        running: dict[Episode, _Branch] = {}
        episodes, seen = self.whole.episode, dict[Episode, Tensor]()
        while waiting or running:
            while waiting and player.has_room:
                branch = waiting.pop()
                running[player.start(int(episodes[branch.row]))] = branch
            led = [each for each, branch in running.items() if each.step <= len(branch.recorded)]
            free = [each for each, branch in running.items() if each.step > len(branch.recorded)]
            ticks = [player.advance(free)] if free else []
            if led:
                forced = [_forced(running[each], each.step) for each in led]
                ticks.append(player.advance(led, torch.stack(forced)))
            for tick in ticks:
                for place, episode in enumerate(tick.episodes):
                    if self._is_over(running[episode], tick, place, seen):
                        player.stop(episode)
                        del running[episode]
                        seen.pop(episode, None)
                        yield

    def _is_over(
        self, branch: _Branch, tick: Tick, place: int, seen: dict[Episode, Tensor]
    ) -> bool:
        """Count the step that a branch has just taken."""
        episode, gamma = tick.episodes[place], self.subject.gamma
        since = episode.step - 1 - len(branch.recorded)
        if since == 0 or (since < 0 and episode.ended):
            seen[episode] = self._require_recorded(branch, tick, place, since)
            episode.generator = np.random.default_rng([self.seed, branch.row, branch.repeat])
        if since < 0:
            return False
        if since and self.watches and torch.equal(_obs(tick, place), seen[episode]):
            branch.again = gamma**since
            return True
        branch.reward += gamma**since * float(tick.rewards[place])
        if gamma == 1 and not tick.terminated[place] and (episode.ended or since > LONGEST_BRANCH):
            raise NeverEndsError(
                f"After action {branch.action.tolist()} at step {len(branch.recorded)} of episode "
                f"{episode.index}, the policy had not ended the episode by step {episode.step}. Its "
                f"undiscounted return would only measure the time limit. {REMEDY}"
            )
        return episode.ended or gamma**since < NEGLIGIBLE

    def _require_recorded(self, branch: _Branch, tick: Tick, place: int, since: int) -> Tensor:
        now, then = _obs(tick, place), flatten(self.whole[branch.row : branch.row + 1].obs)
        if since or not torch.allclose(now, then, atol=1e-5):
            raise ValueError(
                f"Replaying episode {tick.episodes[place].index} does not lead to its recorded step "
                f"{len(branch.recorded)}. Pass the env= in which the rollout was recorded, and one "
                "that repeats itself from a seed."
            )
        return now


def _forced(branch: _Branch, step: int) -> Tensor:
    recorded = branch.recorded
    return recorded[step] if step < len(recorded) else branch.action.to(recorded.dtype)


def _obs(tick: Tick, place: int) -> Tensor:
    return flatten(tree.take(tick.inputs.obs, slice(place, place + 1)))


def _row_numbers(rollout: Rollout) -> Int[Tensor, " row"]:
    return torch.arange(len(rollout)) if rollout.rows is None else rollout.rows
