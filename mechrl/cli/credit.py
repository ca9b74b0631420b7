"""`mechrl credit`."""

from typing import Annotated, Any

import typer

import mechrl
from mechrl.cli import arguments
from mechrl.cli.arguments import DeviceOption, EnvOption, MaxStepsOption, OutputOption, SeedOption


def credit(
    team: Annotated[
        str, typer.Argument(metavar="TEAM", help="A bundled team (spread), or file.py:factory.")
    ],
    env: EnvOption = None,
    method: Annotated[
        str,
        typer.Option(
            help="shapley, exact, sampled, leave_one_out, integrated_gradients, gradient or lrp."
        ),
    ] = "shapley",
    baseline: Annotated[
        str | None,
        typer.Option(
            help="noop, background (the recording itself), mean, zeros or policy. Default: noop if "
            "the critic reads actions and idling is legal, and otherwise background."
        ),
    ] = None,
    parts: Annotated[str, typer.Option(help="together, apart, obs or actions.")] = "together",
    mask: Annotated[str, typer.Option(help="slice or entity.")] = "slice",
    critic_of: Annotated[
        str | None, typer.Option(help="Whose critic to explain. Default: their mean.")
    ] = None,
    interactions: Annotated[
        bool, typer.Option("--interactions", help="Add each pair's interaction.")
    ] = False,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Add Shapley values of the return, and how well the critic agrees."
        ),
    ] = False,
    episodes: Annotated[int, typer.Option(min=2, help="Episodes for --check.")] = 30,
    output: OutputOption = None,
    steps: Annotated[int, typer.Option(min=2, help="Steps to record.")] = 2000,
    max_steps: MaxStepsOption = 500,
    seed: SeedOption = 0,
    device: DeviceOption = None,
) -> None:
    """Split a team's centralized critic's value among its teammates."""
    from mechrl.teams.credit.attribution import WITHOUT_BASELINE
    from mechrl.teams.credit.baselines import has_no_op
    from mechrl.teams.team import require_team

    arguments.require_safe_output(output, [team])
    loaded, teams = require_team(arguments.read_agent(team, device)), mechrl.teams
    loaded.critic(critic_of)  # A missing one is an error now, and not after the recording.
    source = arguments.read_env(env, loaded)
    play: dict[str, Any] = {"max_steps": max_steps, "seed": seed}
    rollout = mechrl.record(loaded, source, steps, sites=[], **play)
    if baseline is None and method not in WITHOUT_BASELINE:
        holds_obs = parts in ("together", "actions") and mask == "slice"
        baseline = "noop" if holds_obs and has_no_op(loaded, rollout) else "background"
    found = teams.attribute(
        loaded,
        rollout,
        method=method,
        baseline=baseline,
        parts=parts,
        mask=mask,
        critic_of=critic_of,
        interactions=interactions,
        seed=seed,
    )
    typer.echo(found)
    if baseline == "background" and not check:
        typer.echo("--check adds the shares of the return.")
    if found.interactions:
        typer.echo(f"\n{found.interactions}")
    arguments.save(found, output)
    if check:
        shares = teams.return_shares(loaded, source, episodes, **play)
        typer.echo(f"\n{shares}\n\n{teams.agreement(found, shares)}")
