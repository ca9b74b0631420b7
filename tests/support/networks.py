"""Small networks of each kind that mechrl must handle, and agents made of them."""

import torch
from torch import nn
from torch.nn import functional as F

import mechrl


class Mlp(nn.Module):
    def __init__(self, inputs=4, width=8, actions=2, inplace=False):
        super().__init__()
        self.fc1, self.act1 = nn.Linear(inputs, width), nn.ReLU(inplace=inplace)
        self.fc2, self.act2 = nn.Linear(width, width), nn.Tanh()
        self.actor, self.critic = nn.Linear(width, actions), nn.Linear(width, 1)

    def forward(self, x):
        x = self.act2(self.fc2(self.act1(self.fc1(x))))
        return self.actor(x), self.critic(x)


class Cnn(nn.Module):
    """In-place and functional activations, batch norm, pooling and a `view`."""

    def __init__(self):
        super().__init__()
        self.conv1, self.norm = nn.Conv2d(2, 5, 3, padding=1), nn.BatchNorm2d(5)
        self.relu = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(5, 6, 3, stride=2, padding=1)
        self.conv3 = nn.Conv2d(6, 4, 2, dilation=2, bias=False)
        self.fc, self.actor, self.critic = nn.Linear(16, 7), nn.Linear(7, 3), nn.Linear(7, 1)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = F.max_pool2d(self.relu(self.norm(self.conv1(x))), 2)
        x = self.conv3(F.elu(self.conv2(x)))
        x = self.relu(self.fc(x.relu().view(x.size(0), -1)))
        return self.actor(x), self.critic(x)


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x):
        out = self.conv2(F.relu(self.conv1(F.relu(x))))
        out += x
        return out


class ResidualCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block1, self.block2 = nn.Conv2d(2, 4, 3, stride=3), Block(4), Block(4)
        self.actor, self.critic = nn.Linear(100, 3), nn.Linear(100, 1)

    def forward(self, x):
        x = self.block2(self.block1(self.stem(x))).flatten(1).relu()
        return self.actor(x), self.critic(x)


class Recurrent(nn.Module):
    """One recurrent layer of any of torch's kinds, with its state as torch lays it out."""

    def __init__(self, kind, inputs=4, width=6, actions=2, **options):
        super().__init__()
        self.fc, self.memory = nn.Linear(inputs, 5), kind(5, width, **options)
        self.actor, self.critic = nn.Linear(width, actions), nn.Linear(width, 1)

    def forward(self, x, state):
        x = torch.tanh(self.fc(x))
        if isinstance(self.memory, nn.RNNBase):
            time = int(self.memory.batch_first)
            out, state = self.memory(x.unsqueeze(time), state)
            out = out.squeeze(time)
        else:
            state = self.memory(x, state)
            out = state[0] if isinstance(state, tuple) else state
        return self.actor(out), self.critic(out), state

    def initial_state(self):
        layers = [self.memory.num_layers] if isinstance(self.memory, nn.RNNBase) else []
        h = torch.zeros(*layers, self.memory.hidden_size)
        return (h, h.clone()) if isinstance(self.memory, nn.LSTM | nn.LSTMCell) else h


class Encoder(nn.Module):
    """Each entry of a vector is a token, and the last one is padding."""

    def __init__(self, batch_first=True):
        super().__init__()
        self.embed, self.batch_first = nn.Linear(1, 8), batch_first
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)
        self.actor, self.critic = nn.Linear(8, 2), nn.Linear(8, 1)

    def forward(self, x):
        padding = (torch.arange(x.shape[1], device=x.device) == x.shape[1] - 1).expand(x.shape)
        tokens = self.embed(x[..., None] if self.batch_first else x.T[..., None])
        x = self.encoder(tokens, src_key_padding_mask=padding).mean(int(self.batch_first))
        return self.actor(x), self.critic(x)


class LastToken(Encoder):
    """Only the last token is read, as in most transformer policies."""

    def forward(self, x):
        x = self.encoder(self.embed(x[..., None]))
        return self.actor(x[:, -1]), self.critic(x.tanh() * 2)[:, -1, :]


RECURRENT = {
    "gru_cell": lambda: Recurrent(nn.GRUCell),
    "lstm_cell": lambda: Recurrent(nn.LSTMCell),
    "gru": lambda: Recurrent(nn.GRU, batch_first=True),
    "lstm": lambda: Recurrent(nn.LSTM),
    "stacked_lstm": lambda: Recurrent(nn.LSTM, num_layers=2),
}
NETWORKS = {
    "mlp": Mlp,
    "cnn": Cnn,
    "residual": ResidualCnn,
    "encoder": Encoder,
    "time_major_encoder": lambda: Encoder(batch_first=False),
    "last_token": LastToken,
    **RECURRENT,
}


def observations(net, rows, seed=0):
    shape = (2, 16, 16) if isinstance(net, Cnn | ResidualCnn) else (4,)
    return torch.randn(rows, *shape, generator=torch.Generator().manual_seed(seed))


def agent_of(net, **options):
    outputs, state = ("logits", "value"), None
    if isinstance(net, Recurrent):
        outputs, state = (*outputs, "state"), net.initial_state()
    return mechrl.wrap(net, example=observations(net, 1), outputs=outputs, state=state, **options)


def situations(agent, rows, seed=0):
    """Observations, with a state that a few steps of memory have filled."""
    state = None
    for step in range(3 * agent.recurrent):
        state = agent(observations(agent.module, rows, seed + 100 + step), state).state
    return mechrl.Inputs(observations(agent.module, rows, seed), state)
