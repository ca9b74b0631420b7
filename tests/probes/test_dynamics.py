import copy

import pandas as pd
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import probes
from mechrl.probes.checkpoints import find_checkpoints
from tests.support.data import noise, rollout_of
from tests.support.environments import Countdown
from tests.support.networks import RECURRENT, agent_of


def reading(entry):
    """A network whose two hidden units carry one entry of 30, and so nothing of the others."""
    net = nn.Sequential(nn.Linear(30, 2, bias=False), nn.Tanh(), nn.Linear(2, 2))
    net[0].weight.data = 0.1 * torch.eye(30)[[entry, entry]]
    return net


def test_a_planted_concept_appears_and_fades_and_the_module_is_untouched(tmp_path):
    for step, entry in {900: 5, 9000: 0, 10000: 1, 200000: 1}.items():
        torch.save(reading(entry).state_dict(), tmp_path / f"run2_{step}.pt")
    torch.save(reading(0).state_dict(), tmp_path / "best.pt")
    net, obs = reading(7), noise(600, 30)
    before, own = copy.deepcopy(net.state_dict()), list(net.parameters())
    agent = mechrl.wrap(net, obs, step=lambda x: net(x))
    concepts = {"passing": obs[:, 0], "late": obs[:, 1] > 0, "never": obs[:, 2]}
    found = probes.dynamics(tmp_path, rollout_of(obs, obs=obs), concepts, agent=agent)
    assert list(found.scores) == ["run2_900", "run2_9000", "run2_10000", "run2_200000"]
    assert found.skipped == {"best.pt": "its name has no number"}
    events = found.milestones().set_index("concept").fillna("no")
    assert events.learned.to_dict() == {"passing": "run2_9000", "late": "run2_10000", "never": "no"}
    assert events.faded.to_dict() == {"passing": "run2_10000", "late": "no", "never": "no"}
    change = found.to_frame().query("concept == 'passing'").change
    assert change.tolist() == pytest.approx([float("nan"), 1, -1, 0], abs=0.05, nan_ok=True)
    assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert all(a is b for a, b in zip(own, net.parameters(), strict=True))


def test_each_checkpoint_scores_as_fit_does_on_its_replay():
    agents = {n: agent_of(RECURRENT["gru_cell"](), env=Countdown) for n in (20, 3)}
    rollout = mechrl.record(agents[3], steps=150, sites="memory")
    found = probes.dynamics(agents, rollout, "return_to_go")
    assert list(found.scores) == ["20", "3"]
    for name, agent in agents.items():
        expected = probes.fit(mechrl.replay(agent, rollout, sites="memory"), "return_to_go")
        pd.testing.assert_frame_equal(found.scores[str(name)].to_frame(), expected.to_frame())
    part = rollout[rollout.step % 2 == 1]
    on_part = probes.dynamics(agents, part, "return_to_go").values[1]
    assert_close(on_part, probes.fit(part, "return_to_go").values, atol=1e-4, rtol=0)


def test_a_folder_of_sb3_zips_is_read_as_a_loader_would(tmp_path):
    from stable_baselines3 import PPO

    for step in (9000, 10000):
        PPO("MlpPolicy", "CartPole-v1", seed=step).save(tmp_path / f"rl_model_{step}_steps")
    agent = mechrl.load(tmp_path / "rl_model_10000_steps.zip")
    rollout = mechrl.record(agent, "CartPole-v1", 150, max_steps=15, sites=agent.sites.layers[1])
    concept, options = {"product": rollout.obs[:, 1] * rollout.obs[:, 3]}, {"untrained": 0}
    found = probes.dynamics(tmp_path, rollout, concept, **options).values
    assert_close(found[1], probes.fit(rollout, concept, **options).values, atol=1e-3, rtol=0)
    assert found[0] != found[1]
    assert_close(
        found, probes.dynamics(tmp_path, rollout, concept, load=mechrl.load, **options).values
    )


@pytest.mark.parametrize(
    "names",
    [
        ["w-9000", "w-10000"],
        ["w-0", "w-500k", "w-1M", "w-1.25M", "w-1.5M", "w-20M"],
        ["v1_epoch2_step900", "v1_epoch10_step4500"],
        ["model.9", "model.40"],
        ["w_5e5", "w_1e6"],
    ],
)
def test_checkpoints_are_ordered_by_the_numbers_in_their_names(names, tmp_path):
    for name in names:
        (tmp_path / f"{name}.pt").touch()
    assert list(find_checkpoints(tmp_path, None)[0]) == names


@pytest.mark.parametrize("names", [["actor_1", "critic_2"], ["seed1_90", "seed2_10"]])
def test_a_folder_that_mixes_runs_is_refused(names, tmp_path):
    for name in names:
        (tmp_path / f"{name}.pt").touch()
    with pytest.raises(ValueError, match="do not look like one run"):
        find_checkpoints(tmp_path, None)
    assert list(find_checkpoints(tmp_path, f"{names[0][:5]}*")[0]) == names[:1]
