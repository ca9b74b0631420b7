"""Record Pong with the Atari CNN's activations, beside one Gymnasium environment with hooks.

python -m benchmarks.recording [steps]
"""

import sys

import torch
from torch import nn

import mechrl
from benchmarks.networks import atari_cnn
from benchmarks.timing import describe_machine, timed
from mechrl.zoo.pong.train import make_env

SITES = ["net.relu3", "net.relu4"]


class FromPixels(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = atari_cnn()

    def forward(self, frames):
        return self.net(frames / 255)


@torch.inference_mode()
def hooked_loop(net, steps):
    env, kept = make_env(), {name: [] for name in ("obs", *SITES)}
    hooks = [
        net.get_submodule(site).register_forward_hook(
            lambda _, __, out, s=site: kept[s].append(out)
        )
        for site in SITES
    ]
    obs, _ = env.reset(seed=0)
    for _ in range(steps):
        kept["obs"].append(torch.from_numpy(obs)[None])
        obs, _, terminated, truncated, _ = env.step(int(net(kept["obs"][-1]).argmax()))
        if terminated or truncated:
            obs, _ = env.reset()
    for hook in hooks:
        hook.remove()
    return {name: torch.cat(rows) for name, rows in kept.items()}


def emulator_alone(steps):
    env = make_env()
    env.reset(seed=0)
    ale = env.unwrapped.ale
    for _ in range(4 * steps):
        ale.act(0)
        if ale.game_over():
            ale.reset_game()


def main(steps=50_000):
    describe_machine()
    torch.manual_seed(0)
    net, cores = FromPixels(), torch.get_num_threads()
    agent = mechrl.wrap(net, example=torch.zeros(1, 4, 84, 84, dtype=torch.uint8))
    ours = {
        name: timed(lambda env=env: len(mechrl.record(agent, env, steps, sites=SITES)))[1]
        for name, env in {
            "make_atari": lambda: mechrl.make_atari("ALE/Pong-v5"),
            "Gymnasium's wrappers": make_env,
        }.items()
    }
    _, emulator = timed(lambda: emulator_alone(steps))
    peer = float("inf")
    for threads in {1, cores}:
        torch.set_num_threads(threads)
        peer = min(peer, timed(lambda: len(hooked_loop(net, steps)))[1])
    print(f"{steps:,} steps, start-up included")
    print(f"The emulator alone, on one core: {steps / emulator:,.0f} steps/s")
    print(f"The hooked loop: {steps / peer:,.0f} steps/s")
    for name, seconds in ours.items():
        ratios = f"{peer / seconds:.2f}x the loop, {emulator / seconds:.0%} of the emulator"
        print(f"mechrl on {name}: {steps / seconds:,.0f} steps/s, {ratios}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
