"""Checkpoints: other people's, old ones, damaged ones, and ones that hold code."""

import base64
import io
import json
import pickle
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch.nn.functional import linear
from torch.testing import assert_close

import mechrl
from mechrl.adapters import inert_pickle
from tests.adapters.test_sb3 import BOX, DISCRETE, IMAGE, VECTOR, make, sample

# The mean and standard deviation that the RL Zoo publishes for each.
PUBLISHED = {
    "sb3-dqn-CartPole-v1": (500.0, 0.0),
    "sb3-ppo-Acrobot-v1": (-73.5, 18.2),
    "sb3-ppo-CartPole-v1": (500.0, 0.0),
    "sb3-ppo-Pendulum-v1": (-172.2, 104.2),
    "sb3-qrdqn-CartPole-v1": (500.0, 0.0),
    "sb3-sac-Pendulum-v1": (-157.0, 88.7),
}


class Touch:
    """Unpickling one creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def blob(value):
    return {":serialized:": base64.b64encode(cloudpickle.dumps(value)).decode()}


def torch_bytes(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def rewrite(path, members=(), **data):
    with zipfile.ZipFile(path) as archive:
        content = {name: archive.read(name) for name in archive.namelist()}
    content["data"] = json.dumps(json.loads(content["data"]) | data)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in (content | dict(members)).items():
            archive.writestr(name, value)
    return path


@pytest.fixture
def checkpoint(tmp_path):
    make(PPO, DISCRETE).save(tmp_path / "model.zip")
    return tmp_path / "model.zip"


@pytest.fixture
def acrobot(agents, tmp_path):
    """Links the zoo's Acrobot files into a temporary folder, under any names."""

    def lay_out(zip_name, config=None, statistics=None):
        names = {"Acrobot-v1.zip": zip_name, "config.yml": config, "vecnormalize.pkl": statistics}
        for source, name in names.items():
            if name:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).symlink_to((agents / "sb3-ppo-Acrobot-v1" / source).resolve())
        return tmp_path / zip_name

    return lay_out


def assert_normalises(agent):
    """The figures are the first mean and the last variance on the agent's card."""
    obs = torch.tensor([[0.5386009539, 0, 0, 0, 0, 1e3], [0, 0, 0, 0, 0, 1.0254116]])
    seen = agent.run_with_cache(obs, sites="features_extractor")[1]["features_extractor"]
    assert_close(seen[[0, 0, 1], [0, 5, 5]], torch.tensor([0, 10, 14.9176116**-0.5]))


@pytest.mark.parametrize("name", PUBLISHED)
def test_zoo_agents_earn_their_published_returns(agents, name):
    (path,) = (agents / name).glob("*.zip")
    mean, spread = PUBLISHED[name]
    episodes = 32 if spread else 4
    returns = mechrl.evaluate(mechrl.load(path), path.stem, episodes).returns
    assert abs(returns.mean() - mean) <= 3 * spread / episodes**0.5


@pytest.mark.parametrize(
    "layout",
    [
        ("a.zip", "config.yml", "vecnormalize.pkl"),
        ("a.zip", None, "vec_normalize.pkl"),
        ("A-v1.zip", "A-v1/config.yml", "A-v1/vecnormalize.pkl"),
        ("A-v1_1/best_model.zip", "A-v1_1/A-v1/config.yml", "A-v1_1/A-v1/vecnormalize.pkl"),
        ("rl_model_50_steps.zip", None, "rl_model_vecnormalize_50_steps.pkl"),
    ],
)
def test_statistics_are_found_in_each_usual_place(acrobot, layout):
    assert_normalises(mechrl.load(acrobot(*layout)))


def test_missing_statistics_are_an_error_until_named_or_declined(acrobot, tmp_path):
    path = acrobot("a.zip", "config.yml", "elsewhere.pkl")
    with pytest.raises(ValueError, match=r"No vecnormalize\.pkl.*a\.zip"):
        mechrl.load(path)
    assert_normalises(mechrl.load(path, vecnormalize=tmp_path / "elsewhere.pkl"))
    obs = torch.randn(2, 6)
    cache = mechrl.load(path, vecnormalize=False).run_with_cache(obs)[1]
    assert torch.equal(cache["features_extractor"], obs)


