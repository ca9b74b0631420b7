"""Teaching a smaller policy to act as an agent does, in the states that it gets itself into."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor, nn

from mechrl.core import tree
from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.errors import require_memory, require_positive
from mechrl.core.inputs import Inputs
from mechrl.core.intervals import Estimate, jackknife
from mechrl.core.output import Output
from mechrl.core.result import Result
from mechrl.engine.blocks import run_in_blocks
from mechrl.patching.students import NetworkLearner, TreeLearner, TreePolicy
from mechrl.rollouts.environments import EnvPool, EnvSource
from mechrl.rollouts.evaluation import Comparison, Evaluation, evaluate
from mechrl.rollouts.play import Episode, Player, Tick, progress_bar
from mechrl.rollouts.recording import record
from mechrl.rollouts.replay import replay
from mechrl.rollouts.totals import play_out, play_settings

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

DRIVERS = ("teacher", "student")
# Continuous actions agree within this share of the spread of the teacher's.
CLOSE = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class Distillation(Result):
    """A student beside its teacher, on seeds that played no part in training or choosing it.

    `comparison` has the teacher first. For the episodes that each of the two plays, `matches` counts
    the steps at which the teacher's greedy action is the student's, then those at which it is one
    constant action. `rounds` holds the validation returns by which the student was chosen.
    """

    comparison: Comparison
    matches: Float[Tensor, "driver episode 2"]
    rounds: Float[Tensor, "round episode"]
    size: dict[str, int]

    @property
    def values(self) -> Float[Tensor, " episode"]:
        """The student's return minus the teacher's."""
        return self.comparison.values

    @property
    def agreement(self) -> Estimate:
        """The share of the student's own steps at which it acts as the teacher would."""
        return self._share(DRIVERS.index("student"), 0)

    def _share(self, driver: int, column: int) -> Estimate:
        steps = (self.comparison.first, self.comparison.second)[driver].lengths
        sums = torch.stack([self.matches[driver, :, column], steps], dim=1).double()
        mean, low, high = map(float, jackknife(sums, lambda x: x[..., 0] / x[..., 1]))
        return Estimate(mean, max(low, 0.0), min(high, 1.0))

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        rows = {
            "teacher's return": self.comparison.first.estimate,
            "student's return": self.comparison.second.estimate,
            "student minus teacher": self.comparison.estimate,
        }
        for driver, name in enumerate(DRIVERS):
            rows[f"agreement in the {name}'s states"] = self._share(driver, 0)
            rows[f"a constant action's, in the {name}'s states"] = self._share(driver, 1)
        return pd.DataFrame({"measure": name, **row._asdict()} for name, row in rows.items())

    def plot(self) -> "alt.TopLevelMixin":
        from mechrl.core.charts import samples_chart

        both = (self.comparison.first, self.comparison.second)
        returns = {name: each.returns for name, each in zip(DRIVERS, both, strict=True)}
        chart = samples_chart(returns, "Return on held-out seeds", [each.cut for each in both])
        return chart.properties(title=f"Agreement {self.agreement:.1%}")


