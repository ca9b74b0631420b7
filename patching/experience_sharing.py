"""Whether groups found in latent space help six DQN learners, of whom three have each goal."""

from dataclasses import replace

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer

import mechrl
from mechrl import training
from patching.arena import Arena, Learner
from patching.training_arms import publish, run_arms

ARMS = ("found groups", "everyone", "random groups", "nobody")
AGENTS, ARENAS, STEPS_PER_ROUND, UPDATES_PER_ROUND, BATCH = 6, 4, 5, 6, 96
# The groups are chosen once, after this many rounds of random play.
WARM_UP, EVALUATIONS, SITE = 50, 10, "3"


def train(arm, seed, rounds=50, warm_up=WARM_UP):
    torch.manual_seed(seed)
    goals, names = torch.randperm(AGENTS) % 2, [f"agent_{n}" for n in range(AGENTS)]
    learners = {name: Learner() for name in names}
    per_round, curve = ARENAS * STEPS_PER_ROUND, {}
    buffers = {
        n: ReplayBuffer(storage=LazyTensorStorage((warm_up + rounds) * per_round)) for n in names
    }

    def explore(obs):
        pairs = zip(learners.values(), obs, strict=True)
        return torch.stack([each.explore(own, 0.3 if curve else 1.0) for each, own in pairs])

    def evaluate():
        pairs = zip(learners.values(), goals.tolist(), strict=True)
        curve[len(buffers[names[0]])] = sum(each.success(goal) for each, goal in pairs) / AGENTS

    collector = Collector(
        Arena(goals[:, None].expand(AGENTS, ARENAS), seed, shaped=True),
        TensorDictModule(explore, ["observation"], ["action"]),
        frames_per_batch=AGENTS * per_round,
        total_frames=(warm_up + rounds) * AGENTS * per_round,
        auto_register_policy_transforms=False,
    )
    for round_, data in enumerate(collector, start=1 - warm_up):
        for name, own in zip(names, data, strict=True):
            buffers[name].extend(own.reshape(-1))
        if round_ == 0:
            sharing = choose_groups(arm, learners, buffers, goals, seed)
        for name in names * (UPDATES_PER_ROUND * (round_ > 0)):
            learners[name].learn(sharing.sample(buffers, name, BATCH))
        if round_ >= 0 and round_ % max(rounds // EVALUATIONS, 1) == 0:
            evaluate()
    collector.shutdown()
    return curve


def choose_groups(arm, learners, buffers, goals, seed):
    with torch.random.fork_rng():
        agents = {
            n: mechrl.wrap(x.net, torch.zeros(1, 4), outputs="q") for n, x in learners.items()
        }
    experience = {name: training.Transitions.from_torchrl(x[:]) for name, x in buffers.items()}
    found = training.sharing_groups(agents, experience, SITE, seed=seed)
    sharing = {
        "found groups": found,
        "everyone": replace(found, values=torch.zeros_like(goals)),
        "random groups": found.shuffled(seed=seed + 1000),
        "nobody": replace(found, values=torch.arange(AGENTS)),
    }[arm]
    print(f"goals {goals.tolist()}, groups {sharing.values.tolist()}")
    return sharing


if __name__ == "__main__":
    curves = run_arms(train, ARMS, range(6))
    publish(curves, __file__, "Episodes that arrive", "Environment steps of each agent")
