import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import mechrl
from mechrl.zoo import memory
from mechrl.zoo.memory import train
from mechrl.zoo.memory.network import WINDOW, MemoryTransformer

EPISODES = 200
KEY, BALL = 1, 2
# Where the cue is in the first observation: on the agent's left.
CUE = (3, 1)


@pytest.fixture(scope="module", params=["memory-transformer", "memory-gru"])
def agent(request):
    return mechrl.load(request.param)


def success(agent):
    return (mechrl.evaluate(agent, episodes=EPISODES, seed=1).returns > 0).float().mean()


def test_it_solves_the_task(agent):
    assert success(agent) >= 0.95


def test_it_is_at_chance_once_its_memory_of_the_cue_is_wiped(agent):
    site = "state.mask" if agent.window else "state"
    assert 0.4 < success(agent.edited(mechrl.Ablate(site, when=range(1, 2)))) < 0.6


def test_the_cue_shows_at_the_first_step_only(agent):
    rollout = mechrl.record(agent, steps=6 * 40, sites=[])
    episodes = rollout.obs.unflatten(0, (40, 6))
    cue_is_key, turn = episodes[:, 0, KEY, *CUE], rollout.actions.view(40, 6)[:, 4]

    assert torch.equal(cue_is_key, 1 - episodes[:, 0, BALL, *CUE])
    # The same views from step 1 until the turn lead to both turns, told apart only by the cue.
    views = episodes[:, 1:5].flatten(1).unique(dim=0, return_inverse=True)[1]
    assert len(torch.stack([views, turn]).unique(dim=1).T) == 2 * len(views.unique()) == 4


def test_patching_the_cue_at_its_step_sends_it_to_the_other_object(agent):
    site = "blocks.0.hook_resid_pre" if agent.window else "gru"
    rollout = mechrl.record(agent, steps=6 * 40, sites=site)
    first = rollout[rollout.step == 0]
    saw_key = first.obs[:, KEY, *CUE].bool()
    # The ends of the hallway are out of view at first, so any episode with a key will do.
    key = first[site][saw_key][:1]

    def succeeds(**options):
        patched = agent.edited(mechrl.Patch(site, key, when=range(1), **options))
        return mechrl.evaluate(patched, episodes=40).returns > 0

    assert torch.equal(succeeds(carry=True), saw_key)
    assert succeeds(carry=False).all()


def test_the_transformers_recording_equals_a_plain_loop_without_a_bridge():
    agent, site = mechrl.load("memory-transformer"), "blocks.1.hook_resid_post"
    net, seen = MemoryTransformer(), []
    net.load_state_dict(load_file(f"{memory.__path__[0]}/transformer.safetensors"))
    net.body.layers[1].register_forward_hook(lambda *call: seen.append(call[-1][0][0]))
    wander = mechrl.epsilon_greedy(0.5)
    rollout = mechrl.record(agent, steps=100, sites=site, act=wander, envs=3)
    assert rollout.step.max() > WINDOW
    assert rollout.episode.max() > 3

    for obs, step in zip(rollout.obs, rollout.step, strict=True):
        if step == 0:
            frames = [0 * obs] * WINDOW
        frames.append(obs)
        stack = torch.stack(frames[-WINDOW:])[None]
        net.body(inputs_embeds=net.embed(stack.flatten(2)), attention_mask=train.is_real(stack))

    assert_close(rollout[site], torch.stack(seen), rtol=1e-4, atol=1e-4)
    assert_close(
        mechrl.replay(agent, rollout, sites=site)[site], rollout[site], rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("kind", ["transformer", "gru"])
def test_the_training_script_writes_weights_that_fit(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(train, "STEPS", 1)
    train.train(kind, tmp_path / "weights.safetensors")
    fresh, bundled = (
        {name: x.shape for name, x in load_file(path).items()}
        for path in (tmp_path / "weights.safetensors", f"{memory.__path__[0]}/{kind}.safetensors")
    )
    assert fresh == bundled
