"""Networks whose circuit is known, among units that are as active and do not matter.

True edges have weights near 1. Every other unit reads everything with weights of that size, and
every weight has a little noise, so no edge can be ruled out by an effect of exactly zero.
"""

import torch
from torch import nn
from torch.nn import functional as F

import mechrl

OUTPUT, NOISE = "(output)", 0.01


@torch.no_grad()
def plant(weight, edges, quiet=None):
    """Set `weight[receiver, sender]`. The `quiet` rows, by default the receivers, read nothing else."""
    weight.normal_(std=weight[0].numel() ** -0.5)
    for row in {receiver for _, receiver in edges} if quiet is None else quiet:
        weight[row] *= NOISE * weight.shape[1] ** 0.5
    for sender, receiver in edges:
        direction = F.normalize(torch.randn(weight[0, 0].numel()), dim=0)
        weight[receiver, sender] = direction.view(weight.shape[2:]) * (0.8 + 0.4 * torch.rand(()))


def readout(width, senders):
    layer = nn.Linear(width, len(senders) + 1, bias=False)
    plant(layer.weight, [(x, i) for i, x in enumerate(senders)], range(len(senders) + 1))
    return layer


def named(sender, receiver, edges):
    return {(sender, u, receiver, v) for u, v in edges}


class Mlp(nn.Module):
    shape, state = (6,), None

    def __init__(self):
        super().__init__()
        first, second = [(0, 1), (1, 1), (1, 4), (3, 6)], [(1, 2), (4, 2), (4, 5), (6, 5)]
        self.fc1, self.a, self.fc2, self.b = nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh()
        plant(self.fc1.weight, first)
        plant(self.fc2.weight, second)
        self.actor = readout(8, [2, 5])
        self.truth = named("obs", "a", first) | named("a", "b", second)
        self.truth |= named("b", OUTPUT, [(2, 0), (5, 0)])

    def forward(self, x):
        return self.actor(self.b(self.fc2(self.a(self.fc1(x)))))


class ResidualCnn(nn.Module):
    """Channel 1 reaches the output by the skip alone, and channel 3 by the branch as well."""

    shape, state = (3, 4, 4), None

    def __init__(self):
        super().__init__()
        stem, into, back = [(0, 1), (1, 3), (0, 4)], [(4, 0), (1, 2)], [(0, 3), (2, 3)]
        self.stem, self.into, self.back = (nn.Conv2d(n, 6, 3, padding=1) for n in (3, 6, 6))
        self.a, self.b, self.c = nn.ReLU(), nn.ReLU(), nn.ELU()
        plant(self.stem.weight, stem)
        plant(self.into.weight, into)
        plant(self.back.weight, back, quiet=[1, 3])
        self.actor = readout(6, [1, 3])
        self.truth = named("obs", "a", stem) | named("a", "b", into) | named("b", "c", back)
        self.truth |= named("a", "c", [(1, 1), (3, 3)]) | named("c", OUTPUT, [(1, 0), (3, 0)])

    def forward(self, x):
        a = self.a(self.stem(x))
        return self.actor(self.c(a + self.back(self.b(self.into(a))))[:, :, 1:3, 1:3].sum((2, 3)))


class Gru(nn.Module):
    shape, state = (5,), torch.zeros(6)

    def __init__(self):
        super().__init__()
        seen, written, recalled = [(0, 1), (2, 3)], [(1, 0), (3, 4)], [(2, 0), (5, 4)]
        self.fc, self.a, self.gru = nn.Linear(5, 6), nn.Tanh(), nn.GRUCell(6, 6)
        plant(self.fc.weight, seen)
        for weight, edges in ((self.gru.weight_ih, written), (self.gru.weight_hh, recalled)):
            for gate in weight.detach().chunk(3):
                plant(gate, edges)
        self.actor = readout(6, [0, 4])
        self.truth = named("obs", "a", seen) | named("a", "gru", written)
        self.truth |= named("state", "gru", [*recalled, (0, 0), (4, 4)])
        self.truth |= named("gru", OUTPUT, [(0, 0), (4, 0)])

    def forward(self, x, h):
        h = self.gru(self.a(self.fc(x)), h)
        return self.actor(h), h


class Transformer(nn.Module):
    """A head fetches feature 1 where feature 0 is high, a neuron mixes it, and a head passes it on.

    Features 0 to 3 of the stream are the input, 4 to 7 the circuit's and 8 to 11 the others'.
    """

    shape, state = (3, 4), None

    def __init__(self):
        super().__init__()
        self.first, self.second = self.attention(1, 0, 1, 4), self.attention(0, 3, 5, 6)
        self.up, self.neurons, self.down = nn.Linear(12, 6), nn.GELU(), nn.Linear(6, 12, bias=False)
        plant(self.up.weight, [(4, 2), (2, 2)])
        plant(self.down.weight, [(2, 5)], quiet=range(8))
        self.actor = readout(12, [4, 6])
        self.truth = named("obs", "first.z", [(0, 1), (1, 1)]) | named("obs", "neurons", [(2, 2)])
        self.truth |= named("first.z", "neurons", [(1, 2)]) | named("neurons", "second.z", [(2, 0)])
        self.truth |= named("obs", "second.z", [(3, 0)]) | named("first.z", OUTPUT, [(1, 0)])
        self.truth |= named("second.z", OUTPUT, [(0, 0)])

    @staticmethod
    def attention(head, key, value, written):
        layer, rows = nn.MultiheadAttention(12, 3, batch_first=True), range(4 * head, 4 * head + 4)
        reads = ([], [(key, rows[0])], [(value, rows[0])])
        for weight, edges in zip(layer.in_proj_weight.detach().chunk(3), reads, strict=True):
            plant(weight, edges, rows)
        layer.in_proj_bias.detach()[rows[0]] = 4.0
        plant(layer.out_proj.weight, [(rows[0], written)], quiet=range(8))
        return layer

    def forward(self, x):
        x = F.pad(x, (0, 8))
        x = x + self.first(x, x, x, need_weights=False)[0]
        x = x + self.down(self.neurons(self.up(x)))
        x = x + self.second(x, x, x, need_weights=False)[0]
        return self.actor(x[:, -1])


PLANTED = {"mlp": Mlp, "residual": ResidualCnn, "gru": Gru, "transformer": Transformer}


def planted(kind, pairs=128):
    """The agent, with clean and corrupt states. `agent.module.truth` holds the circuit's edges."""
    net = PLANTED[kind]()
    outputs = ("logits",) if net.state is None else ("logits", "state")
    agent = mechrl.wrap(net, torch.zeros(1, *net.shape), outputs=outputs, state=net.state)

    def states():
        state = None if net.state is None else torch.randn(pairs, len(net.state)).tanh()
        return mechrl.Inputs(torch.randn(pairs, *net.shape), state)

    return agent, states(), states()
