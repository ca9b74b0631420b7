"""Recording, evaluating and storing play, beside loops written by hand."""

import copy
from functools import cache, partial

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

import mechrl
from benchmarks.job import Peer, Race, job, scratch
from benchmarks.networks import atari_cnn, unseen_mlp
from mechrl.zoo.pong.train import make_env as pong_on_gymnasium

GAME, SITE, ATARI_SITES = "Acrobot-v1", "body.hidden", ["net.relu3", "net.relu4"]


def mlp_agent():
    net = unseen_mlp(inputs=6, actions=3)
    return mechrl.wrap(net, torch.zeros(1, 6), outputs=("logits", "value"), env=GAME)


@cache
def recorded(steps):
    return mechrl.record(mlp_agent(), steps=steps, sites=SITE, progress=False)


def env_seed(episode):
    """The seed that mechrl gives this episode, so that both sides play the same ones."""
    state = np.random.SeedSequence(0, spawn_key=(episode,)).generate_state(1, np.uint64)
    return int(state[0] >> 33)


@torch.inference_mode()
def hooked_loop(net, env, steps, sites):
    """Records from one environment, or from a vector of them."""
    kept, is_vector = (
        {name: [] for name in ("obs", "actions", "rewards", "ends", *sites)},
        isinstance(env, gym.vector.VectorEnv),
    )
    hooks = [
        net.get_submodule(site).register_forward_hook(lambda _, __, x, s=site: kept[s].append(x))
        for site in sites
    ]
    obs, _ = env.reset(seed=0)
    for _ in range(steps // env.num_envs if is_vector else steps):
        kept["obs"].append(torch.from_numpy(obs if is_vector else obs[None]))
        output = net(kept["obs"][-1])
        actions = (output[0] if isinstance(output, tuple) else output).argmax(-1).numpy()
        obs, reward, terminated, truncated, _ = env.step(actions if is_vector else int(actions[0]))
        for name, x in {
            "actions": actions,
            "rewards": reward,
            "ends": terminated | truncated,
        }.items():
            kept[name].append(torch.as_tensor(x).view(-1))
        if not is_vector and (terminated or truncated):
            obs, _ = env.reset()
    for hook in hooks:
        hook.remove()
    return {name: torch.cat(rows) for name, rows in kept.items()}


@torch.inference_mode()
def batched_returns(net, episodes, max_steps):
    envs, returns = [gym.make(GAME) for _ in range(episodes)], np.zeros(episodes)
    seen = {i: env.reset(seed=env_seed(i))[0] for i, env in enumerate(envs)}
    for _ in range(max_steps):
        actions = net(torch.from_numpy(np.stack(list(seen.values()))))[0].argmax(-1).tolist()
        for i, action in zip(list(seen), actions, strict=True):
            seen[i], reward, terminated, truncated, _ = envs[i].step(action)
            returns[i] += reward
            if terminated or truncated:
                del seen[i]
        if not seen:
            break
    return torch.from_numpy(returns)


class FromPixels(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = atari_cnn()

    def forward(self, frames):
        return self.net(frames / 255)


def on_threads(count, run):
    threads = torch.get_num_threads()
    torch.set_num_threads(count or threads)
    try:
        return run()
    finally:
        torch.set_num_threads(threads)


@job("record", "Pong with two layers of the Atari CNN", target=2.5)
def record_atari(scale):
    net, steps, sampled = FromPixels(), 5000 * scale, 2000
    agent = mechrl.wrap(net, torch.zeros(1, 4, 84, 84, dtype=torch.uint8))
    ours = partial(mechrl.record, agent, partial(mechrl.make_atari, "ALE/Pong-v5"), steps)
    loop = partial(hooked_loop, net, pong_on_gymnasium(), sampled, ATARI_SITES)
    peers = [Peer("hooks", partial(on_threads, n, loop), share=sampled / steps) for n in (1, None)]
    return Race("5,000 steps", partial(ours, sites=ATARI_SITES), peers)


@job("record", "an MLP")
def record(scale):
    agent, steps = mlp_agent(), 4000 * scale

    def vector(envs):
        return hooked_loop(agent.module, gym.make_vec(GAME, envs, "sync"), steps, [SITE])

    ours = partial(mechrl.record, agent, steps=steps, sites=SITE, max_steps=125)
    return Race("4,000 steps", ours, [Peer("hooks on a vector", partial(vector, 32))])


@job("evaluate")
def evaluate(scale):
    agent, episodes = mlp_agent(), 30 * scale
    loop = partial(batched_returns, agent.module, episodes, 100)
    peer = Peer("batched loop", loop, lambda ours, theirs: assert_close(ours.returns, theirs))
    return Race(
        "30 episodes", partial(mechrl.evaluate, agent, None, episodes, max_steps=100), [peer]
    )


@job("compare")
def compare(scale):
    first, second, episodes = mlp_agent(), mlp_agent(), 30 * scale

    def loop():
        before, after = (batched_returns(x.module, episodes, 50) for x in (first, second))
        return after - before

    peer = Peer("batched loop", loop, lambda ours, theirs: assert_close(ours.values, theirs))
    ours = partial(mechrl.compare, first, second, None, episodes, max_steps=50)
    return Race("30 episodes", ours, [peer])


@job("replay")
def replay(scale):
    agent, rollout = mlp_agent(), recorded(4000)[torch.arange(20_000 * scale) % 4000].apart()
    obs = rollout.obs

    @torch.inference_mode()
    def hooks():
        kept = []
        with agent.module.body.hidden.register_forward_hook(lambda _, __, x: kept.append(x)):
            outputs = [agent.module(rows) for rows in obs.split(4096)]
        return torch.cat(kept), *map(torch.cat, zip(*outputs, strict=True))

    peer = Peer("hooks", hooks, lambda ours, theirs: assert_close(ours[SITE], theirs[0]))
    return Race("20,000 steps", partial(mechrl.replay, agent, rollout, sites=SITE), [peer])


def long_rollout(scale):
    steps = 20_000 * scale
    return mechrl.Rollout.from_tensors({SITE: torch.randn(steps, 256)}, torch.arange(steps) // 200)


@job("save_rollout", "with checksums, flushed to disk")
def save_rollout(scale):
    rollout = long_rollout(scale)
    return Race("20 MB", lambda: mechrl.save_rollout(rollout, scratch("run")))


@job("open_rollout", "and a checked read of a site")
def open_rollout(scale):
    folder = scratch("run")
    mechrl.save_rollout(long_rollout(scale), folder)
    return Race("20 MB", lambda: mechrl.open_rollout(folder)[SITE])


def in_mid_game():
    env = mechrl.make_env("MiniGrid-DoorKey-8x8-v0")
    env.reset(seed=0)
    return env


@job("snapshot")
def snapshot(scale):
    env, times = in_mid_game(), range(10 * scale)
    peer = Peer("deepcopy", lambda: [copy.deepcopy(env) for _ in times])
    return Race("10 MiniGrid states", lambda: [mechrl.snapshot(env) for _ in times], [peer])


@job("restore")
def restore(scale):
    env, times = in_mid_game(), range(10 * scale)
    saved, peer = (
        mechrl.snapshot(env),
        Peer("deepcopy", lambda: [copy.deepcopy(env) for _ in times]),
    )
    return Race("10 MiniGrid states", lambda: [mechrl.restore(env, saved) for _ in times], [peer])


@job("make_atari", "its steps")
def make_atari(scale):
    def play(env):
        env.reset(seed=0)
        for step in range(200 * scale):
            if any(env.step(step % 6)[2:4]):
                env.reset()

    ours, theirs = mechrl.make_atari("ALE/Pong-v5"), pong_on_gymnasium()
    return Race("200 steps", partial(play, ours), [Peer("Gymnasium", partial(play, theirs))])
