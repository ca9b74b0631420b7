"""Which earlier steps a decision rests on. Every side also does an untrained copy."""

from functools import partial

import torch
from torch import nn

import mechrl
from benchmarks.job import Peer, Race, job
from benchmarks.jobs._maps import first_logit, same_values
from mechrl import saliency

LAGS = 16


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.memory, self.actor = nn.Linear(6, 80), nn.GRUCell(80, 160), nn.Linear(160, 3)

    def forward(self, obs, state):
        state = self.memory(self.fc(obs).tanh(), state)
        return self.actor(state), state


def with_a_past(method, by_hand, options, scale):
    nets = Remembering(), Remembering()
    setup = {"outputs": ("logits", "state"), "state": torch.zeros(160), "env": "Acrobot-v1"}
    agent = mechrl.wrap(nets[0], torch.zeros(1, 6), **setup)
    rollout = mechrl.record(agent, steps=100 * scale, max_steps=100, sites=[], progress=False)
    late = rollout.step >= 36
    frames = torch.stack([rollout.future(rollout.obs, -lag)[late] for lag in range(LAGS + 1)])
    start = rollout.future(rollout.state, -LAGS)[late]

    def target(net, frames):
        state = start
        for frame in frames.flip(0):
            logits, state = net(frame, state)
        return logits[:, 0]

    def loop():
        return next(iter([by_hand(partial(target, net), frames).T for net in nets]))

    ours = partial(method, agent, rollout[late], target=first_logit, lags=LAGS, fill=0.0, **options)
    return Race(f"64 steps, {LAGS} lags", ours, [Peer("loop", loop, same_values)] * bool(by_hand))


@torch.no_grad()
def blank_each(target, frames):
    blanked = [target(frames.index_fill(0, lag, 0)) for lag in torch.arange(len(frames))]
    return (torch.stack(blanked) - target(frames)).abs()


def integrate(target, frames):
    points = [(frames * (step + 0.5) / 8).requires_grad_() for step in range(8)]
    slopes = torch.stack([torch.autograd.grad(target(x).sum(), x)[0] for x in points])
    return (slopes.mean(0) * frames).sum(2).abs()


job("saliency.drop_frames")(partial(with_a_past, saliency.drop_frames, blank_each, {}))
job("saliency.state_gradients")(
    partial(with_a_past, saliency.state_gradients, integrate, {"steps": 8})
)
job("saliency.gate_analysis")(partial(with_a_past, saliency.gate_analysis, None, {}))


@job("saliency.attention_rollout")
def attention_rollout(scale):
    agent = mechrl.load("memory-transformer")
    rollout = mechrl.record(agent, steps=64 * scale, sites=[], progress=False)
    return Race("64 steps", partial(saliency.attention_rollout, agent, rollout))
