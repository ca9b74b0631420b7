"""`mechrl probe`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import mechrl
from mechrl.cli import arguments
from mechrl.cli.arguments import (
    DeviceOption,
    EnvOption,
    JobsOption,
    MaxStepsOption,
    OutputOption,
    SeedOption,
)

if TYPE_CHECKING:
    from mechrl.probes.scores import ProbeScores

STEPS = 10_000
# The rest is in the saved table.
PRINTED = "site concept score low high shuffled untrained observation decodable learned"


class Read(StrEnum):
    flat = "flat"
    pooled = "pooled"
    position = "position"


def probe(
    source: Annotated[
        str,
        typer.Argument(
            metavar="AGENT_OR_FOLDER",
            help="A bundled agent (pong), a Stable-Baselines3 zip, hf://owner/repo, file.py:factory, "
            "or the folder of a recording.",
        ),
    ],
    env: EnvOption = None,
    site: Annotated[
        list[str] | None, typer.Option(help="Repeat for several. Default: the hidden layers.")
    ] = None,
    concept: Annotated[
        list[str] | None, typer.Option(help="Repeat for several. Default: all.")
    ] = None,
    read: Annotated[Read, typer.Option(help="How to read a feature map.")] = Read.flat,
    output: OutputOption = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, help=f"Steps to record ({STEPS:,}), or to read of a recording (all)."),
    ] = None,
    max_steps: MaxStepsOption = None,
    agent: Annotated[
        str | None, typer.Option(help="A recording's agent, for the untrained control.")
    ] = None,
    untrained: Annotated[int, typer.Option(min=0, help="Untrained copies to probe.")] = 3,
    folds: Annotated[int, typer.Option(min=2, help="Folds of episodes.")] = 5,
    max_features: Annotated[
        int, typer.Option(min=1, help="Read a wider site through this many components.")
    ] = 2048,
    seed: SeedOption = 0,
    device: DeviceOption = None,
    jobs: JobsOption = 1,
) -> None:
    """Probe an agent's layers, or a recording's, for concepts, and print scores and controls."""
    arguments.require_safe_output(output, [source, agent or source])
    if _is_recording(source):
        if env or max_steps:
            raise ValueError(
                f"{source} is already recorded, so --env and --max-steps do not apply."
            )
        rollout = mechrl.open_rollout(Path(source).expanduser())
        rollout = rollout[:steps] if steps else rollout
        loaded = arguments.read_agent(agent, device) if agent else None
    else:
        if agent:
            raise ValueError(
                f"--agent goes with a recording, and {source} is not the folder of one."
            )
        loaded = arguments.read_agent(source, device)
        rollout = mechrl.record(
            loaded,
            arguments.read_env(env, loaded),
            steps or STEPS,
            sites=site,
            seed=seed,
            max_steps=max_steps,
            n_jobs=jobs,
        )
        site = None  # The recording holds just these, under their full names.
    scores = mechrl.probes.fit(
        rollout,
        concept,
        site,
        read=read.value,
        agent=loaded,
        untrained=untrained,
        folds=folds,
        max_features=max_features,
        seed=seed,
        n_jobs=jobs,
    )
    _show(scores)
    arguments.save(scores, output)


def _is_recording(source: str) -> bool:
    """A folder of logs that shares a bundled agent's name does not hide that agent."""
    from mechrl import zoo
    from mechrl.rollouts.storage import MANIFEST

    folder = Path(source).expanduser()
    return (folder / MANIFEST).is_file() if source in zoo.NAMES else folder.is_dir()


def _show(scores: "ProbeScores") -> None:
    frame = scores.to_frame()
    is_controlled = frame["untrained"].notna().any()
    table = frame[PRINTED.split()].dropna(axis=1, how="all")
    typer.echo(table.to_string(index=False, float_format="{:.2f}".format, na_rep="-"))
    for metric, rows in frame.groupby("metric"):
        typer.echo(
            f"Scored by {metric} on held-out episodes: {', '.join(rows['concept'].unique())}."
        )
    for site in scores.sites:
        if scores.read[site] != "flat":
            typer.echo(f"Read {site} as: {scores.read[site]}.")
    for name, reason in scores.skipped.items():
        typer.echo(f"Skipped {name}: {reason}.")
    if not is_controlled:
        typer.echo(
            "No untrained copy was probed. A recording needs observations and --agent for it."
        )
