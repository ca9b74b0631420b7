"""Listing a TransformerLens model's sites under the names and in the shapes that it gives them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mechrl.core.sites import Place, SiteInfo
from mechrl.core.step import Step

# Their rows are [token, head, feature].
PER_HEAD_HOOKS = (
    *("hook_q", "hook_k", "hook_v", "hook_z", "hook_result"),
    *("hook_q_input", "hook_k_input", "hook_v_input", "hook_attn_in"),
)


def bridges(module: nn.Module) -> dict[str, Any]:
    """Each TransformerBridge in `module`, by its path."""
    return dict(_outermost(module, "TransformerBridge"))


def with_lens_names(
    step: Step, infos: Sequence[SiteInfo], tensors: Mapping[Place, Tensor]
) -> tuple[list[SiteInfo], dict[str, str]]:
    """The sites with HookPoints renamed, and the name that each other name stands for.

    Inside a bridge only the HookPoints are kept, since the rest repeats them.
    """
    bridged = bridges(step.module)
    names = _hook_names(step, bridged or dict(_outermost(step.module, "HookedRootModule")))
    parts = {part for bridge in bridged.values() for part in bridge.modules()}
    inside = {name for name, module in step.modules.items() if module in parts}
    kept: list[SiteInfo] = []
    shown_as: dict[str, str] = {}
    for position, info in enumerate(infos):
        if info.module not in names:
            scope = info.module or info.place.name.rpartition(".")[0]
            kept += [info] if info.kind == "input" or scope not in inside else []
            continue
        known, call = names[info.module], info.name.removeprefix(info.place.name)
        source = _equal_site(info, infos[:position], tensors) if info.module in inside else None
        if info.module in inside and known[0].endswith("hook_resid_mid"):
            # A bridge gives this name to the MLP's copy of the stream, where an edit would miss
            # the stream itself. That is the sum just before it.
            kept += [replace(source, name=known[0] + call)] if source else []
            known = [name for name in known if not name.endswith("hook_resid_mid")]
        if source and source.kind != "add" and known[0].endswith("hook_attn_scores"):
            continue  # Where a bridge cannot reach the scores, it shows the pattern a second time.
        shape = _converted_shape(step.modules[info.module], info, tensors[info.place])
        if shape is not None:
            kept.append(replace(info, name=known[0] + call, shape=shape))
            shown_as[info.module] = known[0]
    aliases = step.aliases | {
        alias: module
        for module, known in names.items()
        for alias in known
        if not (module in inside and alias.endswith("hook_resid_mid"))
    }
    return kept, {alias: shown_as.get(module, module) for alias, module in aliases.items()}


def _outermost(module: nn.Module, kind: str, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Classes are told by name, so that TransformerLens need not be imported."""
    if any(base.__name__ == kind for base in type(module).__mro__):
        yield path, module
        return
    for name, child in module.named_children():
        yield from _outermost(child, kind, f"{path}{name}.")


def _hook_names(step: Step, roots: Mapping[str, Any]) -> dict[str, list[str]]:
    """Each HookPoint's names, the classic one first. They have a path where they would clash."""
    paths = {module: name for name, module in step.modules.items()}
    names: dict[str, list[str]] = {}
    for path, root in roots.items():
        hooks = getattr(root, "hook_dict", {})
        clash = any(step.modules.get(name, hook) is not hook for name, hook in hooks.items())
        prefixes = [path] if clash or len(roots) > 1 else list(dict.fromkeys(["", path]))
        for name in sorted(hooks, key=lambda name: name.endswith((".hook_in", ".hook_out"))):
            if hooks[name] in paths:
                names.setdefault(paths[hooks[name]], []).extend(each + name for each in prefixes)
    return names


def _equal_site(
    info: SiteInfo, earlier: Sequence[SiteInfo], tensors: Mapping[Place, Tensor]
) -> SiteInfo | None:
    """The nearest sum or attention pattern before this site that holds the same values."""
    for other in reversed(earlier):
        if other.kind == "add" or other.name.endswith("hook_pattern"):
            return other if torch.equal(tensors[other.place], tensors[info.place]) else None
    return None


def _converted_shape(hook: Any, info: SiteInfo, raw: Tensor) -> torch.Size | None:
    """A bridge splits some sites into heads. None if it also reorders them, as a site cannot."""
    shown = raw if hook.hook_conversion is None else hook.hook_conversion.convert(raw)
    if shown is raw:
        return info.shape
    return shown.shape[1:] if torch.equal(shown.flatten(), raw.flatten()) else None
