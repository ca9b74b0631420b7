"""Joseph Bloom's `dt-minigrid-memory` Decision Transformer, written from its card."""

import gymnasium as gym
import torch
from minigrid.wrappers import ImgObsWrapper, OneHotPartialObsWrapper
from safetensors.torch import load_file
from torch import nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint

import mechrl

WIDTH, HEADS, HEAD_WIDTH, HIDDEN, STEPS = 128, 4, 32, 256, 9


class Part(nn.Module):
    """Parameters by name and shape, and HookPoints by name."""

    def __init__(self, hooks="", **shapes):
        super().__init__()
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.zeros(shape)))
        for name in hooks.split():
            setattr(self, f"hook_{name}", HookPoint())


class Norm(Part):
    def __init__(self):
        super().__init__(w=WIDTH, b=WIDTH)

    def forward(self, x):
        return nn.functional.layer_norm(x, (WIDTH,), self.w, self.b)


class Attention(Part):
    def __init__(self):
        weights = {f"W_{kind}": (HEADS, WIDTH, HEAD_WIDTH) for kind in "QKV"}
        biases = {f"b_{kind}": (HEADS, HEAD_WIDTH) for kind in "QKV"}
        output = {"W_O": (HEADS, HEAD_WIDTH, WIDTH), "b_O": WIDTH}
        super().__init__("q k v attn_scores pattern z", **weights, **biases, **output)

    def forward(self, x):
        q = self.hook_q(torch.einsum("btd,hde->bthe", x, self.W_Q) + self.b_Q)
        k = self.hook_k(torch.einsum("btd,hde->bthe", x, self.W_K) + self.b_K)
        v = self.hook_v(torch.einsum("btd,hde->bthe", x, self.W_V) + self.b_V)
        scores = torch.einsum("bqhe,bkhe->bhqk", q, k) / HEAD_WIDTH**0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
        scores = self.hook_attn_scores(scores.masked_fill(future, -torch.inf))
        pattern = self.hook_pattern(scores.softmax(-1))
        z = self.hook_z(torch.einsum("bhqk,bkhe->bqhe", pattern, v))
        return torch.einsum("bqhe,hed->bqd", z, self.W_O) + self.b_O


class GatedMlp(Part):
    def __init__(self):
        wide = (WIDTH, HIDDEN)
        super().__init__(
            "pre post", W_gate=wide, W_in=wide, b_in=HIDDEN, W_out=wide[::-1], b_out=WIDTH
        )

    def forward(self, x):
        gate = self.hook_pre(x @ self.W_gate).relu()
        return self.hook_post(gate * (x @ self.W_in) + self.b_in) @ self.W_out + self.b_out


class Block(Part):
    def __init__(self):
        super().__init__("resid_pre attn_out resid_mid mlp_out resid_post")
        self.ln1, self.attn, self.ln2, self.mlp = Norm(), Attention(), Norm(), GatedMlp()

    def forward(self, x):
        x = self.hook_resid_pre(x)
        x = self.hook_resid_mid(x + self.hook_attn_out(self.attn(self.ln1(x))))
        return self.hook_resid_post(x + self.hook_mlp_out(self.mlp(self.ln2(x))))


class Transformer(HookedRootModule):
    def __init__(self):
        super().__init__()
        self.hook_embed, self.pos_embed = HookPoint(), Part(W_pos=(3 * STEPS - 1, WIDTH))
        self.blocks, self.ln_final = nn.ModuleList([Block(), Block()]), Norm()
        self.setup()

    def forward(self, tokens):
        x = self.hook_embed(tokens) + self.pos_embed.W_pos
        for block in self.blocks:
            x = block(x)
        return self.ln_final(x)


class DecisionTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.reward_embedding = nn.Sequential(nn.Linear(1, WIDTH, bias=False))
        self.state_embedding = nn.Linear(980, WIDTH, bias=False)
        self.action_embedding = nn.Sequential(nn.Embedding(8, WIDTH))
        self.time_embedding = nn.Embedding(1001, WIDTH)
        self.transformer = Transformer()
        self.action_predictor = nn.Linear(WIDTH, 7)

    def forward(self, states, actions, rtg, timesteps):
        """Logits for every step. All have nine steps, and the last action is left out."""
        parts = [
            self.reward_embedding(rtg[..., None]),
            self.state_embedding(states.float().movedim(-1, 2).flatten(2)),
            self.action_embedding(actions),
        ]
        tokens = torch.stack(parts, dim=2) + self.time_embedding(timesteps)[:, :, None]
        return self.action_predictor(self.transformer(tokens.flatten(1, 2)[:, :-1])[:, 1::3])


class FixedStart(gym.Wrapper):
    def reset(self, **options):
        _, info = self.env.reset(**options)
        self.unwrapped.agent_pos = (1, 3)
        return self.unwrapped.gen_obs(), info


def make_env():
    task = FixedStart(mechrl.make_env("MiniGrid-MemoryS7-v0", max_steps=50))
    return ImgObsWrapper(OneHotPartialObsWrapper(task))


def load_network(agents):
    weights = load_file(agents / "dt-minigrid-memory" / "weights.safetensors")
    net = DecisionTransformer()
    net.load_state_dict({name: weights[name] for name in net.state_dict()})
    return net


def load_dt(agents, target_return=0.892):
    net = load_network(agents)
    return mechrl.wrap(
        net,
        example=torch.zeros(1, 7, 7, 20),
        window=mechrl.Window(STEPS, pad_action=7, target_return=target_return, tokens_per_step=3),
        step=lambda past: net(past.obs, past.actions, past.returns_to_go, past.timesteps)[:, -1],
        env=make_env,
        name="dt-minigrid-memory",
    )
