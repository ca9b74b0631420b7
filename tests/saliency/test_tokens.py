"""Token relevance, on a policy that reads messages through distilgpt2."""

import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl.core.errors import NotApplicableError
from mechrl.saliency.relevance.tokens import token_relevance
from tests.support.networks import Mlp, agent_of

MODEL, LENGTH = "distilbert/distilgpt2", 16
COLOURS = [" red", " blue", " green", " yellow"]
OPENINGS = ["Take the", "I found a", "Quick, grab the", "You will need the"]
ENDINGS = ["", " by the well", " today", " near the mill"]


class Messages(gym.Env):
    """One step: a message names a key's colour, and picking that colour earns 1."""

    action_space = gym.spaces.Discrete(len(COLOURS))

    def __init__(self, tokenizer):
        ids = gym.spaces.Box(0, len(tokenizer), (LENGTH,), np.int64)
        self.observation_space = gym.spaces.Dict(input_ids=ids, attention_mask=ids)
        self.tokenizer = tokenizer

    def reset(self, *, seed=None, options=None):
        choose = random.Random(seed).choice
        self.colour = choose(COLOURS)
        text = f"{choose(OPENINGS)}{self.colour} key{choose(ENDINGS)}. Pick up the"
        encoded = self.tokenizer(text, padding="max_length", max_length=LENGTH, padding_side="left")
        self.obs = {name: np.array(encoded[name]) for name in self.observation_space}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(COLOURS[action] == self.colour), True, False, {}


class Reader(nn.Module):
    """The language model's own logits for the colours, without those of its other words."""

    def __init__(self, model):
        super().__init__()
        ids = model.tokenizer.encode("".join(COLOURS), add_special_tokens=False)
        self.model, self.readout = model, model.W_U[:, ids].detach()

    def forward(self, obs):
        stream = self.model(obs["input_ids"], attention_mask=obs["attention_mask"], stop_at_layer=6)
        return self.model.ln_final(stream)[:, -1] @ self.readout


@pytest.fixture(scope="module")
def reader():
    from transformer_lens import TransformerBridge

    net = Reader(TransformerBridge.boot_transformers(MODEL, device="cpu"))
    env = partial(Messages, net.model.tokenizer)
    example = {name: ids[None] for name, ids in env().reset(seed=0)[0].items()}
    agent = mechrl.wrap(net, example, env=env)
    return agent, mechrl.record(agent, steps=12, sites=[], envs=12)


def test_the_colour_has_most_relevance_just_where_the_agent_obeys_it(reader):
    agent, rollout = reader
    found, obeyed = token_relevance(agent, rollout), rollout.rewards.bool()
    assert 0 < obeyed.sum() < len(obeyed)  # It takes no notice of "yellow".
    assert [word in COLOURS for (word,) in found.top(1)] == obeyed.tolist()
    assert (found.check[obeyed, 0] > 0).all()
    assert found.check[:, 0].mean() > 2 * found.check[:, 1].mean()
    assert not found.values[rollout.obs["attention_mask"] == 0].any()
    assert found.leaked.isfinite().all()


def test_the_whole_model_agrees_with_lxt(reader):
    from lxt.explicit import functional as lf
    from lxt.explicit.rules import identity
    from transformers import GPT2Model

    agent, rollout = reader
    model = GPT2Model.from_pretrained(MODEL)
    real = rollout.obs["attention_mask"][0] == 1
    ids = rollout.obs["input_ids"][0, real]

    def linear(x, layer):
        return lf.linear_epsilon(x, layer.weight.T.double(), layer.bias.double(), 1e-12)

    def norm(x, layer):
        return lf.layer_norm(x, layer.weight.double(), layer.bias.double(), layer.eps)

    embedded = model.wte(ids).detach().double().requires_grad_()
    x = lf.add2(embedded, model.wpe.weight[: len(ids)].double())
    future = nn.Transformer.generate_square_subsequent_mask(len(ids)).double()
    for block in model.requires_grad_(False).h:
        qkv = linear(norm(x, block.ln_1), block.attn.c_attn)
        q, k, v = qkv.unflatten(-1, (3, 12, 64)).permute(1, 2, 0, 3)
        pattern = lf.softmax(lf.add2(lf.mul2(lf.matmul(q, k.mT), 1 / 8), future), -1)
        x = lf.add2(x, linear(lf.matmul(pattern, v).transpose(0, 1).flatten(1), block.attn.c_proj))
        hidden = identity(block.mlp.act, linear(norm(x, block.ln_2), block.mlp.c_fc))
        x = lf.add2(x, linear(hidden, block.mlp.c_proj))
    readout = agent.module.readout.T.double()
    logit = lf.linear_epsilon(norm(x[-1], model.ln_f), readout, None, 1e-12)[0]
    expected = torch.autograd.grad(logit, embedded, logit.detach())[0].sum(-1)

    found = token_relevance(agent, rollout[:1], target=lambda out: out.logits[:, 0])
    assert_close(found.target[0], logit.float().detach(), rtol=1e-3, atol=1e-3)
    assert (found.values[0, real] - expected).norm() < 1e-3 * expected.norm()


class Words(nn.Module):
    """Two messages and positions, each embedded. Only the order's word 1 has any effect."""

    def __init__(self):
        super().__init__()
        self.order, self.chatter, self.places = (nn.Embedding(4, 2) for _ in range(3))
        self.order.weight.data = torch.tensor([[0.0, 0.0], [6.0, 0.0], [1.0, 1.0], [2.0, 2.0]])

    def forward(self, obs):
        places = self.places(torch.arange(3).expand_as(obs["order"]))
        return (self.order(obs["order"]) + 0 * (self.chatter(obs["chatter"]) + places)).sum(1)


class Vocabulary:
    def decode(self, ids):
        return ["=1+1</script><b>", "go", "\n", "now"][ids[0]]


def test_one_of_several_messages_is_chosen_by_name():
    obs = {"order": torch.tensor([[3, 1, 3], [2, 0, 1]]), "chatter": torch.tensor([[0, 0, 1]] * 2)}
    agent, options = mechrl.wrap(Words(), obs), {"tokenizer": Vocabulary()}
    with pytest.raises(ValueError, match=r"part='obs\.chatter', site='chatter'"):
        token_relevance(agent, obs, **options)
    with pytest.raises(ValueError, match="tokenizer="):
        token_relevance(agent, obs, part="order")
    found = token_relevance(agent, obs, part="order", **options)
    assert_close(found.values, torch.tensor([[0.0, 3, 0], [0, 0, 3]]))
    assert found.top() == [["go"], ["go"]]
    assert found.check.tolist() == [[3, 3]] * 2
    assert "lowers the target by 3" in found.summary()
    silent = token_relevance(agent, obs, part="chatter", **options)
    assert silent.top() == [[], []]
    assert "<svg" in silent._repr_html_()


def test_an_agent_without_text_is_refused():
    with pytest.raises(NotApplicableError, match="token ids"):
        token_relevance(agent_of(Mlp()), torch.zeros(1, 4))
