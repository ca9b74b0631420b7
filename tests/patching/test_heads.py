import torch
from torch.testing import assert_close
from transformer_lens.patching import get_act_patch_attn_head_out_all_pos

import mechrl
from mechrl.engine.variants import VARIANTS_CHECKED
from tests.adapters.test_transformer_lens import TOKENS, WIDTH, native_bridge, wrap


def test_head_patching_equals_transformer_lenss_own(hooked_variants):
    bridge, (clean, corrupt) = native_bridge(), torch.randn(2, 6, TOKENS, WIDTH)
    with torch.no_grad():
        cache = bridge.run_with_cache(clean)[1]
        metric = lambda logits: (logits[:, -1, 0] - logits[:, -1, 1]).mean()  # noqa: E731
        expected = get_act_patch_attn_head_out_all_pos(bridge, corrupt, cache, metric)
        expected -= metric(bridge(corrupt))
    sites = [f"blocks.{layer}.attn.hook_z" for layer in range(2)]
    effects = mechrl.patching.sweep(
        wrap(bridge),
        clean,
        corrupt,
        sites,
        by="head",
        target=lambda out: out.logits[:, 0] - out.logits[:, 1],
    )
    assert_close(
        torch.stack([effects.values[site].mean(0) for site in sites]), expected, atol=1e-5, rtol=0
    )
    assert hooked_variants == [VARIANTS_CHECKED] * 2
    assert expected.abs().min() > 1e-4
