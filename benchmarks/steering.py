"""What steering adds to a step, and a sweep against a hooked loop per strength.

Run with `python -m benchmarks.steering`. Add `--cpu-time` on a busy machine, with one thread.
"""

import sys
import time
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import mechrl
from benchmarks.networks import atari_cnn
from benchmarks.timing import describe_machine

CLOCK = time.process_time if "--cpu-time" in sys.argv else time.perf_counter
STRENGTHS = np.linspace(-1, 1, 9).tolist()
ROUNDS = 2


def race(jobs, rounds):
    """Each job's result and best time. They take turns, so that a slow spell hits all alike."""
    results, seconds = {}, {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            start = CLOCK()
            results[name] = job()
            seconds[name].append(CLOCK() - start)
    return results, {name: min(times) for name, times in seconds.items()}


def one_step(batch, rounds):
    net, obs = atari_cnn(), torch.rand(batch, 4, 84, 84)
    agent = mechrl.wrap(net, example=obs)
    jobs = {"module": torch.no_grad()(partial(net, obs)), "plain": partial(agent, obs)}
    for site in ("relu2", "relu4"):
        direction = mechrl.Direction.along(site, torch.randn(agent.sites[site]))
        jobs[site] = partial(agent.edited(mechrl.Steer(direction)), obs)
    seconds = race(jobs, rounds)[1]
    module, plain = seconds.pop("module"), seconds.pop("plain")
    extra = ", ".join(f"{site} {steered / plain - 1:+.1%}" for site, steered in seconds.items())
    print(
        f"Step at batch {batch}: bare module {module * 1e3:.2f} ms, plain agent "
        f"{plain * 1e3:.2f} ms; steered at {extra}"
    )


@torch.no_grad()
def hooked_loop(agent, direction, episodes, together):
    """Each strength in turn, `together` episodes at a time, with a second pass for the KL."""
    net, offset = agent.module, None
    envs = [gym.make(agent.env) for _ in range(together)]
    returns, kl, lengths = np.zeros((3, len(STRENGTHS), episodes))

    def log_policy(obs):
        output = net(obs)
        return (output[0] if isinstance(output, tuple) else output).log_softmax(-1)

    layer = net.get_submodule(direction.site)
    with layer.register_forward_hook(lambda _, __, x: x if offset is None else x + offset):
        for level, strength in enumerate(STRENGTHS):
            vector = strength * direction.spread * direction.vector
            for first in range(0, episodes, together):
                seen = {
                    i: envs[i - first].reset(seed=env_seed(i))[0]
                    for i in range(first, first + together)
                }
                while seen:
                    obs, offset = torch.from_numpy(np.stack(list(seen.values()))), None
                    was, offset = log_policy(obs), vector
                    now = log_policy(obs)
                    costs = (was.exp() * (was - now)).sum(-1).tolist()
                    for i, action, cost in zip(
                        list(seen), now.argmax(-1).tolist(), costs, strict=True
                    ):
                        seen[i], reward, terminated, truncated, _ = envs[i - first].step(action)
                        returns[level, i] += reward
                        kl[level, i] += cost
                        lengths[level, i] += 1
                        if terminated or truncated:
                            del seen[i]
    return returns, kl / lengths


def env_seed(episode):
    """The seed that mechrl gives this episode, so that both sides play the same ones."""
    return int(
        np.random.SeedSequence(0, spawn_key=(episode,)).generate_state(1, np.uint64)[0] >> 33
    )


def nine_strengths(agent, site, episodes, rounds):
    rollout = mechrl.record(agent, steps=1000, sites=[site], progress=False)
    direction = mechrl.steering.contrast(rollout, site, rollout.actions == 1)
    options = {"episodes": episodes, "control": False, "progress": False}
    jobs = {
        "sweep": partial(mechrl.steering.sweep, agent, direction, None, STRENGTHS, **options),
        "a hooked loop": partial(hooked_loop, agent, direction, episodes, 1),
        "a hooked loop that batches its episodes": partial(
            hooked_loop, agent, direction, episodes, episodes
        ),
    }
    results, seconds = race(jobs, rounds)
    curve, ours = results.pop("sweep"), seconds.pop("sweep")
    print(f"{agent.env}, 9 strengths x {episodes} episodes: sweep {ours:.2f} s")
    for name, (returns, kl) in results.items():
        np.testing.assert_array_equal(curve.returns[0], returns)
        np.testing.assert_allclose(curve.kl[0], kl, rtol=1e-3, atol=1e-5)
        print(f"  {seconds[name] / ours:.1f}x as fast as {name} ({seconds[name]:.2f} s)")


def cartpole_agent():
    """Stable-Baselines3's default shape, with weights set so that it pushes the way the pole falls."""
    net = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))
    states = torch.randn(4096, 4) * 0.3
    push = states @ torch.tensor([0.5, 1.0, 10.0, 3.0])
    with torch.no_grad():
        features = nn.functional.pad(net[:-1](states), (0, 1), value=1.0).double()
        fit = torch.linalg.lstsq(features, torch.stack([-push, push], 1).double()).solution
        net[-1].weight.copy_(fit[:-1].T)
        net[-1].bias.copy_(fit[-1])
    return mechrl.wrap(net.eval(), example=states[:1], env="CartPole-v1")


if __name__ == "__main__":
    torch.manual_seed(0)
    describe_machine()
    one_step(batch=1, rounds=1000)
    one_step(batch=16, rounds=150)
    nine_strengths(cartpole_agent(), "3", episodes=20, rounds=ROUNDS)
    nine_strengths(mechrl.load("maze", act="greedy"), "hidden", episodes=20, rounds=ROUNDS)