@pytest.mark.parametrize(
    ("setting", "needed"),
    [
        ("true", True),
        ("false", False),
        ("{norm_reward: false}", True),
        ("dict(norm_obs=True, norm_reward=False)", True),
        ("\"{'norm_obs': False, 'norm_reward': True}\"", False),
    ],
)
def test_each_spelling_of_normalize_is_understood(checkpoint, tmp_path, setting, needed):
    (tmp_path / "run.yml").write_text(f"normalize: {setting}")
    if needed:
        with pytest.raises(ValueError, match="VecNormalize"):
            mechrl.load(checkpoint, config=tmp_path / "run.yml")
    else:
        assert mechrl.load(checkpoint, config=tmp_path / "run.yml").name == "model"


def test_statistics_of_another_run_are_refused(checkpoint, acrobot):
    acrobot("other.zip", None, "vecnormalize.pkl")
    with pytest.raises(ValueError, match=r"vecnormalize\.pkl has statistics of shape \(6,\)"):
        mechrl.load(checkpoint)
    with pytest.raises(ValueError, match="does not normalize"):
        mechrl.load(checkpoint, config={"policy": "MlpPolicy"})


@pytest.mark.parametrize(
    "place",
    [
        *("policy_class", "policy_kwargs", "observation_space", "action_space", "policy.pth"),
        *("vecnormalize.pkl", "config.yml", "normalize", "env_wrapper", "args.yml"),
    ],
)
def test_code_in_a_checkpoint_is_refused_and_never_run(checkpoint, tmp_path, place, monkeypatch):
    marker = tmp_path / "marker"
    pickle.loads(pickle.dumps(Touch(marker)))
    marker.unlink()  # The payload works where it is allowed to.
    code = f"open({str(marker)!r}, 'w')"
    (tmp_path / "payload.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    texts = {
        "config.yml": ("config.yml", f"!!python/object/apply:builtins.open [{marker}, w]"),
        "normalize": ("config.yml", f'normalize: "dict(norm_obs={code})"'),
        "env_wrapper": ("config.yml", "env_wrapper: payload.Wrapper"),
        "args.yml": ("args.yml", "env: payload:CartPole-v1"),
    }
    if place in texts:
        (tmp_path / texts[place][0]).write_text(texts[place][1])
    elif place == "vecnormalize.pkl":
        (tmp_path / place).write_bytes(pickle.dumps(Touch(marker)))
    elif place == "policy.pth":
        rewrite(checkpoint, {place: torch_bytes({"weight": Touch(marker)})})
    else:
        rewrite(checkpoint, **{place: blob(Touch(marker))})

    with pytest.raises(ValueError, match=r"model\.zip|config\.yml|vecnormalize\.pkl"):
        mechrl.load(checkpoint)
    assert not marker.exists()


def test_code_in_parts_that_play_no_role_is_left_unread(checkpoint, tmp_path):
    obs, payload = sample(VECTOR), Touch(tmp_path / "marker")
    expected = mechrl.load(checkpoint)(obs).logits
    members = dict.fromkeys(["policy.optimizer.pth", "pytorch_variables.pth"], torch_bytes(payload))
    rewrite(checkpoint, members, lr_schedule=blob(payload), clip_range=blob(payload))
    assert torch.equal(mechrl.load(checkpoint)(obs).logits, expected)
    assert not payload.path.exists()


def test_unknown_classes_are_refused_until_the_user_passes_them(tmp_path):
    class ReLU(torch.nn.Module):
        def forward(self, x):
            return x.sin()

    class Doubling(FlattenExtractor):
        def forward(self, obs):
            return 2 * obs

    own = {"activation_fn": ReLU, "features_extractor_class": Doubling}
    model, obs = make(PPO, BOX, **own), sample(VECTOR)
    model.save(tmp_path / "model.zip")
    for name, kind in own.items():
        others = {other: own[other] for other in own if other != name}
        with pytest.raises(ValueError, match=rf"{kind.__name__}, which.*policy_kwargs=.'{name}'"):
            mechrl.load(tmp_path / "model.zip", policy_kwargs=others)
    action = mechrl.load(tmp_path / "model.zip", policy_kwargs=own)(obs).action
    np.testing.assert_allclose(action, model.predict(obs, deterministic=True)[0], atol=1e-6)


@pytest.mark.parametrize("net_arch", [[7], [7, {"pi": [7]}]])
def test_shared_layers_from_before_release_1_8(checkpoint, net_arch):
    shapes = {"mlp_extractor.shared_net.0": (7, 5), "action_net": (4, 7), "value_net": (1, 7)}
    if len(net_arch) > 1:
        shapes["mlp_extractor.policy_net.0"] = (7, 7)
    weights = {f"{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": torch.randn(shape[0]) for name, shape in shapes.items()}
    options = {"net_arch": net_arch, "sde_net_arch": None}
    rewrite(checkpoint, {"policy.pth": torch_bytes(weights)}, policy_kwargs=options)

    def layer(name, x):
        return linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    obs = torch.randn(3, 5)
    shared = layer("mlp_extractor.shared_net.0", obs).tanh()
    latent = layer("mlp_extractor.policy_net.0", shared).tanh() if len(net_arch) > 1 else shared
    output = mechrl.load(checkpoint)(obs)
    assert_close(output.logits, layer("action_net", latent))
    assert_close(output.value, layer("value_net", shared)[:, 0])


