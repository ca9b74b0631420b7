"""`mechrl circuit`."""

from enum import StrEnum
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

# A circuit is tested on episodes that it was not found on, so the recording needs several.
FEWEST_EPISODES = 16


class Method(StrEnum):
    learned = "learned"
    integrated = "integrated"
    attribution = "attribution"
    acdc = "acdc"


def circuit(
    agent: AgentArgument,
    env: EnvOption = None,
    site: Annotated[
        list[str] | None, typer.Option(help="Repeat for several. Default: by the architecture.")
    ] = None,
    method: Annotated[
        Method, typer.Option(help="learned picks nodes to play with; the others rank edges.")
    ] = Method.learned,
    size: Annotated[
        float | None, typer.Option(help="A number of nodes or edges, or a share below 1.")
    ] = None,
    ablate: Annotated[
        str | None, typer.Option(help="mean or zero. Default: fitted if learned, else mean.")
    ] = None,
    states: Annotated[int, typer.Option(min=4, help="States to rank and test edges on.")] = 128,
    episodes: Annotated[int, typer.Option(min=0, help="Episodes to play; 0 for none.")] = 8,
    output: OutputOption = None,
    steps: Annotated[int, typer.Option(min=FEWEST_EPISODES, help="Steps to record.")] = 12_000,
    max_steps: MaxStepsOption = None,
    seed: SeedOption = 0,
    device: DeviceOption = None,
    jobs: JobsOption = 1,
) -> None:
    """Find a circuit in an agent, test it on held-out episodes, and play with it alone."""
    from mechrl.patching.samples import sample

    arguments.require_safe_output(output, [agent])
    if ablate not in (None, "mean", "zero"):
        raise ValueError(f"--ablate is mean or zero, but got {ablate!r}.")
    loaded = arguments.read_agent(agent, device)
    source = arguments.read_env(env, loaded)
    options: dict[str, Any] = {"sites": site and loaded.resolve(site), "seed": seed}
    if size is not None:
        options["size"] = int(size) if size.is_integer() else size
    longest = min(max_steps or steps, steps // FEWEST_EPISODES)
    rollout = mechrl.record(
        loaded, source, steps, sites=[], max_steps=longest, seed=seed, n_jobs=jobs
    )
    if method is Method.learned:
        options |= {"hold": ablate or "fitted", "env": source}
        found = mechrl.patching.learn_circuit(loaded, rollout, **options)
    else:
        options |= {"corrupt": ablate or "mean", "method": method.value}
        found = mechrl.patching.find_circuit(loaded, sample(rollout, states, seed), **options)
    typer.echo(found.to_frame().to_string(index=False, float_format="{:.2f}".format))
    for name, parts in found.nodes.items():
        typer.echo(f"{name}: {parts}")
    typer.echo(found.summary())
    arguments.save(found, output)
    if episodes:
        # On another seed, because the recorded episodes are the ones that the circuit was fitted to.
        trial = mechrl.patching.play_circuit(
            loaded,
            found,
            source,
            episodes=episodes,
            max_steps=max_steps,
            seed=seed + 1,
            n_jobs=jobs,
        )
        kept = sum(map(len, found.nodes.values()))
        total = sum(x.shape[-1] for x in found.kept_nodes.values())
        typer.echo(f"In play, with {kept:,} of the {total:,} nodes and all edges between them:")
        typer.echo(trial.to_frame().to_string(index=False, float_format="{:.2f}".format))
