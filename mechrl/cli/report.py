"""`mechrl report`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from mechrl.cli import arguments
from mechrl.cli.arguments import (
    AgentArgument,
    DeviceOption,
    EnvOption,
    MaxStepsOption,
    SeedOption,
    StepsOption,
    TeammateOption,
)


def report(
    agent: AgentArgument,
    env: EnvOption = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page to write.")] = Path(
        "report.html"
    ),
    steps: StepsOption = None,
    episodes: Annotated[
        int | None, typer.Option(min=2, help="Episodes for each intervention.")
    ] = None,
    max_steps: MaxStepsOption = None,
    site: Annotated[str | None, typer.Option(help="Where to knock out and steer.")] = None,
    concept: Annotated[str | None, typer.Option(help="What to steer along.")] = None,
    discount: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="The critic's, to show the advantage on the timeline."),
    ] = None,
    teammate: TeammateOption = None,
    full: Annotated[bool, typer.Option("--full", help="Add the slow analyses.")] = False,
    seed: SeedOption = 0,
    device: DeviceOption = None,
) -> None:
    """Probe, patch and steer an agent, and write the findings to one offline HTML file."""
    arguments.require_writable(output, (".html", ".htm"))
    loaded, source, setup = arguments.read_setup(agent, env, device, teammate)
    from mechrl.report import analyse

    made = analyse(
        loaded,
        source,
        steps=steps,
        episodes=episodes,
        max_steps=max_steps,
        site=site,
        concept=concept,
        seed=seed,
        discount=discount,
        full=full,
        setup=setup,
        announce=lambda name: typer.echo(f"{name}...", err=True),
    )
    replace(made, settings={"Command": arguments.command_line(), **made.settings}).save(output)
    for line in [*made.findings, *made.notes]:
        typer.echo(f"- {line}")
    typer.echo(f"Wrote {output}")
