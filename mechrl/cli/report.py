"""`mechrl report`."""

from dataclasses import replace
from pathlib import Path
from shlex import join
from sys import argv
from typing import Annotated

import typer

from mechrl.cli import arguments
from mechrl.cli.arguments import AgentArgument, EnvOption, MaxStepsOption, SeedOption, StepsOption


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
    seed: SeedOption = 0,
    full: Annotated[bool, typer.Option("--full", help="Add the slow analyses.")] = False,
) -> None:
    """Probe, patch and steer an agent, and write the findings to one offline HTML file."""
    arguments.require_writable(output, (".html", ".htm"))
    loaded = arguments.read_agent(agent)
    from mechrl.report import analyse

    made = analyse(
        loaded,
        arguments.read_env(env, loaded),
        steps=steps,
        episodes=episodes,
        max_steps=max_steps,
        site=site,
        concept=concept,
        seed=seed,
        full=full,
        announce=lambda name: typer.echo(f"{name}...", err=True),
    )
    replace(made, settings={"Command": join(["mechrl", *argv[1:]]), **made.settings}).save(output)
    for line in [*made.findings, *made.notes]:
        typer.echo(f"- {line}")
    typer.echo(f"Wrote {output}")