@pytest.mark.parametrize(
    ("algorithm", "options"), [(PPO, {}), (SAC, {"share_features_extractor": True})]
)
def test_cnns_saved_under_older_defaults(algorithm, options, tmp_path):
    model, obs = make(algorithm, BOX, "Cnn", net_arch=[], **options), sample(IMAGE, 3)
    model.save(tmp_path / "model.zip")
    weights = {k: v for k, v in model.policy.state_dict().items() if k[:3] not in ("pi_", "vf_")}
    rewrite(tmp_path / "model.zip", {"policy.pth": torch_bytes(weights)}, policy_kwargs={})
    loaded, live = mechrl.load(tmp_path / "model.zip"), mechrl.wrap(model)
    assert_close(loaded(obs).parts(), live(obs).parts())
    assert list(loaded.sites) == list(live.sites)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "cut short"),
        (lambda path: path.write_text("version 1"), "not a Stable-Baselines3 zip"),
        (lambda path: torch.save({}, path), "holds 'data' and 'policy.pth'"),
        (lambda path: rewrite(path, {"data": "{"}), "not a JSON object"),
        (lambda path: rewrite(path, {"policy.pth": "x"}), "policy.pth is damaged"),
        (lambda path: rewrite(path, action_space={":serialized:": "AAAA"}), "action_space is not"),
        (lambda path: rewrite(path, policy_kwargs={"net_arch": [16, 9]}), "size mismatch"),
        (lambda path: rewrite(path, policy_kwargs={"net_arch": [10**5] * 2}), "far larger"),
    ],
)
def test_a_damaged_file_is_named_with_its_cause(checkpoint, damage, cause):
    damage(checkpoint)
    with pytest.raises(ValueError, match=rf"(?s)model\.zip: .*{cause}"):
        mechrl.load(checkpoint)


def test_an_oversized_zip_is_refused_before_anything_is_unpacked(checkpoint, monkeypatch):
    with zipfile.ZipFile(checkpoint, "a") as archive:
        archive.writestr("padding", "0")
        archive.getinfo("padding").file_size = 2 * 10**9
    assert mechrl.load(checkpoint, max_bytes=3 * 10**9).name == "model"
    monkeypatch.delattr(zipfile.ZipFile, "open")
    with pytest.raises(ValueError, match=r"limit is 1,000,000,000.*max_bytes="):
        mechrl.load(checkpoint)


def test_the_limit_also_holds_inside_the_weights(checkpoint):
    inner = io.BytesIO()
    with zipfile.ZipFile(inner, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/0", bytes(10**7))
    with pytest.raises(ValueError, match="unpacks to 10,000,000 bytes"):
        mechrl.load(rewrite(checkpoint, {"policy.pth": inner.getvalue()}), max_bytes=10**6)


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_arrays_survive_the_inert_unpickler_in_any_layout(protocol):
    cube = np.arange(24).reshape(2, 3, 4)
    arrays = [cube.astype(">f4"), cube.T, cube.transpose(1, 2, 0), cube[:, ::2] > 5, np.int8(3)]
    for ours, array in zip(inert_pickle.loads(pickle.dumps(arrays, protocol)), arrays, strict=True):
        np.testing.assert_array_equal(ours, array)


def test_a_tiny_pickle_cannot_ask_for_a_huge_allocation():
    with pytest.raises(ValueError, match="memo index"):
        inert_pickle.loads(pickle.NONE + pickle.LONG_BINPUT + (10**7).to_bytes(4, "little") + b".")


def test_loading_leaves_global_randomness_alone(agents):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    mechrl.load(agents / "sb3-sac-Pendulum-v1" / "Pendulum-v1.zip")
    assert states() == before


def test_the_extra_is_named_when_missing_and_no_optimiser_is_built(checkpoint):
    script = f"""
import sys, mechrl
sys.modules["stable_baselines3"] = None
try:
    mechrl.load({str(checkpoint)!r})
except ModuleNotFoundError as error:
    print(error)
del sys.modules["stable_baselines3"]
mechrl.load({str(checkpoint)!r})
print("torch._dynamo" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert "mechrl[sb3]" in printed[0]
    assert printed[1] == "False"
