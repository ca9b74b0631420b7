"""`mechrl patch`."""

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
    OutputOption,
    SeedOption,
)

PARTS_PRINTED = 5


def patch(
    agent: AgentArgument,
    env: EnvOption = None,
    site: Annotated[
        list[str] | None, typer.Option(help="Repeat for several. Default: those that --by fits.")
    ] = None,
    by: Annotated[
        str, typer.Option(help="site, channel, unit, position, head or token.")
    ] = "channel",
    concept: Annotated[
        str | None, typer.Option(help="Pair states that differ in this. Default: in the action.")
    ] = None,
    mode: Annotated[str, typer.Option(help="denoise or noise.")] = "denoise",
    ablate: Annotated[
        str | None, typer.Option(help="mean, zero or resample: ablate, and use no pairs.")
    ] = None,
    pairs: Annotated[int, typer.Option(min=1, help="Pairs, or states to ablate.")] = 128,
    output: OutputOption = None,
    steps: Annotated[int, typer.Option(min=2, help="Steps to record.")] = 5000,
    max_steps: MaxStepsOption = 500,
    seed: SeedOption = 0,
    device: DeviceOption = None,
    jobs: JobsOption = 1,
) -> None:
    """Patch or ablate each part of an agent's layers, and print the parts that matter most."""
    import numpy as np

    from mechrl.patching.samples import sample

    arguments.require_safe_output(output, [agent])
    if ablate and (concept or mode != "denoise"):
        raise ValueError("--ablate uses no pairs, so --concept and --mode do not apply.")
    loaded = arguments.read_agent(agent, device)
    options: dict[str, Any] = {"by": by, "n_jobs": jobs}
    options["sites"] = loaded.resolve(site) if site else None
    rollout = mechrl.record(
        loaded,
        arguments.read_env(env, loaded),
        steps,
        sites=[],
        max_steps=max_steps,
        seed=seed,
        n_jobs=jobs,
    )
    if ablate:
        options |= {"value": ablate, "seed": seed}
        effects = mechrl.patching.ablate(loaded, sample(rollout, pairs, seed), **options)
    else:
        clean, corrupt = (
            mechrl.patching.pairs_by_concept(rollout, concept, pairs, seed=seed)
            if concept
            else mechrl.patching.pairs_by_action(rollout, pairs, seed=seed)
        )
        options["mode"] = mode
        effects = mechrl.patching.sweep(loaded, clean, corrupt, **options)
    strongest = [
        (name, part) for name in effects.values for part in effects.top(name, PARTS_PRINTED)
    ]
    if not strongest:
        raise ValueError("No part of these sites has any effect on the action.")
    table = effects.to_frame().set_index(["site", "part"]).loc[strongest].reset_index()
    if any(x.ndim > 2 for x in effects.values.values()):
        places = [
            np.unravel_index(part, effects.values[name].shape[1:]) for name, part in strongest
        ]
        table.insert(2, "at", [",".join(map(str, place)) for place in places])
    typer.echo(table.to_string(index=False, float_format="{:.3g}".format))
    arguments.save(effects, output)
