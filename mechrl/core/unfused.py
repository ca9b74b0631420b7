"""torch's fused recurrent and attention kernels, written out so that their insides can be sites.

Each function takes `offer` and then the arguments of the kernel that it replaces. `offer(name, x)`
returns x or an edited x. NotImplemented means that the kernel must run as it is.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import linear

Offer: TypeAlias = Callable[[str, Tensor], Tensor]
Hidden: TypeAlias = Float[Tensor, "batch hidden"]


def gru_cell(
    offer: Offer,
    x: Float[Tensor, "batch input"],
    h: Hidden,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Hidden:
    x_reset, x_update, x_candidate = linear(x, w_ih, b_ih).chunk(3, dim=-1)
    h_reset, h_update, h_candidate = linear(h, w_hh, b_hh).chunk(3, dim=-1)
    reset = offer("reset_gate", torch.sigmoid(x_reset + h_reset))
    update = offer("update_gate", torch.sigmoid(x_update + h_update))
    candidate = offer("candidate", torch.tanh(x_candidate + reset * h_candidate))
    return offer("h", candidate + update * (h - candidate))


def lstm_cell(
    offer: Offer,
    x: Float[Tensor, "batch input"],
    state: Sequence[Hidden],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> tuple[Hidden, Hidden]:
    h, c = state
    i, f, g, o = (linear(x, w_ih, b_ih) + linear(h, w_hh, b_hh)).chunk(4, dim=-1)
    input_gate = offer("input_gate", torch.sigmoid(i))
    forget_gate = offer("forget_gate", torch.sigmoid(f))
    candidate = offer("candidate", torch.tanh(g))
    output_gate = offer("output_gate", torch.sigmoid(o))
    c = offer("c", forget_gate * c + input_gate * candidate)
    return offer("h", output_gate * torch.tanh(c)), c


def recurrent_stack(offer: Offer, x: Tensor, state: Any, weights: Any, *options: Any) -> Any:
    """One time step of nn.GRU or nn.LSTM, layer by layer."""
    has_biases, layers, _, _, bidirectional, batch_first = options
    per_layer, time_axis = (4 if has_biases is True else 2), int(batch_first)
    packed = not isinstance(has_biases, bool)
    if packed or bidirectional or x.shape[time_axis] != 1 or len(weights) != layers * per_layer:
        return NotImplemented
    x, new_states = x.squeeze(time_axis), []
    for layer in range(layers):
        own = weights[layer * per_layer : (layer + 1) * per_layer]
        if isinstance(state, Tensor):
            new_state: tuple[Tensor, ...] = (gru_cell(offer, x, state[layer], *own),)
        else:
            new_state = lstm_cell(offer, x, [part[layer] for part in state], *own)
        new_states.append(new_state)
        x = new_state[0]
    return x.unsqueeze(time_axis), *map(torch.stack, zip(*new_states, strict=True))


def scaled_dot_product_attention(
    offer: Offer,
    query: Float[Tensor, "batch *head query width"],
    key: Float[Tensor, "batch *head key width"],
    value: Float[Tensor, "batch *head key width"],
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Float[Tensor, "batch *head query width"]:
    if enable_gqa:
        shared_by = query.shape[-3] // key.shape[-3]
        key, value = (part.repeat_interleave(shared_by, dim=-3) for part in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    # The kernel gives zeros, where a softmax gives NaN, for a query that may attend to nothing.
    blind = scores.isneginf().all(dim=-1, keepdim=True)
    pattern = offer("pattern", scores.softmax(dim=-1).masked_fill(blind, 0.0))
    # Tokens before heads, as TransformerLens lays z out.
    return offer("z", (pattern @ value).movedim(-2, 1)).movedim(1, -2)


def multi_head_attention(offer: Offer, *args: Any, **options: Any) -> Any:
    """nn.MultiheadAttention, whose inputs are [token, batch, width] here and masks additive."""
    *tokens, _, heads, w_in, b_in, bias_k, _, add_zero_attn, _, w_out, b_out = args
    if bias_k is not None or add_zero_attn or tokens[0].ndim != 3:
        return NotImplemented
    weights = [options[f"{p}_proj_weight"] for p in "qkv"] if w_in is None else w_in.chunk(3)
    biases = [None] * 3 if b_in is None else b_in.chunk(3)
    query, key, value = (
        rearrange(linear(*part), "token batch (head width) -> batch head token width", head=heads)
        for part in zip(tokens, weights, biases, strict=True)
    )
    mask, padding = options.get("attn_mask"), options.get("key_padding_mask")
    if mask is not None and mask.ndim == 3:
        mask = mask.unflatten(0, (-1, heads))
    if padding is not None:
        mask = padding[:, None, None] + (0 if mask is None else mask)
    seen: dict[str, Tensor] = {}
    z = scaled_dot_product_attention(
        lambda name, x: seen.setdefault(name, offer(name, x)), query, key, value, mask
    )
    merged = rearrange(z, "batch head token width -> token batch (head width)")
    pattern = seen["pattern"].mean(1) if options.get("average_attn_weights") else seen["pattern"]
    return linear(merged, w_out, b_out), pattern if options.get("need_weights") else None


# By kernel name: the replacement, and the kind of site that it offers.
UNFUSED: dict[str, tuple[Callable[..., Any], str]] = {
    "gru_cell": (gru_cell, "gate"),
    "lstm_cell": (lstm_cell, "gate"),
    "gru": (recurrent_stack, "gate"),
    "lstm": (recurrent_stack, "gate"),
    "scaled_dot_product_attention": (scaled_dot_product_attention, "attention"),
    "multi_head_attention_forward": (multi_head_attention, "attention"),
}
