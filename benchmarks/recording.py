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
    _, ours = timed(lambda: len(mechrl.record(agent, make_env, steps, sites=SITES, progress=False)))
    _, emulator = timed(lambda: emulator_alone(steps))
    peer = float("inf")
    for threads in {1, cores}:
        torch.set_num_threads(threads)
        peer = min(peer, timed(lambda: len(hooked_loop(net, steps)))[1])
    print(f"{steps:,} steps, start-up included")
    print(f"hooked loop {steps / peer:6,.0f} steps/s")
    print(f"mechrl      {steps / ours:6,.0f} steps/s  {peer / ours:.2f}x")
    print(f"emulator    {steps / emulator:6,.0f} steps/s on one core")
    print(f"mechrl runs at {emulator / ours:.0%} of that")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
