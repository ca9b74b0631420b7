"""`mechrl sae`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import mechrl
from mechrl.cli import arguments
from mechrl.cli.arguments import (
    AgentArgument,
    DeviceOption,
    EnvOption,
    JobsOption,
    MaxStepsOption,
    SeedOption,
)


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
    device: DeviceOption = None,
    jobs: JobsOption = 1,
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
    from mechrl.report.tracing import MECHRL, given
    from mechrl.sae.training import require_kind
    from mechrl.steering.directions import last_acting_layer

    require_kind(kind)
    # These are traced, so that the page has the code of what ran.
    player, game = given(*arguments.read_setup(agent, env, device))
    loaded, learned = player.actual, load and MECHRL.sae.load(str(load))
    if learned:
        site = site or learned.actual.source.site
        target = learned.actual.target.site if learned.actual.is_transcoder else None
    if site is None:
        site = last_acting_layer(
            loaded, mechrl.record(loaded, game.actual, 32, sites=[], seed=seed)
        )
    require_in_order(loaded.sites, site, target or site)
    if learned:
        learned = learned.at(site, target).named("sae")
        loaded.edited(learned.actual.splice())  # A misfit is refused before the recording.
    play: dict[str, Any] = {"max_steps": max_steps} | ({"n_jobs": jobs} if jobs != 1 else {})
    kept = {"sites": [x for x in (site, target) if x], "path": work and str(work / "recording")}
    rollout = MECHRL.record(player, game, steps, **kept, **play, seed=seed).named("rollout")
    if not learned:
        options = {"kind": kind, "features": features, "k": k, "target": target, "samples": samples}
        options["checkpoint"] = str(work / "checkpoint.safetensors") if work else None
        chosen = {name: x for name, x in options.items() if x is not None}
        learned = MECHRL.sae.train(rollout, site, **chosen, seed=seed).named("sae")
    typer.echo(repr(learned.actual))
    if save is not None:
        (learned.actual.save if _is_own_format(save) else learned.actual.save_saelens)(save)
        typer.echo(f"Wrote {save}")
    played = MECHRL.sae.evaluate(learned, rollout, game, episodes=episodes, **play, seed=seed + 1)
    typer.echo(repr(played.actual))
    if output is not None:
        from mechrl.report import Report
        from mechrl.report.panels.features import feature_cards, fidelity

        both = [fidelity(played), feature_cards(player, game, learned, rollout, cards, seed)]
        settings = {"Command": arguments.command_line(), "Intervals": "95%, by episode"}
        Report(f"Features of {loaded.name} at {site}", both, settings=settings).save(output)
        typer.echo(f"Wrote {output}")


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
