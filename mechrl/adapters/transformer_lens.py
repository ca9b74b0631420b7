"""TransformerLens: transformers built on it, and any agent seen through its interface.

It takes seconds to import, so each function imports it when called.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxtyping import Bool, Float
from torch import Tensor, nn

from mechrl.core.agent import Agent
from mechrl.core.lens import bridges
from mechrl.core.step import forked_random_state

if TYPE_CHECKING:
    from transformer_lens import ActivationCache

    from mechrl.adapters.hooked_agent import HookedAgent


def to_hooked(agent: Agent) -> "HookedAgent":
    """`agent` as a TransformerLens `HookedRootModule`, with a HookPoint at each of its sites.

    It is called as the agent is. A hook acts as an `Edit` without `carry`.
    """
    from mechrl.adapters.hooked_agent import HookedAgent

    return HookedAgent(agent)


def to_activation_cache(agent: Agent, cache: Mapping[str, Tensor]) -> "ActivationCache":
    """The cache from `agent.run_with_cache` as a TransformerLens `ActivationCache`.

    Each site is there under all of its TransformerLens names. The residual stream helpers need an
    agent that runs on one `TransformerBridge`.
    """
    from transformer_lens import ActivationCache

    found = list(bridges(agent.module).values())
    if len(found) != 1:
        return ActivationCache(dict(cache), None)
    (bridge,) = found
    sites = agent.sites
    by_site = {sites.info(name).name: x for name, x in cache.items() if name in sites}
    known = {name: sites.info(name).name for name in bridge.hook_dict if name in sites}
    tensors = {**cache, **{name: by_site[site] for name, site in known.items() if site in by_site}}
    if "hook_embed" not in sites and "blocks.0.hook_resid_pre" in tensors:
        # Given floats, a bridge skips its embedding, and decompose_resid would leave the input out.
        if bridge.cfg.positional_embedding_type != "standard":
            tensors["hook_embed"] = tensors["blocks.0.hook_resid_pre"]
        elif "hook_pos_embed" in tensors:
            tensors["hook_embed"] = tensors["blocks.0.hook_resid_pre"] - tensors["hook_pos_embed"]
    return ActivationCache(tensors, bridge)


def native_model(
    width: int, layers: int, heads: int, tokens: int, outputs: int, **config: Any
) -> nn.Module:
    """A causal transformer over embeddings, to train and save. Unlike a bridge, it pickles."""
    from transformer_lens import TransformerBridgeConfig
    from transformer_lens.model_bridge.sources.native import NativeModel

    sizes = {"d_model": width, "n_layers": layers, "n_heads": heads, "d_head": width // heads}
    sizes |= {"n_ctx": tokens, "d_vocab": 1, "d_vocab_out": outputs}
    model = NativeModel(TransformerBridgeConfig(**{"act_fn": "gelu", **sizes, **config}))
    model.head = nn.Linear(width, outputs)  # The stock head has no bias.
    return model


def bridged(native: Any) -> nn.Module:
    """A `TransformerBridge` over a `native_model`, which it takes over and rewrites in place."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    with forked_random_state():
        return build_bridge_from_module(native, "TransformerLensNative", tl_config=native.cfg)


def run_bridge(
    bridge: Any, tokens: Float[Tensor, "batch token width"], mask: Bool[Tensor, "batch token"]
) -> Float[Tensor, "batch token output"]:
    """Run on embeddings, passed through `hook_embed`, which a bridge skips when given floats."""
    return bridge(bridge.embed.hook_out(tokens), attention_mask=mask)
