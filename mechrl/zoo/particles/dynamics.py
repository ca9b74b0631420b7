"""Two of MPE's games for thousands of episodes at once, which makes training take minutes."""

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

STEPS, LANDMARKS = 25, 3
DT, DAMPING, THRUST = 0.1, 0.25, 5.0
CONTACT_DISTANCE, CONTACT_FORCE, CONTACT_MARGIN = 0.3, 100.0, 1e-3
# The actions: nothing, left, right, down, up.
HEADINGS = torch.tensor([[0.0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])


class Particles:
    """Movers among fixed landmarks. `step` returns the mean of the teammates' rewards."""

    def __init__(self, episodes: int, movers: int) -> None:
        self.positions = 2 * torch.rand(episodes, movers, 2) - 1
        self.landmarks = 2 * torch.rand(episodes, LANDMARKS, 2) - 1
        self.velocities = torch.zeros_like(self.positions)

    def move(self, force: Float[Tensor, "episode mover 2"]) -> None:
        self.positions = self.positions + self.velocities * DT
        self.velocities = self.velocities * (1 - DAMPING) + force * DT

    def to_landmarks(self) -> Float[Tensor, "episode mover landmark 2"]:
        return self.landmarks[:, None] - self.positions[:, :, None]


class Spread(Particles):
    def __init__(self, episodes: int) -> None:
        super().__init__(episodes, LANDMARKS)

    def to_others(self) -> Float[Tensor, "episode mover other 2"]:
        others = torch.tensor([[1, 2], [0, 2], [0, 1]])
        return self.positions[:, others] - self.positions[:, :, None]

    def observe(self) -> Float[Tensor, "episode entry"]:
        """The teammates' observations side by side. Their messages are always zero."""
        others = self.to_others().flatten(2)
        seen = [self.to_landmarks().flatten(2), others, torch.zeros_like(others)]
        return torch.cat([self.velocities, self.positions, *seen], dim=2).flatten(1)

    def step(self, actions: Int[Tensor, "episode teammate"]) -> Float[Tensor, " episode"]:
        offsets = self.to_others()
        distance = offsets.norm(dim=-1, keepdim=True)
        overlap = functional.softplus(CONTACT_DISTANCE - distance, beta=1 / CONTACT_MARGIN)
        self.move(
            THRUST * HEADINGS[actions] - (CONTACT_FORCE * offsets / distance * overlap).sum(2)
        )
        uncovered = self.to_landmarks().norm(dim=-1).amin(1).sum(1)
        collisions = (self.to_others().norm(dim=-1) < CONTACT_DISTANCE).sum(2).float().mean(1)
        return -(uncovered + collisions) / 2


class SpeakerListener(Particles):
    def __init__(self, episodes: int) -> None:
        super().__init__(episodes, 1)
        self.goal = torch.randint(LANDMARKS, (episodes,))
        self.heard = torch.zeros(episodes, LANDMARKS)

    def observe(self) -> Float[Tensor, "episode entry"]:
        colour = 0.15 + 0.5 * functional.one_hot(self.goal, LANDMARKS)
        seen = [self.velocities.flatten(1), self.to_landmarks().flatten(1), self.heard]
        return torch.cat([colour, *seen], dim=1)

    def step(self, actions: Int[Tensor, "episode teammate"]) -> Float[Tensor, " episode"]:
        self.move(THRUST * HEADINGS[actions[:, 1:]])
        self.heard = functional.one_hot(actions[:, 0], LANDMARKS).float()
        return -self.to_landmarks()[torch.arange(len(actions)), 0, self.goal].square().sum(1)
