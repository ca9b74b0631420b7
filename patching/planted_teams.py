"""Whether NMF finds the sub-teams that a QMIX mixer was trained on, and none where there are none."""

import torch
from sklearn.metrics import adjusted_rand_score
from torch.nn.functional import one_hot, softplus

from mechrl import teams
from tests.support.teams import QMixer

TEAMMATES, STATE, SEEDS = 8, 8, 5


def trained_mixer(groups):
    """The team's value is a sum over groups, each a curve of its members' summed Q-values."""
    mixer, members = QMixer(TEAMMATES, STATE), one_hot(groups).float()
    optimiser = torch.optim.Adam(mixer.parameters(), 3e-3)
    for _ in range(1500):
        q, state = torch.randn(128, TEAMMATES), torch.randn(128, STATE)
        value = softplus(2 * q @ members + state[:, : members.shape[1]]).sum(1)
        optimiser.zero_grad()
        (mixer(q, state).flatten() - value).square().mean().backward()
        optimiser.step()
    return mixer


for count in (1, 2, 3):
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        groups = torch.randperm(TEAMMATES) % count
        weights = trained_mixer(groups).hyper_w_1(torch.randn(500, STATE)).abs()
        found = teams.mixer_groups(weights.view(500, TEAMMATES, -1))
        print(
            f"{count} planted, seed {seed}: {len(found.groups())} found, adjusted Rand index "
            f"{adjusted_rand_score(groups, found.values[0]):.2f}, silhouette {found.silhouette[0]:.2f}"
        )
