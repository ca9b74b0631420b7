"""`mechrl shapley`."""

from pathlib import Path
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
    TeammateOption,
)

STEPS_OF_VECTORS, STEPS_OF_PICTURES = 20_000, 2000


def shapley(
    agent: AgentArgument,
    env: EnvOption = None,
    kind: Annotated[str, typer.Option(help="behaviour, outcome or prediction.")] = "behaviour",
    method: Annotated[
        str,
        typer.Option(
            help="auto, exact, sampled, amortised, or removal, which paints over objects and is "
            "what auto means for a picture."
        ),
    ] = "auto",
    feature: Annotated[
        list[str] | None,
        typer.Option(
            help="A group, as NAME=MEMBER,MEMBER, of entries or concepts; or 'objects'. Repeat for "
            "several. Default: each entry of the observation."
        ),
    ] = None,
    teammate: TeammateOption = None,
    states: Annotated[int, typer.Option(min=1, help="Recorded states to explain.")] = 200,
    act: Annotated[
        str | None, typer.Option(help="greedy or sample. Default: the agent's usual way.")
    ] = None,
    gamma: Annotated[float, typer.Option(min=0, max=1, help="An outcome's discount.")] = 1.0,
    output: OutputOption = None,
    explainer: Annotated[
        Path | None, typer.Option(help="Fit an explainer, and write it to this .safetensors file.")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, help="Steps to record. Default: 20,000, or 2,000 for removal."),
    ] = None,
    max_steps: MaxStepsOption = 1000,
    seed: SeedOption = 0,
    device: DeviceOption = None,
) -> None:
    """Share an agent's action, return or value estimate among the features of its states."""
    for path in (output, explainer):
        arguments.require_safe_output(path, [agent])
    _require_known(method, explainer, output)
    from mechrl.shapley.direct import require_few_features
    from mechrl.shapley.features import is_picture
    from mechrl.shapley.front import spread_rows
    from mechrl.shapley.subject import Subject

    loaded = arguments.read_agent(agent, device, teammate)
    options: dict[str, Any] = {"kind": kind, "env": arguments.read_env(env, loaded), "act": act}
    groups: dict[str, Any] = {"features": _groups(feature), "gamma": gamma}
    if method == "auto" and is_picture(loaded) and not (feature or explainer or kind == "outcome"):
        method = "removal"
    if method == "removal" and feature:
        raise ValueError("Removal paints over the game's own objects, so --feature does not apply.")
    if method != "removal" and is_picture(loaded):
        groups["features"] = groups["features"] or "objects"

    def record(count: int) -> Any:
        how: dict[str, Any] = {"max_steps": max_steps, "seed": seed, "act": act}
        return mechrl.record(loaded, options["env"], count, sites=[], **how)

    if method != "removal":  # One step is enough to refuse bad options before the long recording.
        subject = Subject.of(loaded, record(1), **options, **groups)
        if method == "exact":
            require_few_features(subject)
    rollout = record(steps or (STEPS_OF_PICTURES if method == "removal" else STEPS_OF_VECTORS))
    at = spread_rows(rollout, states, seed=seed)
    if method == "removal":
        result = mechrl.shapley.removal(loaded, at, seed=seed, **options)
    elif explainer is not None:
        fitted = mechrl.shapley.fit(loaded, rollout, seed=seed, **options, **groups)
        arguments.save(fitted, explainer)
        result = fitted(loaded, at)
    else:
        options |= {"at": at, "method": method, "seed": seed}
        result = mechrl.shapley.explain(loaded, rollout, **options, **groups)
    typer.echo(repr(result))
    arguments.save(result, output)


def _require_known(method: str, explainer: Path | None, output: Path | None) -> None:
    from mechrl.core.errors import UnknownNameError

    methods = ("auto", "exact", "sampled", "amortised", "removal")
    if method not in methods:
        raise UnknownNameError("method", method, methods)
    if explainer is not None:
        arguments.require_writable(explainer, [".safetensors"])
        if method not in ("auto", "amortised"):
            raise ValueError(f"--explainer fits one, which --method {method} does not.")
        if output is not None and output.resolve() == explainer.resolve():
            raise ValueError("--explainer and --output name the same file.")


def _groups(texts: list[str] | None) -> Any:
    if not texts or texts == ["objects"]:
        return texts[0] if texts else None
    groups = {}
    for text in texts:
        name, equals, members = text.partition("=")
        listed = (members if equals else name).split(",")
        groups[name] = [int(each) if each.isdigit() else each for each in listed]
    return groups
