"""A quick task for TorchRL's DQN: walk to one of two landmarks, in many arenas at once."""

import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

MOVES = 0.15 * torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])
STEPS, REACH, DISCOUNT = 25, 0.2, 0.9
ACTIONS = Categorical(len(MOVES))


class Arena(EnvBase):
    """The observation is the offset to each landmark. It does not show which one is the `goal`.

    Arriving pays 1 and ends the episode. With `shaped`, so does each unit of progress. `goal` and
    `mirrored`, which swaps left and right, have a value for each arena.
    """

    def __init__(self, goal, seed, shaped=False, mirrored=False):
        shape = goal.shape
        super().__init__(batch_size=shape)
        self.goal, self.shaped = goal[..., None], shaped
        self.mirror = torch.ones(*shape, 2)
        self.mirror[..., 0] -= 2 * torch.as_tensor(mirrored)
        self.generator = torch.Generator().manual_seed(seed)
        self.places, self.clock = torch.zeros(*shape, 3, 2), torch.zeros(*shape, 1)
        self.observation_spec = Composite(observation=Unbounded((*shape, 4)), shape=shape)
        self.action_spec = Categorical(len(MOVES), shape)
        self.reward_spec = Unbounded((*shape, 1))
        flags = ("done", "terminated", "truncated")
        self.done_spec = Composite(
            {name: Categorical(2, (*shape, 1), dtype=torch.bool) for name in flags}, shape=shape
        )

    def _set_seed(self, seed):
        self.generator.manual_seed(seed)

    def _reset(self, data=None):
        everywhere = torch.ones_like(self.clock, dtype=torch.bool)
        again = everywhere if data is None else data.get("_reset", everywhere)
        drawn = 2 * torch.rand(self.places.shape, generator=self.generator) - 1
        self.places, self.clock = drawn.where(again[..., None], self.places), self.clock * ~again
        return TensorDict(observation=self._offsets().flatten(-2), batch_size=self.batch_size)

    def _step(self, data):
        before = self._distance()
        moved = self.places[..., 0, :] + MOVES[data["action"]] * self.mirror
        self.places[..., 0, :], self.clock = moved.clamp(-1, 1), self.clock + 1
        after = self._distance()
        arrived, late = after < REACH, self.clock >= STEPS
        return TensorDict(
            observation=self._offsets().flatten(-2),
            reward=arrived + self.shaped * (before - after),
            terminated=arrived,
            truncated=late,
            done=arrived | late,
            batch_size=self.batch_size,
        )

    def _offsets(self):
        return self.places[..., 1:, :] - self.places[..., :1, :]

    def _distance(self):
        return self._offsets().norm(dim=-1).gather(-1, self.goal)


def q_network():
    return nn.Sequential(
        nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, len(MOVES))
    )


class Learner:
    """A Q-network with TorchRL's double DQN loss and soft target updates."""

    def __init__(self):
        self.net = q_network()
        self.actor = QValueActor(self.net, in_keys=["observation"], spec=ACTIONS)
        self.loss = DQNLoss(self.actor, action_space="categorical", double_dqn=True)
        self.loss.make_value_estimator(gamma=DISCOUNT)
        self.target = SoftUpdate(self.loss, tau=0.05)
        self.optimiser = torch.optim.Adam(self.net.parameters(), 1e-3, fused=True)

    def learn(self, batch):
        self.optimiser.zero_grad()
        self.loss(batch)["loss"].backward()
        self.optimiser.step()
        self.target.step()

    def explore(self, obs, epsilon):
        greedy = self.net(obs).argmax(-1)
        at_random = torch.rand(greedy.shape) < epsilon
        return torch.randint_like(greedy, len(MOVES)).where(at_random, greedy)

    @torch.no_grad()
    def success(self, goal=0, episodes=256):
        """The share of greedy episodes that arrive, from starts that training does not draw."""
        env = Arena(torch.full((episodes,), goal), seed=10**6)
        data, arrived = env._reset(), torch.zeros(episodes, 1, dtype=torch.bool)
        for _ in range(STEPS):
            data = env._step({"action": self.net(data["observation"]).argmax(-1)})
            arrived |= data["terminated"]
        return float(arrived.float().mean())
