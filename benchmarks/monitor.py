"""How much the monitor slows a training run with its default settings.

python -m benchmarks.monitor [REGEX] [--cpu-time]

Two runs of one job differ by more than the monitor costs, so the monitor is timed within a run: all
of the time inside its callback, over the rest of `learn`.
"""

import re
import sys
import time
from functools import partial

from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import mechrl
from benchmarks.job import scratch
from benchmarks.timing import describe_machine
from mechrl.training import MonitorCallback, pacing


def pong():
    mechrl.make_env("PongNoFrameskip-v4").close()  # This registers the games.
    frames = VecFrameStack(make_atari_env("PongNoFrameskip-v4", 4, seed=0), 4)
    return PPO("CnnPolicy", frames, n_steps=128, batch_size=256, n_epochs=4, seed=0)


def normalised():
    return PPO("MlpPolicy", VecNormalize(make_vec_env("Acrobot-v1", seed=0)), seed=0)


def logged():
    return PPO("MlpPolicy", "CartPole-v1", tensorboard_log=str(scratch("runs")), seed=0)


RUNS = {
    "A2C, CartPole": (partial(A2C, "MlpPolicy", "CartPole-v1", seed=0), 2000),
    "DQN, CartPole": (partial(DQN, "MlpPolicy", "CartPole-v1", seed=0), 10_000),
    "PPO, CartPole": (partial(PPO, "MlpPolicy", "CartPole-v1", seed=0), 20_480),
    "PPO, CartPole, TensorBoard": (logged, 20_480),
    "PPO, Acrobot, VecNormalize": (normalised, 20_480),
    "SAC, Pendulum": (partial(SAC, "MlpPolicy", "Pendulum-v1", seed=0), 2000),
    "PPO, Pong from pixels, short": (pong, 1024),
    "PPO, Pong from pixels, long": (pong, 20_480),
}


def measure(make, timesteps, clock):
    model, callback, inside = make(), MonitorCallback(), []

    def timed(hook, *arguments):
        start = clock()
        result = hook(*arguments)
        inside.append(clock() - start)
        return result

    for name in ("on_training_start", "on_rollout_start", "on_step", "on_training_end"):
        setattr(callback, name, partial(timed, getattr(callback, name)))
    start = clock()
    model.learn(timesteps, callback=callback)
    end = clock()
    history, training = callback.history(), end - start - sum(inside)
    return training, sum(inside) / training, clock() - end, len(history.steps)


if __name__ == "__main__":
    clock = pacing.perf_counter = (
        time.process_time if "--cpu-time" in sys.argv else time.perf_counter
    )
    pattern = next((word for word in sys.argv[1:] if not word.startswith("-")), "")
    describe_machine()
    print("| Run | Timesteps | Training | Slower by | Then `history()` | Measurements |")
    for name, (make, timesteps) in RUNS.items():
        if re.search(pattern, name):
            seconds, share, later, count = measure(make, timesteps, clock)
            cells = (
                name,
                f"{timesteps:,}",
                f"{seconds:.1f} s",
                f"{share:.1%}",
                f"{later:.1f} s",
                count,
            )
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
