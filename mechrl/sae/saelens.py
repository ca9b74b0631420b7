"""SAELens's folders, written and read without SAELens."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from mechrl.core.files import FORMAT_VERSION, PathLike, replacing, require_readable
from mechrl.sae.dictionary import Activation, Dictionary
from mechrl.sae.layout import SiteLayout

CONFIG, WEIGHTS = "cfg.json", "sae_weights.safetensors"
# By SAELens's name: the activation, and whether it is a transcoder.
ARCHITECTURES: dict[str, tuple[Activation, bool]] = {
    "standard": ("relu", False),
    "topk": ("topk", False),
    "jumprelu": ("jumprelu", False),
    "transcoder": ("relu", True),
    "topk_transcoder": ("topk", True),
    "jumprelu_transcoder": ("jumprelu", True),
}
# SAELens folds these into the weights before it saves, and applies the others as it runs.
FOLDED_SCALINGS = (None, False, True, "none", "expected_average_only_in", "covariance_whitening")


def load(path: PathLike) -> Dictionary:
    """Open what `sae.save` wrote, or a folder in SAELens's format. No code in it is run."""
    if not Path(path).is_dir():
        return Dictionary.load(path)
    try:
        config = json.loads((Path(path) / CONFIG).read_bytes())
        tensors = safetensors.torch.load((Path(path) / WEIGHTS).read_bytes())
        return _from_saelens(config, {name: x.float() for name, x in tensors.items()}, path)
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged, or not in SAELens's format: {error!r}") from error


def save(dictionary: Dictionary, folder: PathLike) -> None:
    names = {kind: name for name, kind in ARCHITECTURES.items()}
    if (dictionary.activation, dictionary.is_transcoder) not in names:
        raise ValueError("SAELens has no format for PCA or NMF. Use sae.save('name.safetensors').")
    source, target = dictionary.source, dictionary.target
    own = {"source": asdict(source), "target": asdict(target), "spread": dictionary.spread}
    config = {
        "architecture": names[dictionary.activation, dictionary.is_transcoder],
        "d_in": source.width,
        "d_sae": len(dictionary),
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": dictionary.centred,
        "normalize_activations": "none",
        "reshape_activations": "none",
        "metadata": {
            # Without a version, SAELens takes the file for an old one and drops the rest of this.
            "sae_lens_version": "6.0.0",
            "hook_name": source.site,
            "hook_name_out": target.site,
            "mechrl": own | {"format_version": FORMAT_VERSION, "settings": {**dictionary.settings}},
        },
    }
    if dictionary.k is not None:
        config |= {"k": dictionary.k, "rescale_acts_by_decoder_norm": False}
    if dictionary.is_transcoder:
        config["d_out"] = target.width
    tensors = {name: x.cpu().contiguous().clone() for name, x in dictionary.tensors().items()}
    Path(folder).mkdir(parents=True, exist_ok=True)
    with replacing(Path(folder) / CONFIG) as text, replacing(Path(folder) / WEIGHTS) as weights:
        text.write_text(json.dumps(config, indent=1, default=lambda x: x.item()), encoding="utf-8")
        weights.write_bytes(safetensors.torch.save(tensors))


def _from_saelens(config: dict[str, Any], tensors: dict[str, Tensor], path: PathLike) -> Dictionary:
    activation, is_transcoder, k = _architecture(config, path)
    if "log_threshold" in tensors:  # A training checkpoint.
        tensors["threshold"] = tensors.pop("log_threshold").exp()
    width, count, written = config["d_in"], config["d_sae"], config.get("d_out") or config["d_in"]
    shapes = {"W_enc": (width, count), "b_enc": (count,), "W_dec": (count, written)}
    shapes |= {"b_dec": (written,)} | ({"threshold": (count,)} if activation == "jumprelu" else {})
    if (found := {name: tuple(x.shape) for name, x in tensors.items()}) != shapes:
        raise ValueError(f"{path} should hold tensors of the shapes {shapes}, but holds {found}.")
    if config.get("rescale_acts_by_decoder_norm"):
        lengths = tensors["W_dec"].norm(dim=1)
        tensors |= {name: tensors[name] * lengths for name in ("W_enc", "b_enc")}
        tensors["W_dec"] = tensors["W_dec"] / lengths.where(lengths > 0, 1)[:, None]
    metadata = config.get("metadata") or config
    source = SiteLayout(metadata.get("hook_name"), (width,))
    target = SiteLayout(metadata.get("hook_name_out"), (written,)) if is_transcoder else source
    own = metadata.get("mechrl", {})
    if own:
        require_readable(own["format_version"], FORMAT_VERSION, path)
        source, target = (
            SiteLayout(**own[side] | {"shape": tuple(own[side]["shape"])})
            for side in ("source", "target")
        )
    return Dictionary(
        activation,
        tensors["W_enc"],
        tensors["b_enc"],
        tensors["W_dec"],
        tensors["b_dec"],
        source=source,
        target=target,
        is_transcoder=is_transcoder,
        centred=config.get("apply_b_dec_to_input", True) and not is_transcoder,
        k=k,
        threshold=tensors.get("threshold"),
        spread=own.get("spread", 1.0),
        settings=own.get("settings", {}),
    )


def _architecture(config: dict[str, Any], path: PathLike) -> tuple[Activation, bool, int | None]:
    name, options = config.get("architecture", "standard"), config.get("activation_fn_kwargs") or {}
    # Before version 6, TopK was an activation function of the standard architecture.
    function = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    name = "topk" if function == "topk" and not options.get("signed") else name
    problem = None
    if name not in ARCHITECTURES or function not in ("relu", name):
        problem = f"has the architecture {name!r} ({function}), and mechrl reads {[*ARCHITECTURES]}"
    elif (scaling := config.get("normalize_activations")) not in FOLDED_SCALINGS:
        problem = f"normalises each input as it runs ({scaling!r}), which mechrl does not"
    if problem:
        raise ValueError(f"The autoencoder in {path} {problem}.")
    activation, is_transcoder = ARCHITECTURES[name]
    return (
        activation,
        is_transcoder,
        options.get("k") or config["k"] if activation == "topk" else None,
    )
