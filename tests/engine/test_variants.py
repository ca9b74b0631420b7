import torch
from torch import nn

import mechrl
from mechrl import targets
from mechrl.engine import variants


def test_a_change_that_a_relu_hides_is_skipped_unless_the_target_sees_it(monkeypatch):
    net = nn.Sequential(nn.Identity(), nn.ReLU(), nn.Linear(3, 1))
    obs, source = torch.tensor([[-1.0, -2, 3]] * 4), torch.tensor([[-5.0, 2, 4]] * 4)
    agent, counts, effects = mechrl.wrap(net, obs, outputs="value"), [], variants.Block._effects
    monkeypatch.setattr(
        variants.Block, "_effects", lambda *args: counts.append(len(args[1])) or effects(*args)
    )

    def changes(target):
        (block,) = variants.Variants(agent, agent.inputs(obs), target, ["0"]).blocks()
        return block.replace_each("0", torch.arange(3)[:, None], source)[0]

    torch.testing.assert_close(changes(targets.value), net[2].weight[0] * torch.tensor([0, 2, 1]))
    assert changes(targets.unit("0", 0)).tolist() == [-4, 0, 0]
    assert counts == [8, 12]
