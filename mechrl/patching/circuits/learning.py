"""Learning a circuit of nodes that can play on its own."""

from typing import Literal, TypeAlias, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from mechrl.core import targets
from mechrl.core.actions import Act
from mechrl.core.agent import Agent, SiteNames
from mechrl.core.errors import UnknownNameError, require_positive
from mechrl.core.inputs import Context, Inputs
from mechrl.core.output import Output
from mechrl.core.targets import PerRow
from mechrl.patching.circuits import sampling
from mechrl.patching.circuits.attribution import attributions
from mechrl.patching.circuits.circuit import Circuit
from mechrl.patching.circuits.masks import Learner, against, outputs_on
from mechrl.patching.circuits.nodes import edges_among, flatten, hidden_sites
from mechrl.patching.circuits.runs import Pairs, divergence
from mechrl.patching.circuits.school import School
from mechrl.patching.parts import along, by_part
from mechrl.patching.samples import means_and_varying
from mechrl.rollouts.environments import EnvSource
from mechrl.rollouts.play import act_name, progress_bar
from mechrl.rollouts.rollout import Rollout

Hold: TypeAlias = Literal["fitted", "mean", "zero"]

# The sizes on the way down, as shares of all nodes.
SHARES = (0.7, 0.5, 0.35, 0.25, 0.15, 0.1)
# The size that was asked for gets this many rounds, and each other size one.
ROUNDS = 4
STATES_SAMPLED, STATES_ATTRIBUTED = 512, 32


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
    tryouts: int = 0,
    held_out: float = 0.25,
    controls: int = 3,
    act: Act | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Circuit:
    """Shrink a mask over the nodes while keeping the policy close to the whole network's.

    The weights do not change. After each round the circuit plays, and half of the later updates are
    on the states that it met. A recurrent agent's ablated units are ablated in its memory too.

    The result shows that a size is enough, and never that a smaller one is not.

    `rollout` is the agent's own play, of whose episodes a share is `held_out` for the curve. `sites`
    are by default the hidden layers, less those that only the critic reads. `size` is a number of
    nodes, or a share of them. `hold` is what an ablated node holds: its "mean", "zero", or constants
    "fitted" to the policy. No constant tells the agent anything about the state, but fitted ones act
    as new biases, so the `controls` random circuits get theirs fitted too.

    Each round has `updates` gradient steps on the mask, and then `play_steps` in `env` or the agent's
    own (0 for none). `tryouts` refits the constants that many times on the circuit's own whole
    episodes, and keeps the set that scores best in play. That is slow, and the random circuits do not
    get it.
    """
    _check(agent, rollout, hold, env, play_steps, tryouts)
    require_positive(updates=updates, controls=controls)
    generator = torch.Generator().manual_seed(seed)
    fitted, test = (rollout[x] for x in sampling.split([rollout.episode], held_out, generator))
    sample, test = (
        x[torch.randperm(len(x), generator=generator)[:STATES_SAMPLED]] for x in (fitted, test)
    )
    if sites is None:
        sites = sampling.policy_sites(agent, agent.inputs(sample))
    hidden = hidden_sites(agent, sites)
    means, varies = means_and_varying(agent, fitted, hidden)
    held = {site: x * (hold != "zero") for site, x in means.items()}
    places = {site: sampling.random_places(x, controls, generator) for site, x in varies.items()}
    total = len(flatten(varies))
    count = sampling.as_count(size, total, "node")
    sizes = sorted({count, total, *(max(int(share * total), 1) for share in SHARES)})

    greedy = act_name(agent, act) == "greedy" and agent(sample[:1]).scores is not None
    spread = _spread(agent, sample, held) * (hold == "fitted")
    learner = Learner(agent, held, spread, controls + 1, greedy, generator)
    measure = regret if greedy else divergence
    context = against(outputs_on(agent, test), Inputs(test.step))

    def distance(nodes: Tensor, shifts: Tensor) -> Float[Tensor, " state"]:
        player = agent if nodes.all() else learner.player(nodes, shifts)
        return measure(outputs_on(player, test), context).cpu()

    whole = torch.ones(controls + 1, total, dtype=torch.bool)
    series = [(whole, learner.shifts)]
    empty = distance(~whole[0], learner.shifts[0])
    sampling.require_gap(empty, "node")
    school = School(learner, fitted, env, act, play_steps, updates, seed)
    with progress_bar(len(sizes) - 1, "size", "Learning", progress) as bar:
        for goal in reversed(sizes[:-1]):
            nodes = school.shrink(goal, ROUNDS if goal == count else 1)
            arms = [sampling.with_controls(x, places[s]) for s, x in learner.by_site(nodes).items()]
            kept = torch.cat(arms, dim=1)
            for arm in range(len(kept) * (hold == "fitted")):
                school.settle(kept[arm], arm, updates if goal == count else updates // 4)
            shifts = learner.shifts
            if goal == count and tryouts:
                shifts[0] = school.try_out(nodes, tryouts)
            series.insert(0, (kept, shifts))
            if goal != sizes[0]:
                school.play(nodes)
            bar.update()

    all_kept, all_shifts = map(torch.stack, zip(*series, strict=True))
    distances = torch.stack(list(map(distance, all_kept.flatten(0, 1), all_shifts.flatten(0, 1))))
    # Only for the drawing: how much each edge carries in the whole network.
    pairs = Pairs(agent, sample[:STATES_ATTRIBUTED], "mean", hidden, None, None)
    scores, _ = attributions(pairs, targets.preference, "edge", None)
    edges = [edges_among(learner.by_site(x), pairs.links) for x in all_kept[:, 0]]
    settings = pairs.settings(measure) | {"ablation": hold, "method": "learned", "by": "node"}
    settings |= {"updates": updates, "play_steps": play_steps, "tryouts": tryouts, "seed": seed}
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
    """How far the greedy action falls short of the best, by the unedited agent's scores."""
    scores, action = (
        torch.as_tensor(context.baseline.scores),
        torch.as_tensor(output.scores).argmax(-1),
    )
    shortfall = scores.amax(-1) - scores.gather(-1, action[..., None])[..., 0]
    return shortfall.reshape(len(scores), -1).sum(1)


def _check(
    agent: Agent, rollout: Rollout, hold: str, env: EnvSource, play_steps: int, tryouts: int
) -> None:
    if not isinstance(rollout, Rollout):
        raise TypeError(
            f"learn_circuit needs a rollout from mechrl.record, but got {type(rollout).__name__}."
        )
    if hold not in get_args(Hold):
        raise UnknownNameError("way to hold a node", hold, get_args(Hold))
    require_positive(play_steps=play_steps or None, tryouts=tryouts or None)
    if tryouts and not (play_steps and hold == "fitted"):
        raise ValueError("Tryouts refit constants in play, so need hold='fitted' and play_steps.")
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
