import pytest
import torch
from torch import nn

import mechrl


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(1, 64), nn.Linear(64, 2)

    def forward(self, x):
        return self.head(self.fc(x).tanh())


@pytest.mark.parametrize(
    "build", [Functional, lambda: nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 2))]
)
def test_an_untrained_tanh_network_is_not_found_to_have_learned_an_even_concept(build):
    obs = torch.randn(1000, 1)
    agent = mechrl.wrap(build(), obs)
    (site,) = agent.sites.layers

    def unexplained(agent):
        hidden = nn.functional.pad(agent.run_with_cache(obs)[1][site], (0, 1), value=1).double()
        size = obs.abs().double()
        fit = torch.linalg.lstsq(hidden, size, rcond=1e-5, driver="gelsd").solution
        return (hidden @ fit - size).var() / size.var()

    assert unexplained(agent) < 0.05
    assert unexplained(agent.untrained()) < 0.05
