import huggingface_hub
import pytest
import torch

import mechrl
from mechrl.adapters import hub


def add(remote, *names):
    for name in names:
        (remote.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (remote.folder / name).touch()


def test_a_zoo_repository_loads_with_its_statistics_and_environment(remote, agents):
    local = agents / "sb3-ppo-Acrobot-v1"
    names = {"Acrobot-v1.zip": "ppo-Acrobot-v1.zip", "vecnormalize.pkl": "vec_normalize.pkl"}
    for path in local.iterdir():
        (remote.folder / names.get(path.name, path.name)).symlink_to(path.resolve())
    (remote.folder / "args.yml").write_text("env: Acrobot-v1")
    add(remote, "train_eval_metrics.zip", "replay.mp4")

    agent, obs = mechrl.load("hf://owner/repo"), torch.randn(8, 6)

    assert torch.equal(agent(obs).logits, mechrl.load(local / "Acrobot-v1.zip")(obs).logits)
    assert agent.env == "Acrobot-v1"
    assert remote.fetched == ["ppo-Acrobot-v1.zip", "args.yml", "config.yml", "vec_normalize.pkl"]


def test_a_named_file_brings_only_its_own_companions(remote):
    wanted = ["a/m_5_steps.zip", "a/m_5_steps/config.yml", "a/m_vecnormalize_5_steps.pkl"]
    add(remote, *wanted, "a/m_vecnormalize_9_steps.pkl", "b/m.zip", "b/config.yml")

    path = hub.download("hf://owner/repo@v2/a/m_5_steps.zip", "zip")

    assert path.is_file()
    assert (remote.fetched, remote.asked) == (wanted, ["v2"])


def test_safetensors_are_preferred_for_weights(remote):
    add(remote, "model.safetensors", "pytorch_model.bin", "config.yml")
    hub.download("hf://owner/repo", "weights")
    assert remote.fetched == ["model.safetensors"]


@pytest.mark.parametrize(
    ("address", "error", "message"),
    [
        ("hf://owner", ValueError, "hf://owner/repo"),
        ("hf://owner/other", FileNotFoundError, "no model owner/other"),
        ("hf://owner/repo", FileNotFoundError, "2 zip files.*a.zip, b.zip"),
        ("hf://owner/repo/c.zip", FileNotFoundError, "no file 'c.zip'.*a.zip, b.zip"),
    ],
)
def test_an_unclear_address_downloads_nothing(remote, address, error, message):
    add(remote, "a.zip", "b.zip")
    with pytest.raises(error, match=message):
        mechrl.load(address)
    assert remote.fetched == []


def test_being_offline_is_one_message(remote, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(huggingface_hub, "model_info", unreachable)
    with pytest.raises(ConnectionError, match=r"owner/repo.*no route"):
        mechrl.load("hf://owner/repo")
