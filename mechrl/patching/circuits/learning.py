"""Learning a circuit of nodes that can play on its own."""

from typing import Literal, TypeAlias, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core import targets
from mechrl.core.actions import Act
from mechrl.core.agent import Agent, SiteNames
from mechrl.core.edits import Edit
from mechrl.core.errors import UnknownNameError, require_positive
from mechrl.core.inputs import Context, Inputs
from mechrl.core.output import Output
from mechrl.core.targets import PerRow
from mechrl.patching.circuits import sampling
from mechrl.patching.circuits.circuit import Circuit, holding
from mechrl.patching.circuits.masks import Learner, Lesson, against, outputs_on
from mechrl.patching.circuits.nodes import along, by_part, edges_among, flatten, hidden_sites
from mechrl.patching.circuits.runs import Pairs, divergence, site_means
from mechrl.patching.circuits.scores import attributions
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.play import act_name, progress_bar
from mechrl.rollouts.recording import record
from mechrl.rollouts.rollout import Rollout

Hold: TypeAlias = Literal["fitted", "mean", "zero"]

# The sizes on the way down, as shares of all nodes.
SHARES = (0.7, 0.5, 0.35, 0.25, 0.15, 0.1)
# The size that was asked for gets this many rounds, and each other size one.
ROUNDS = 4
STATES_SAMPLED, STATES_ATTRIBUTED = 512, 32
# Far from the seeds that a user will test on.
PLAY_SEEDS = 1_000_000


