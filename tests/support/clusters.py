"""Jobs whose results must not depend on where they run, and a way to kill a worker in mid-job.

`python -m tests.support.clusters FOLDER` runs them on Ray, and only in a network namespace that has
nothing but a loopback interface: Ray probes cloud metadata addresses when it starts.
"""

import fcntl
import os
import signal
import socket
import struct
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl.rollouts import schedule, storage
from tests.support.games import episode_seed

EXACTLY = {"rtol": 0, "atol": 0, "equal_nan": True}
LEVEL = 15  # A setting that a test changes in its own process alone.


class Chaos(gym.Env):
    """A logistic map that the action nudges, so that one bit of rounding changes the return."""

    observation_space = gym.spaces.Box(-1, 2, (4,))
    action_space = gym.spaces.Box(-10, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.left = self.np_random.random(4), self.np_random.integers(20, 60)
        return self.x.astype(np.float32), {}

    def step(self, action):
        self.x, self.left = (3.9 * self.x * (1 - self.x) + action[0]) % 1, self.left - 1
        return self.x.astype(np.float32), float(self.x[0]), self.left == 0, False, {}


def chaotic_agent():
    """It holds a lock and a closure, and its environment is registered in this process alone."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    lock = threading.Lock()

    def step(obs):
        with lock:
            return net(obs)

    if "Chaos-v0" not in gym.registry:
        gym.register("Chaos-v0", entry_point="tests.support.clusters:Chaos")
    return mechrl.wrap(net, torch.zeros(1, 4), outputs="action", step=step, env="Chaos-v0")


def shrink_parts(set_attribute=setattr):
    """So that a recording of a thousand steps has many parts, each of several shards."""
    set_attribute(schedule, "STEPS_PER_ENV", 40)
    set_attribute(storage, "SHARD_ROWS", 30)


def process_id(env):
    """But for episode 0 of seed 1, which must read the same in every process."""
    return None if env.unwrapped.np_random_seed == episode_seed(1, 0) else os.getpid()


def killer(marker, when=lambda: True):
    """A concept that kills the first worker in which it is read `when` the time has come."""
    parent = os.getpid()

    def concept(env):
        if os.getpid() != parent and when():
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                return 0
            os.kill(os.getpid(), signal.SIGKILL)
        return 0

    return concept


def assert_same_rows(rollout, expected):
    for name in expected.columns:
        assert_close(rollout.read(name), expected.read(name), **EXACTLY)


def check_same_results(folder, n_jobs=2):
    agent, options = chaotic_agent(), {"envs": 3, "seed": 1}
    expected = mechrl.record(agent, steps=800, **options)
    concepts = {"process": process_id}
    for path in (None, folder / "run"):
        rollout = mechrl.record(
            agent, steps=800, concepts=concepts, path=path, n_jobs=n_jobs, **options
        )
        assert_same_rows(rollout, expected)
        assert ((rollout.concepts["process"] - os.getpid()).abs() > 0).sum() > 200
    direction = mechrl.Direction.along("1", torch.ones(64))
    alone, together = (
        mechrl.steering.sweep(agent, direction, None, [1], episodes=4, n_jobs=jobs, **options)
        for jobs in (1, n_jobs)
    )
    assert_close((together.returns, together.kl), (alone.returns, alone.kl), **EXACTLY)


def check_a_killed_worker(folder):
    """The worker dies with shards already written, which must be neither kept nor missed."""
    agent, marker, path = chaotic_agent(), folder / "killed", folder / "killed-run"
    concepts = {"zero": killer(marker, lambda: any(path.glob(".workers/*/shard-000001*")))}
    rollout = mechrl.record(agent, steps=800, envs=3, concepts=concepts, path=path, n_jobs=2)
    assert marker.exists()
    assert_same_rows(rollout, mechrl.record(agent, steps=800, envs=3))
    stored = mechrl.open_rollout(path, surplus=True)
    assert len(torch.stack([stored.episode, stored.step]).unique(dim=1).T) == len(stored)
    assert not (path / ".workers").exists()


def on_ray(folder):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Ray is started only where there is no network. Run this under `unshare -rn`.")
    with socket.socket() as handle:  # `ip link set lo up`, without the need for that program.
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 0x41))
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=str(folder), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0"
    )
    import joblib
    import ray
    from ray.util.joblib import register_ray

    register_ray()
    ray.init(
        address="local",
        num_cpus=2,
        resources={"TPU": 0},
        include_dashboard=False,
        object_store_memory=100_000_000,
        _node_ip_address="127.0.0.1",
    )
    try:
        shrink_parts()
        with joblib.parallel_config(backend="ray"):
            check_a_killed_worker(folder)
    finally:
        ray.shutdown()


if __name__ == "__main__":
    on_ray(Path(sys.argv[1]))
