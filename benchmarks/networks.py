"""Standard architectures to time."""

from collections import OrderedDict

from torch import nn


def atari_cnn():
    """The network of Mnih et al. (2015), for 4x84x84 inputs."""
    layers = OrderedDict(
        conv1=nn.Conv2d(4, 32, 8, stride=4),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(32, 64, 4, stride=2),
        relu2=nn.ReLU(),
        conv3=nn.Conv2d(64, 64, 3),
        relu3=nn.ReLU(),
        flatten=nn.Flatten(),
        fc=nn.Linear(3136, 512),
        relu4=nn.ReLU(),
        actor=nn.Linear(512, 6),
    )
    return nn.Sequential(layers).eval()


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x):
        return x + self.conv2(self.conv1(x.relu()).relu())


def impala():
    """The residual network of Espeholt et al. (2018), for 3x64x64 inputs."""
    layers = OrderedDict()
    for stage, (inputs, channels) in enumerate([(3, 16), (16, 32), (32, 32)]):
        layers[f"conv{stage}"] = nn.Conv2d(inputs, channels, 3, padding=1)
        layers[f"pool{stage}"] = nn.MaxPool2d(3, stride=2, padding=1)
        layers[f"first{stage}"], layers[f"second{stage}"] = Residual(channels), Residual(channels)
    head = {"relu": nn.ReLU(), "flatten": nn.Flatten(), "fc": nn.Linear(2048, 256)}
    return nn.Sequential(layers | head | {"hidden": nn.ReLU(), "actor": nn.Linear(256, 15)}).eval()


def mlp():
    layers = OrderedDict(fc1=nn.Linear(17, 256), act1=nn.Tanh(), fc2=nn.Linear(256, 256))
    return nn.Sequential(layers | {"act2": nn.Tanh(), "actor": nn.Linear(256, 6)}).eval()


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.gru, self.actor = nn.Linear(64, 128), nn.GRUCell(128, 256), nn.Linear(256, 6)

    def forward(self, x, h):
        h = self.gru(self.fc(x).relu(), h)
        return self.actor(h), h


def transformer(tokens=16):
    """Four layers of eight heads on TransformerLens, for float inputs of width 128."""
    from transformer_lens import TransformerBridge, TransformerBridgeConfig

    sizes = {"d_model": 128, "n_layers": 4, "n_heads": 8, "d_head": 16, "n_ctx": tokens}
    config = TransformerBridgeConfig(d_vocab=1, d_vocab_out=6, act_fn="gelu", seed=0, **sizes)
    return TransformerBridge.boot_native(config).eval()


class ActorCritic(nn.Module):
    """A policy head and a value head on any body."""

    def __init__(self, body, width, actions):
        super().__init__()
        self.body, self.actor, self.critic = body, nn.Linear(width, actions), nn.Linear(width, 1)

    def forward(self, obs):
        hidden = self.body(obs)
        return self.actor(hidden), self.critic(hidden)


def unseen_mlp(inputs=4, actions=2):
    """Like `unseen_cnn`, for vectors. The defaults fit CartPole."""
    layers = OrderedDict(fc1=nn.Linear(inputs, 200), act1=nn.ELU(), fc2=nn.Linear(200, 100))
    body = nn.Sequential(layers | {"hidden": nn.ELU()})
    return ActorCritic(body, 100, actions).eval()


def unseen_cnn(actions=7):
    """An actor-critic for 3x60x80 inputs, of sizes and layers that no fast path was tuned on."""
    layers = OrderedDict(
        conv1=nn.Conv2d(3, 24, 5, stride=2, padding=2),
        act1=nn.LeakyReLU(),
        pool=nn.MaxPool2d(2),
        conv2=nn.Conv2d(24, 40, 3, stride=2),
        act2=nn.LeakyReLU(),
        flatten=nn.Flatten(),
        fc=nn.Linear(40 * 7 * 9, 300),
        hidden=nn.LeakyReLU(),
    )
    return ActorCritic(nn.Sequential(layers), 300, actions).eval()