def learn_circuit(
    agent: Agent,
    rollout: Rollout,
    sites: SiteNames | None = None,
    *,
    size: float = 0.25,
    hold: Hold = "fitted",
    env: EnvSource = None,
    play_steps: int = 1000,
    updates: int = 120,
    held_out: float = 0.25,
    controls: int = 3,
    act: Act | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Circuit:
    """Shrink a mask over the nodes while keeping the policy close to the whole network's.

    The weights do not change. After each round the circuit plays, and half of the later updates are
    on the states that it met. A recurrent agent's ablated units are ablated in its memory too.

    Args:
        rollout: The agent's own play. Some of its episodes are held out for the curve.
        size: A number of nodes, or a share of them.
        hold: What an ablated node holds: its "mean", "zero", or constants "fitted" to the policy.
            No constant tells the agent anything about the state, but fitted ones act as new biases,
            so the random circuits get theirs fitted too.
        play_steps: Steps to play after each round, in `env` or the agent's own; 0 for none.
        updates: Gradient steps on the mask in each round.
    """
    _check(agent, rollout, hold, env, play_steps)
    require_positive(updates=updates, controls=controls)
    hidden, generator = hidden_sites(agent, sites), torch.Generator().manual_seed(seed)
    fitted, test = (rollout[x] for x in sampling.split([rollout.episode], held_out, generator))
    sample, test = (
        x[torch.randperm(len(x), generator=generator)[:STATES_SAMPLED]] for x in (fitted, test)
    )
    held = {s: x * (hold != "zero") for s, x in site_means(agent, fitted, hidden).items()}
    varies = sampling.varying(agent, sample, hidden)
    places = {site: sampling.random_places(x, controls, generator) for site, x in varies.items()}
    total = len(flatten(varies))
    count = sampling.as_count(size, total, "node")
    counts = sorted(
        {count, *(max(int(share * total), 1) for share in SHARES)} - {total}, reverse=True
    )

    greedy = act_name(agent, act) == "greedy" and agent(sample[:1]).scores is not None
    measure, wanted = regret if greedy else divergence, outputs_on(agent, test)
    context = against(wanted, Inputs(test.step))

    def distance(edits: list[Edit]) -> Float[Tensor, " state"]:
        return measure(outputs_on(agent.edited(*edits), test), context).cpu()

    spread = _spread(agent, sample, held) * (hold == "fitted")
    learner = Learner(agent, held, spread, controls + 1, greedy, generator)
    lessons, now = [Lesson.of(agent, fitted)], float(total)
    kept, shifts = [torch.ones(controls + 1, total, dtype=torch.bool)], [learner.shifts]

    def lesson() -> Lesson:
        """In equal parts the agent's play and the latest circuits'."""
        draw = int(torch.randint(2 * len(lessons), (), generator=generator))
        return lessons[draw if draw < len(lessons) and len(lessons) > 1 else 0]

    def edits(nodes: Tensor, shift: Tensor) -> list[Edit]:
        return holding(agent, learner.by_site(nodes[None]), learner.held_by_site(shift[None]))

    empty = distance(edits(~kept[0][0], shifts[0][0]))
    sampling.require_gap(empty, "node")
    rounds = [each for each in counts for _ in range(ROUNDS if each == count else 1)]
    with progress_bar(len(rounds), "round", "Learning", progress) as bar:
        for number, goal in enumerate(rounds):
            for update in range(updates):  # The size falls in the first half of a round.
                learner.select(
                    lesson(), goal + (now - goal) * max(1 - 2 * (update + 1) / updates, 0)
                )
            nodes, now = learner.strongest(goal), goal
            if goal not in rounds[number + 1 :]:
                arms = [
                    sampling.with_controls(x, places[s]) for s, x in learner.by_site(nodes).items()
                ]
                kept.append(torch.cat(arms, dim=1))
                settling = (updates // (1 if goal == count else 4)) * (hold == "fitted")
                for arm, each in enumerate(kept[-1]):
                    for update in range(settling):
                        learner.settle(lesson(), each, arm, 2 * (1 - update / settling))
                shifts.append(learner.shifts)
            if play_steps and number + 1 < len(rounds):
                played = record(
                    agent.edited(*edits(nodes, learner.shifts[0])),
                    env,
                    play_steps,
                    sites=[],
                    seed=PLAY_SEEDS + seed * len(rounds) + number,
                    act=act,
                    max_steps=rollout.settings.get("max_steps"),
                    progress=False,
                )
                lessons = [lessons[0], *lessons[1:][-ROUNDS:], Lesson.of(agent, played)]
            bar.update()

    all_kept, all_shifts = torch.stack(kept[::-1]), torch.stack(shifts[::-1])
    circuits = zip(all_kept.flatten(0, 1), all_shifts.flatten(0, 1), strict=True)
    distances = torch.stack(
        [empty * 0 if x.all() else distance(edits(x, shift)) for x, shift in circuits]
    )
    sizes = [*counts[::-1], total]
    # Only for the drawing: how much each edge carries in the whole network.
    pairs = Pairs(agent, sample[:STATES_ATTRIBUTED], "mean", hidden, None, None)
    scores, _ = attributions(pairs, targets.chosen_action, "edge", None)
    edges = [edges_among(learner.by_site(x), pairs.links) for x in all_kept[:, 0]]
    settings = pairs.settings(measure) | {"ablation": hold, "method": "learned", "by": "node"}
    settings |= {"updates": updates, "play_steps": play_steps, "seed": seed}
    return Circuit(
        sizes,
        sizes.index(count),
        distances.unflatten(0, (len(sizes), -1)),
        empty,
        test.episode,
        learner.by_site(all_kept),
        {site: x.cpu() for site, x in learner.held_by_site(all_shifts).items()},
        list(pairs.links),
        [torch.stack([each[sites] for each in edges]) for sites in pairs.links],
        [scores[sites].abs().mean(0) for sites in pairs.links],
        settings=settings | {"found_on": len(fitted), "tested_on": len(test)},
    )


def regret(output: Output, context: Context) -> PerRow:
    """How far the greedy action falls short of the best, by the unedited agent's logits or Q-values."""
    scores, action = (
        torch.as_tensor(context.baseline.scores),
        torch.as_tensor(output.scores).argmax(-1),
    )
    shortfall = scores.amax(-1) - scores.gather(-1, action[..., None])[..., 0]
    return shortfall.reshape(len(scores), -1).sum(1)


def _check(agent: Agent, rollout: Rollout, hold: str, env: EnvSource, play_steps: int) -> None:
    if not isinstance(rollout, Rollout):
        raise TypeError(
            f"learn_circuit needs a rollout from mechrl.record, but got {type(rollout).__name__}."
        )
    if hold not in get_args(Hold):
        raise UnknownNameError("way to hold a node", hold, get_args(Hold))
    require_positive(play_steps=play_steps or None)
    if play_steps and env is None and agent.env is None:
        raise ValueError(f"{agent.name} has no environment to play in. Pass env=, or play_steps=0.")


def _spread(agent: Agent, sample: Rollout, sites: dict[str, Tensor]) -> Float[Tensor, " entry"]:
    """For each entry of each site, its node's standard deviation over states."""
    _, cache = agent.run_with_cache(sample[: 4 * STATES_ATTRIBUTED], sites=list(sites))
    variances = {}
    for site, x in cache.items():
        info = agent.sites.info(site)
        variances[site] = along(by_part(x, info).var(0).mean(1), info).expand(info.shape)
    return flatten(variances).sqrt().cpu()
