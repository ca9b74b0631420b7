"""`mechrl sae`."""

from pathlib import Path
from shlex import join
from sys import argv
from typing import Annotated, Any

import typer

import mechrl
from mechrl.cli import arguments
from mechrl.cli.arguments import AgentArgument, EnvOption, MaxStepsOption, SeedOption


def sae(
    agent: AgentArgument,
    env: EnvOption = None,
    site: Annotated[str | None, typer.Option(help="Default: the last layer that acts.")] = None,
    target: Annotated[str | None, typer.Option(help="A later site: makes a transcoder.")] = None,
    kind: Annotated[
        str, typer.Option(help="topk, batchtopk, jumprelu, relu, pca or nmf.")
    ] = "topk",
    features: Annotated[int | None, typer.Option(min=1, help="Default: 8 for each entry.")] = None,
    k: Annotated[int | None, typer.Option(min=1, help="Features that fire in a sample.")] = None,
    samples: Annotated[int, typer.Option(min=1, help="Samples to train on.")] = 1_000_000,
    steps: Annotated[int, typer.Option(min=2, help="Steps to record.")] = 30_000,
    episodes: Annotated[int, typer.Option(min=2, help="Episodes to play for each arm.")] = 10,
    max_steps: MaxStepsOption = 1000,
    cards: Annotated[int, typer.Option(min=1, help="Feature cards on the page.")] = 48,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A page with the feature browser: .html.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(help="Keep the dictionary: .safetensors, or a SAELens folder.")
    ] = None,
    load: Annotated[
        Path | None, typer.Option(help="Judge this dictionary, and train none.")
    ] = None,
    work: Annotated[
        Path | None,
        typer.Option(help="A folder for the recording and a checkpoint, to resume from."),
    ] = None,
    seed: SeedOption = 0,
) -> None:
    """Train a sparse autoencoder on a layer, and check that the agent still plays through it."""
    if output is not None:
        arguments.require_writable(output, (".html", ".htm"))
    if load and (save or target or features or k or kind != "topk"):
        raise ValueError(
            "--load trains nothing, so --kind, --features, --k, --target and --save do not apply."
        )
    _require_free(save, kind)
    from mechrl.core.detour import require_in_order
    from mechrl.sae.training import require_kind

    require_kind(kind)
    loaded = arguments.read_agent(agent)
    game, learned = arguments.read_env(env, loaded), load and mechrl.sae.load(load)
    if learned:
        site = site or learned.source.site
        target = learned.target.site if learned.is_transcoder else None
    site = site or _last_acting_layer(loaded)
    require_in_order(loaded.sites, site, target or site)
    if learned:
        learned = learned.at(site, target)
        loaded.edited(learned.splice())  # One that does not fit is refused before the recording.
    sites, path = [x for x in (site, target) if x], work and work / "recording"
    rollout = mechrl.record(
        loaded, game, steps, sites=sites, max_steps=max_steps, seed=seed, path=path
    )
    made_by = f"sae = mechrl.sae.load({str(load)!r})"
    if not learned:
        options: dict[str, Any] = {"kind": kind, "features": features, "k": k, "target": target}
        options |= {"samples": samples, "seed": seed}
        checkpoint = work and work / "checkpoint.safetensors"
        learned = mechrl.sae.train(rollout, site, checkpoint=checkpoint, **options)
        named = ", ".join(f"{name}={x!r}" for name, x in options.items() if x is not None)
        made_by = f"sae = mechrl.sae.train(rollout, {site!r}, {named})"
    typer.echo(repr(learned))
    if save is not None:
        (learned.save if _is_own_format(save) else learned.save_saelens)(save)
        typer.echo(f"Wrote {save}")
    play: dict[str, Any] = {"episodes": episodes, "max_steps": max_steps, "seed": seed + 1}
    fidelity = mechrl.sae.evaluate(learned, rollout, game, **play)
    typer.echo(repr(fidelity))
    if output is not None:
        from mechrl.report import features as panels
        from mechrl.report.page import Report

        actions = panels.names_of_actions(loaded, game)
        shown = mechrl.sae.cards(learned, rollout, cards, actions=actions, seed=seed)
        both = [panels.fidelity(fidelity, made_by, play), panels.browser(shown)]
        settings = {"Command": join(["mechrl", *argv[1:]]), "Intervals": "95%, by episode"}
        Report(f"Features of {loaded.name} at {site}", both, settings=settings).save(output)
        typer.echo(f"Wrote {output}")


def _last_acting_layer(agent: "mechrl.Agent") -> str:
    """A separate critic's layers come last, and splicing there would flatter any dictionary."""
    import torch

    example = agent.network.example

    def policy(edited: "mechrl.Agent") -> torch.Tensor:
        output = edited.run(example)
        return next(x for x in (output.scores, output.mean, output.action) if x is not None)

    for layer in reversed(agent.sites.layers):
        noise = torch.randn(agent.sites[layer], generator=torch.Generator().manual_seed(0))
        before, after = policy(agent), policy(agent.edited(mechrl.Steer(layer, noise)))
        change = (after - before).float()
        # A value stream moves all Q-values alike.
        if (change.std() if change.numel() > 1 else change.abs().sum()) > 1e-5:
            return layer
    raise ValueError(f"No hidden layer of {agent.name} moves its actions. Name one with --site.")


def _is_own_format(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def _require_free(path: Path | None, kind: str) -> None:
    """Before the slow work, and so that only a dictionary is ever written over."""
    if path is None:
        return
    if _is_own_format(path):
        arguments.require_writable(path, (".safetensors",))
    elif kind in ("pca", "nmf"):
        raise ValueError(f"SAELens has no format for {kind}. End --save in .safetensors.")
    if path.is_file() or (path.is_dir() and any(path.iterdir())):
        try:
            mechrl.sae.load(path)
        except (ValueError, OSError):
            raise ValueError(
                f"{path} holds something other than a dictionary, and is left as it is."
            ) from None
