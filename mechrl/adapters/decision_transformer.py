"""Hugging Face's `DecisionTransformerModel`, copied onto TransformerLens, which cannot load it."""

import copy
from typing import Any

import torch
from einops import rearrange, repeat
from gymnasium import spaces
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from mechrl.adapters import transformer_lens
from mechrl.core.agent import Agent
from mechrl.core.inputs import as_tensor
from mechrl.core.step import forked_random_state
from mechrl.core.window import History, Window
from mechrl.core.wrap import wrap_module

TOKENS_PER_STEP = 3


def wrap(
    model: Any,
    example: Any = None,
    *,
    steps: int | None = None,
    target_return: float | None = None,
    return_scale: float = 1.0,
    obs_mean: Any = 0.0,
    obs_std: Any = 1.0,
    **options: Any,
) -> Agent:
    """An agent with a copy of `model`'s weights. Its tokens run R, s, a, ..., R, s.

    Args:
        steps: The context length that the model was trained with, which its config does not hold.
        target_return: The return to ask for, in the environment's units.
        return_scale: What returns were divided by in training.
        obs_mean: What was subtracted from observations in training.
        obs_std: What they were then divided by.
        options: Those of `mechrl.wrap`. With a Discrete `action_space`, the predictions are logits
            and past actions are one-hot.
    """
    if steps is None or target_return is None:
        raise TypeError(
            "A Decision Transformer needs steps=, the context length it was trained with, and "
            "target_return=, the return to ask of it. Its config holds neither."
        )
    config, discrete = model.config, isinstance(options.get("action_space"), spaces.Discrete)
    window = Window(
        steps,
        pad_action=-1 if discrete else torch.zeros(config.act_dim),
        target_return=target_return,
        tokens_per_step=TOKENS_PER_STEP,
    )
    options.setdefault("outputs", "logits" if discrete else "action")
    with forked_random_state():
        network = DecisionTransformer(model, steps, return_scale, obs_mean, obs_std)
    return wrap_module(
        network.eval(),
        torch.zeros(1, config.state_dim) if example is None else example,
        window=window,
        step=network,
        **options,
    )


class DecisionTransformer(nn.Module):
    def __init__(
        self, model: Any, steps: int, return_scale: float, obs_mean: Any, obs_std: Any
    ) -> None:
        super().__init__()
        self.embed_return, self.embed_state, self.embed_action = copy.deepcopy(
            (model.embed_return, model.embed_state, model.embed_action)
        )
        self.embed_timestep, self.embed_ln = copy.deepcopy((model.embed_timestep, model.embed_ln))
        self.body = transformer_lens.bridged(_native_copy(model, steps * TOKENS_PER_STEP))
        self.squash = nn.Tanh() if model.config.action_tanh else nn.Identity()
        self.return_scale = return_scale
        self.obs_mean, self.obs_std = as_tensor(obs_mean).flatten(), as_tensor(obs_std).flatten()

    def forward(self, history: History) -> Float[Tensor, "batch action"]:
        obs = history.obs.flatten(2).to(self.embed_state.weight)
        actions = history.actions
        if not actions.is_floating_point():  # The padding, -1, becomes a row of zeros.
            actions = functional.one_hot(actions + 1, self.embed_action.in_features + 1)[..., 1:]
        parts = [
            self.embed_return(history.returns_to_go[..., None] / self.return_scale),
            self.embed_state((obs - self.obs_mean.to(obs)) / self.obs_std.to(obs)),
            self.embed_action(actions.to(obs)),
        ]
        time = self.embed_timestep(history.timesteps)
        tokens = rearrange([part + time for part in parts], "kind b step d -> b (step kind) d")
        mask = repeat(history.mask, "b step -> b (step kind)", kind=TOKENS_PER_STEP)
        # The present step's action is not chosen yet, and no earlier token attends to it.
        tokens, mask = self.embed_ln(tokens[:, :-1]), mask[:, :-1]
        return self.squash(transformer_lens.run_bridge(self.body, tokens, mask)[:, -1])


def _native_copy(model: Any, tokens: int) -> nn.Module:
    config, encoder = model.config, model.encoder
    native: Any = transformer_lens.native_model(
        config.hidden_size,
        config.n_layer,
        config.n_head,
        tokens,
        config.act_dim,
        d_mlp=config.n_inner,
        act_fn=config.activation_function,
        eps=config.layer_norm_epsilon,
    ).to(encoder.wpe.weight)
    weights = {
        "tok_embed.weight": encoder.wte.weight[:1],
        # The model gives every token position 0, and tells time by the timestep's embedding.
        "pos.weight": encoder.wpe.weight[:1].expand(tokens, -1),
        **encoder.ln_f.state_dict(prefix="ln_out."),
        **model.predict_action[0].state_dict(prefix="head."),
    }
    for layer, block in enumerate(encoder.h):
        weights |= {f"layers.{layer}.{name}": x for name, x in _block_weights(block).items()}
        native.layers[layer].attn.scale = 1 / block.attn.scaling
    native.load_state_dict(weights)
    return native


def _block_weights(block: Any) -> dict[str, Tensor]:
    """GPT-2 keeps its weights transposed, and those of queries, keys and values side by side."""
    weights = block.ln_1.state_dict(prefix="ln1.") | block.ln_2.state_dict(prefix="ln2.")
    for names, layer in (
        (["attn.q", "attn.k", "attn.v"], block.attn.c_attn),
        (["attn.o"], block.attn.c_proj),
        (["mlp.fc_in"], block.mlp.c_fc),
        (["mlp.fc_out"], block.mlp.c_proj),
    ):
        for kind, joined in (("weight", layer.weight.T), ("bias", layer.bias)):
            parts = zip(names, joined.chunk(len(names)), strict=True)
            weights |= {f"{name}.{kind}": part for name, part in parts}
    return weights
