"""`mechrl steer`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mechrl
from mechrl.cli import arguments
from mechrl.cli.arguments import (
    AgentArgument,
    DeviceOption,
    EnvOption,
    JobsOption,
    MaxStepsOption,
    OutputOption,
    SeedOption,
)

if TYPE_CHECKING:
    from mechrl.core.agent import Agent
    from mechrl.core.direction import Direction
    from mechrl.steering import SteeringCurve


class At(StrEnum):
    steps = "steps"
    end = "end"


def steer(
    agent: AgentArgument,
    env: EnvOption = None,
    concept: Annotated[
        str | None, typer.Option(help="Steer from this concept's lowest quarter to its highest.")
    ] = None,
    direction: Annotated[
        Path | None, typer.Option(help="A saved Direction, in place of --concept.")
    ] = None,
    site: Annotated[
        str | None, typer.Option(help="Default: the last hidden layer that acts.")
    ] = None,
    strength: Annotated[
        list[float] | None,
        typer.Option(help="In site spreads. Repeat for several. Default: -1, -0.5, 0.5 and 1."),
    ] = None,
    measure: Annotated[
        str | None, typer.Option(help="The concept to measure. Default: the steered one.")
    ] = None,
    at: Annotated[At, typer.Option(help="Average over steps, or read at the end.")] = At.steps,
    carry: Annotated[bool, typer.Option("--carry", help="Write the edit into memory too.")] = False,
    steps: Annotated[int, typer.Option(min=1, help="Steps to find the direction in.")] = 5000,
    episodes: Annotated[int, typer.Option(min=2, help="Episodes for each strength.")] = 10,
    max_steps: MaxStepsOption = 500,
    output: OutputOption = None,
    gif: Annotated[
        Path | None, typer.Option(help="A video of the original beside the last --strength.")
    ] = None,
    seed: SeedOption = 0,
    device: DeviceOption = None,
    jobs: JobsOption = 1,
) -> None:
    """Steer an agent at several strengths, and print what changed and what it cost."""
    if direction is not None and (concept or site):
        raise ValueError("A saved direction has its own site, so drop --concept and --site.")
    arguments.require_safe_output(output, [agent, str(direction or agent)])
    if gif is not None:
        arguments.require_writable(gif, (".gif",))
    from mechrl.rollouts.concepts import KNOWN_ONLY_AFTERWARDS
    from mechrl.steering.sweeps import STRENGTHS

    loaded, strengths = arguments.read_agent(agent, device), strength or STRENGTHS
    source = arguments.read_env(env, loaded)
    if direction is None:
        along = _contrast(loaded, source, concept, site, steps, max_steps, seed)
    else:
        along = mechrl.Direction.load(direction)
    measure = measure or (None if concept in KNOWN_ONLY_AFTERWARDS else concept)
    # The direction is found on one seed's episodes and tested on another's.
    play: dict[str, Any] = {"seed": seed + 1, "max_steps": max_steps}
    curve = mechrl.steering.sweep(
        loaded,
        along,
        source,
        strengths,
        measure=measure,
        at=at.value,
        episodes=episodes,
        carry=carry,
        n_jobs=jobs,
        **play,
    )
    _show(curve)
    arguments.save(curve, output)
    if gif is not None:
        steered = loaded.edited(mechrl.Steer(along, strength=strengths[-1], carry=carry))
        names = ("original", f"strength {strengths[-1]:g}")
        mechrl.steering.side_by_side(loaded, steered, source, names=names, **play).save(gif)
        typer.echo(f"Wrote {gif}")


def _contrast(
    agent: "Agent",
    env: Any,
    concept: str | None,
    site: str | None,
    steps: int,
    max_steps: int | None,
    seed: int,
) -> "Direction":
    from mechrl.steering.directions import last_acting_layer, quartiles

    options: dict[str, Any] = {"seed": seed, "max_steps": max_steps}
    # A few steps show a misspelt name, and the layers that act, before the slow part.
    glimpse = mechrl.record(agent, env, min(steps, 32), sites=[], **options)
    if concept is None:
        raise ValueError(
            f"Say what to steer along: --direction FILE, or --concept with one of "
            f"{', '.join(glimpse.concepts)}."
        )
    glimpse.concepts[concept]
    site = site or last_acting_layer(agent, glimpse)
    rollout = mechrl.record(agent, env, steps, sites=[site], **options)
    return mechrl.steering.contrast(rollout, site, *quartiles(rollout, concept))


def _show(curve: "SteeringCurve") -> None:
    settings = curve.settings
    typer.echo(repr(curve))
    typer.echo(
        f"Steered {settings['site']}. Each change is from strength 0 on the same seeds, with its 95% "
        f"interval. The KL per step is {settings['kl']}."
    )
    if curve.cut.any():
        typer.echo(f"Episodes are cut at {settings['max_steps']} steps; see --max-steps.")
