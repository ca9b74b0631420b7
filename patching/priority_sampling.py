"""Whether replay priorities from attribution speed up TorchRL's DQN on a sparse reward."""

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import mechrl
from mechrl import training
from patching.arena import Arena, Learner
from patching.training_arms import publish, run_arms

ARMS = ("attribution", "uniform", "shuffled", "TD error")
ARENAS, FRAMES_PER_ROUND, UPDATES_PER_ROUND, BATCH, EVALUATIONS = 64, 256, 16, 64, 10


def train(arm, seed, rounds=60):
    torch.manual_seed(seed)
    learner, frames = Learner(), rounds * FRAMES_PER_ROUND
    buffer = TensorDictReplayBuffer(
        sampler=training.PortableSampler(frames, alpha=0.0 if arm == "uniform" else 0.6, beta=0.4),
        storage=LazyTensorStorage(frames),
        generator=torch.Generator().manual_seed(seed),
    )
    agent = mechrl.wrap(learner.net, torch.zeros(1, 4), outputs="q")
    priorities = training.Priorities(agent, shuffled=arm == "shuffled", seed=seed)

    def explore(obs):
        return learner.explore(obs, epsilon=max(1 - 2 * len(buffer) / frames, 0.1))

    collector = Collector(
        Arena(torch.zeros(ARENAS, dtype=torch.long), seed),
        TensorDictModule(explore, ["observation"], ["action"]),
        frames_per_batch=FRAMES_PER_ROUND,
        total_frames=frames,
        auto_register_policy_transforms=False,
    )
    curve = {0: learner.success()}
    for round_, data in enumerate(collector, start=1):
        buffer.extend(data.reshape(-1))
        for _ in range(UPDATES_PER_ROUND):
            batch = buffer.sample(BATCH)
            learner.learn(batch)
            if arm == "TD error":
                # DQNLoss writes the squared error, and the usual priority is the absolute one.
                buffer.update_priority(batch["index"], batch["td_error"].flatten().sqrt())
            elif arm != "uniform":
                priorities.update(buffer, batch)
        if round_ % max(rounds // EVALUATIONS, 1) == 0:
            curve[len(buffer)] = learner.success()
    collector.shutdown()
    return curve


if __name__ == "__main__":
    publish(run_arms(train, ARMS, range(20)), __file__, "Episodes that arrive")