def distil(
    teacher: Agent,
    student: Any,
    env: EnvSource = None,
    *,
    rounds: int = 10,
    steps: int = 2000,
    episodes: int = 30,
    max_steps: int | None = None,
    epochs: int = 5,
    learning_rate: float = 1e-3,
    seed: int = 0,
    act: Act | None = None,
    progress: bool = True,
) -> tuple[Agent, Distillation]:
    """Train a student by DAgger (Ross et al. 2011), and return it with its held-out scores.

    The teacher plays the first round and the latest student each later one. The teacher labels every
    state, and the student learns from all of them. The round with the best validation return wins.
    A student has no memory, so it cannot follow a teacher that depends on its own.

    `student` is an `nn.Module` from the teacher's observations to logits or a continuous action, or a
    scikit-learn decision tree, whose samples are weighted as in VIPER (Bastani et al. 2018). It is
    copied, and not changed. A network makes `epochs` passes over all states in each round, with Adam
    at `learning_rate`.

    Each round adds `steps` states and is validated on `episodes` episodes. As many others score the
    winner: those that `mechrl.compare` plays with this `seed`. `act` is how the teacher plays; a
    network samples its actions too if the teacher samples from logits.
    """
    require_positive(rounds=rounds, steps=steps, episodes=episodes, epochs=epochs)
    teacher = teacher if act is None else replace(teacher, act=act)
    row = sum(leaf.nbytes for leaf in tree.leaves(teacher.network.example.obs))
    # Joining rounds copies them, and a tree reads a pixel as four bytes.
    size = rounds * steps * row * (2 if isinstance(student, nn.Module) else 6)
    require_memory(size, f"Keeping {rounds * steps:,} states", "Lower steps= or rounds=.")
    learning, validation, *playing = (
        np.random.SeedSequence(seed).generate_state(rounds + 2).tolist()
    )
    learner = (
        NetworkLearner(teacher, student, epochs, learning_rate, learning)
        if isinstance(student, nn.Module)
        else TreeLearner(teacher, student, learning)
    )
    quiet: dict[str, Any] = {"max_steps": max_steps, "progress": False}
    player, best, seen, labels = teacher, teacher, [], []
    returns: list[Tensor] = []
    with progress_bar(rounds, "round", "Distilling", progress) as bar:
        for round_seed in playing:
            played = record(player, env, steps, sites=[], seed=round_seed, **quiet)
            if teacher.recurrent and player is not teacher:
                played = replay(teacher, played, sites=[], progress=False)
            inputs = teacher.inputs(played)
            labels.append(replace(run_in_blocks(teacher, inputs), state=None).map(Tensor.cpu))
            seen.append(tree.map_leaves(Tensor.cpu, (inputs.obs, None, inputs.mask)))
            player = learner.fit(Inputs(*tree.concatenate(seen)), Output.concatenate(labels))
            returns.append(evaluate(player, env, episodes, seed=validation, **quiet).returns)
            best = player if all(returns[-1].mean() >= each.mean() for each in returns) else best
            bar.update()
    usual, within = _usual_action(cast(Tensor, labels[0].action))
    scored = []
    for driver in (teacher, best):
        with EnvPool(driver, env, None) as pool:
            judge = _Judge(driver, pool, seed, episodes, teacher, best, usual, within)
            totals = play_out(judge, range(episodes), max_steps, progress)[:3]
            settings = play_settings(driver, pool, seed, None, max_steps)
        scored.append((Evaluation(*totals, settings=settings), judge.matches))
    (first, second), matches = zip(*scored, strict=True)
    settings = {**first.settings, "rounds": rounds, "steps": steps, "agree_within": within}
    comparison = Comparison(first, second, settings=first.settings)
    return best, Distillation(
        comparison,
        torch.stack(matches),
        torch.stack(returns),
        _size(best.module),
        settings=settings,
    )


class _Judge(Player):
    """Plays the teacher or the student, and asks the other what it would have done at each step."""

    def __init__(
        self,
        driver: Agent,
        pool: EnvPool,
        seed: int,
        episodes: int,
        teacher: Agent,
        student: Agent,
        usual: Shaped[Tensor, "*parts"],
        within: float,
    ) -> None:
        super().__init__(driver, pool, seed)
        self.teaching, self.usual, self.within = driver is teacher, usual, within
        self.other = student if self.teaching else teacher
        self.memory, self.matches = self.other.initial_state(episodes), torch.zeros(episodes, 2)

    def ticks(self, plan: Callable[[], Sequence[Episode]]) -> Iterator[Tick]:
        for tick in super().ticks(plan):
            rows = [episode.index for episode in tick.episodes]
            other = self.other(replace(tick.inputs, state=tree.take(self.memory, rows)))
            state = self.other.after_step(other.state, tick.actions, torch.from_numpy(tick.rewards))
            for held, new in zip(tree.leaves(self.memory), tree.leaves(state), strict=True):
                held[rows] = new.to(held.dtype)
            both = [cast(Tensor, output.action).cpu() for output in (tick.output, other)]
            wanted, given = both if self.teaching else both[::-1]
            agree = [self._agree(wanted, actions) for actions in (given, self.usual)]
            self.matches[rows] += torch.stack(agree, dim=1)
            yield tick

    def _agree(self, wanted: Tensor, given: Tensor) -> Bool[Tensor, " batch"]:
        return (wanted - given).reshape(len(wanted), -1).float().norm(dim=1) <= self.within


def _usual_action(actions: Shaped[Tensor, "state *parts"]) -> tuple[Tensor, float]:
    """The control's one action, and how far apart two actions may be and still agree."""
    if not actions.is_floating_point():
        return actions.mode(0).values, 0.0
    return actions.median(0).values, CLOSE * float(actions.var(0, correction=0).sum().sqrt())


def _size(module: nn.Module) -> dict[str, int]:
    if isinstance(module, TreePolicy):
        return {
            "leaves": int(module.estimator.get_n_leaves()),
            "depth": module.estimator.get_depth(),
        }
    return {"parameters": sum(weight.numel() for weight in module.parameters())}
