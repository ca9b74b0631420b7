"""Exported zips, as Stable-Baselines3 itself reads them."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import mechrl
from mechrl import steering

ACT_WITHOUT_MECHRL = """
import pathlib, sys
sys.modules["mechrl"] = None
import numpy as np, sb3_contrib, stable_baselines3 as sb3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
for path in pathlib.Path(sys.argv[1]).glob("*.zip"):
    _, algorithm, env = path.stem.split("-", 2)
    model = (vars(sb3) | vars(sb3_contrib))[algorithm.upper()].load(path)
    obs = np.load(path.with_suffix(".obs.npy"))
    for statistics in path.with_suffix("").glob("vecnormalize.pkl"):
        obs = VecNormalize.load(statistics, make_vec_env(env)).normalize_obs(obs)
    np.save(path.with_suffix(".actions.npy"), model.predict(obs, deterministic=True)[0])
"""
SHARED = [
    *("ppo-CartPole-v1", "ppo-Acrobot-v1", "ppo-Pendulum-v1"),
    *("dqn-CartPole-v1", "qrdqn-CartPole-v1", "sac-Pendulum-v1"),
]


def decisive(model):
    """A new policy's logits are so close that SB3's softmax can round two of them into a tie."""
    model.policy.action_net.weight.data *= 100
    return model


def normalised_model():
    env = VecNormalize(make_vec_env("CartPole-v1", seed=0), clip_obs=3.0)
    return decisive(PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0).learn(64))


def test_an_exported_zip_acts_in_sb3_as_the_edited_agent_does_here(agents, tmp_path):
    fresh = decisive(PPO("MlpPolicy", "CartPole-v1", seed=0))
    fresh.save(tmp_path / "fresh.zip")
    sources = {f"shared-{name}": next((agents / f"sb3-{name}").glob("*.zip")) for name in SHARED}
    sources["saved-ppo-CartPole-v1"] = tmp_path / "fresh.zip"
    sources |= {"live-ppo-CartPole-v1": fresh, "normalised-ppo-CartPole-v1": normalised_model()}
    out, expected = tmp_path / "out", {}
    for name, source in sources.items():
        agent = (mechrl.wrap if isinstance(source, PPO) else mechrl.load)(source)
        rollout = mechrl.record(agent, name.split("-", 2)[2], steps=200)
        site = agent.sites.layers[0]
        edited = agent.edited(mechrl.Steer(site, torch.randn(agent.sites[site])))
        expected[name] = edited(rollout).action.numpy()
        assert not np.allclose(expected[name], agent(rollout).action, atol=0.01), name
        with warnings.catch_warnings(action="ignore"):
            steering.export(steering.fold(edited, rollout), out / f"{name}.zip", source)
        np.save(out / f"{name}.obs.npy", rollout.obs)
        again = mechrl.load(out / f"{name}.zip")(rollout).action
        np.testing.assert_allclose(again, expected[name], atol=1e-4, err_msg=name)
    subprocess.run([sys.executable, "-c", ACT_WITHOUT_MECHRL, out], check=True, cwd=tmp_path)
    for name, actions in expected.items():
        np.testing.assert_allclose(
            np.load(out / f"{name}.actions.npy"), actions, atol=1e-4, err_msg=name
        )


def test_statistics_are_never_lost_silently(tmp_path):
    model = normalised_model()
    agent, live = mechrl.wrap(model), model.get_vec_normalize_env()
    with pytest.warns(UserWarning, match="does not hold the VecNormalize"):
        steering.state_dict(agent)
    with pytest.warns(UserWarning, match="VecNormalize.load"):
        _, statistics = steering.export(agent, tmp_path / "a.zip", model)
    loaded = VecNormalize.load(statistics, make_vec_env("CartPole-v1"))
    assert (loaded.training, loaded.clip_obs, live.training) == (False, 3.0, True)
    assert (loaded.ret_rms.var, loaded.obs_rms.count) == (live.ret_rms.var, live.obs_rms.count)
    live.reset()
    with pytest.raises(ValueError, match="have changed since"):
        steering.export(agent, tmp_path / "b.zip", model)
    assert not (tmp_path / "b.zip").exists()


def test_the_source_must_be_the_agents_own_and_is_never_written_over(tmp_path):
    models = [PPO("MlpPolicy", "CartPole-v1", seed=seed) for seed in (0, 1)]
    own, other = tmp_path / "own.zip", tmp_path / "other.zip"
    for model, path in zip(models, (own, other), strict=True):
        model.save(path)
    agent, before = mechrl.load(own), own.read_bytes()
    with pytest.raises(FileExistsError):
        steering.export(agent.untrained(), own, own)
    assert own.read_bytes() == before
    for source, message in ((other, "not the checkpoint"), (models[1], "not the model")):
        with pytest.raises(ValueError, match=message):
            steering.export(agent, tmp_path / "new.zip", source)
    with pytest.raises(TypeError, match="source="):
        steering.export(agent, tmp_path / "new.zip")
