"""`mechrl memory`."""

from typing import Annotated, Any

import typer

import mechrl
from mechrl.cli import arguments
from mechrl.cli.arguments import (
    AgentArgument,
    DeviceOption,
    EnvOption,
    MaxStepsOption,
    OutputOption,
    SeedOption,
)

METHODS = ("drop_frames", "state_gradients", "attention_rollout", "gate_analysis")


def memory(
    agent: AgentArgument,
    env: EnvOption = None,
    method: Annotated[str, typer.Option(help=f"{', '.join(METHODS)}.")] = METHODS[0],
    at_step: Annotated[
        int | None, typer.Option(min=1, help="Explain only this step of each episode.")
    ] = None,
    critic: Annotated[bool, typer.Option(help="Explain the value, not the action.")] = False,
    lags: Annotated[int | None, typer.Option(min=1, help="How far back to look.")] = None,
    decisions: Annotated[int, typer.Option(min=1, help="How many to explain.")] = 64,
    output: OutputOption = None,
    steps: Annotated[int, typer.Option(min=2, help="Steps to record.")] = 2000,
    max_steps: MaxStepsOption = 500,
    seed: SeedOption = 0,
    device: DeviceOption = None,
) -> None:
    """Find which earlier steps an agent's decisions rest on."""
    from mechrl.core.errors import UnknownNameError
    from mechrl.patching.samples import sample

    arguments.require_safe_output(output, [agent])
    if method not in METHODS:
        raise UnknownNameError("method", method, METHODS)
    if lags and method == "attention_rollout":
        raise ValueError("attention_rollout covers the whole window, so --lags does not apply.")
    loaded = arguments.read_agent(agent, device)
    rollout = mechrl.record(
        loaded, arguments.read_env(env, loaded), steps, sites=[], max_steps=max_steps, seed=seed
    )
    if at_step is not None and at_step > rollout.step.max():
        raise ValueError(f"No episode reaches step {at_step}. The last is {rollout.step.max()}.")
    rows = sample(rollout if at_step is None else rollout[rollout.step == at_step], decisions, seed)
    options: dict[str, Any] = {"lags": lags} if lags else {}
    options |= {"target": mechrl.targets.value} if critic else {}
    found = getattr(mechrl.saliency, method)(loaded, rows, seed=seed, **options)
    typer.echo(found.to_frame().to_string(index=False, float_format="{:.3f}".format))
    typer.echo(found.summary())
    arguments.save(found, output)
