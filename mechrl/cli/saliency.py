"""`mechrl saliency`."""

import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mechrl
from mechrl.cli import arguments
from mechrl.cli.arguments import RESULT_SUFFIXES, AgentArgument, DeviceOption, EnvOption, SeedOption

if TYPE_CHECKING:
    from mechrl.core.targets import Target

MOVIE_SUFFIXES = (".gif", ".mp4")
SET_OTHERWISE = ("agent", "obs", "target", "state", "seed")


def saliency(
    agent: AgentArgument,
    env: EnvOption = None,
    method: Annotated[
        str | None,
        typer.Option(
            help="blur, occlusion, integrated_gradients, lrp, grad_cam and others. "
            "Default: blur for pixels, and otherwise occlusion."
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(help="actor (the default), critic, entropy, action:N, or a unit as SITE:N."),
    ] = None,
    option: Annotated[
        list[str] | None,
        typer.Option("--set", help="An option of the method, as in window=4. Repeat for several."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help=f"A movie of the actor and the critic ({', '.join(MOVIE_SUFFIXES)}), or the result "
            f"({', '.join(RESULT_SUFFIXES)}).",
        ),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Steps to play.")] = 300,
    rows: Annotated[
        int, typer.Option(min=1, help="Evenly spaced steps to explain. A movie shows them all.")
    ] = 8,
    seed: SeedOption = 0,
    device: DeviceOption = None,
) -> None:
    """Show which parts of its observations an agent's decisions rest on."""
    is_movie = output is not None and output.suffix.lower() in MOVIE_SUFFIXES
    if output is not None:
        arguments.require_writable(output, (*MOVIE_SUFFIXES, *RESULT_SUFFIXES))
    if not is_movie:
        arguments.require_safe_output(output, [agent])
    elif target is not None:
        raise ValueError("A movie shows both the actor and the critic, so --target does not apply.")
    from mechrl.core.errors import NotApplicableError, UnknownNameError

    methods, method = mechrl.saliency.METHODS, method and method.replace("-", "_")
    if method is not None and method not in methods:
        raise UnknownNameError("method", method, methods)
    if option and method is None:
        raise ValueError("--set takes the options of a method, so name one with --method.")
    options = _read_options(option or (), methods[method]) if method else {}
    loaded = arguments.read_agent(agent, device)
    source = arguments.read_env(env, loaded)
    if output is not None and is_movie:
        made = mechrl.saliency.movie(
            loaded, output, source, method=method, max_steps=steps, seed=seed, options=options
        )
        typer.echo(f"Wrote {output}: {made.steps} steps of {made.method}")
        return
    if target not in (None, "actor"):
        options["target"] = _read_target(target)
    rollout = mechrl.record(loaded, source, steps, sites=[], max_steps=steps, seed=seed)
    rows = min(rows, len(rollout))
    shown = rollout[[(2 * row + 1) * len(rollout) // (2 * rows) for row in range(rows)]]
    explain = methods[method or mechrl.saliency.usual_method(loaded, shown)]
    if "seed" in inspect.signature(explain).parameters:
        options["seed"] = seed
    if method == "object_masking" and "objects" not in options:
        options["objects"] = mechrl.saliency.object_boxes(shown, source)
    result = explain(loaded, shown, **options)
    typer.echo(f"{result.settings['method']} of {result.settings['target']}")
    typer.echo(result.to_frame().to_string(index=False, max_rows=40, float_format="{:.3g}".format))
    if output is not None and output.suffix.lower() != ".csv" and result.axes() is not None:
        try:
            result = result.over(shown, source)
        except NotApplicableError as error:
            typer.echo(f"The maps are drawn on the observations. {error}", err=True)
    arguments.save(result, output)


def _read_options(given: Sequence[str], method: Callable[..., Any]) -> dict[str, Any]:
    """Each value is read as JSON, and is otherwise text."""
    from mechrl.core.errors import UnknownNameError

    parameters = inspect.signature(method).parameters
    known = [name for name in parameters if name not in SET_OTHERWISE]
    options = {}
    for text in given:
        name, equals, value = text.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, as in window=4, but got {text!r}.")
        if name not in known:
            raise UnknownNameError(f"option of {method.__name__}", name, known)
        options[name] = value
        with suppress(ValueError):
            options[name] = json.loads(value.lower() if value in ("True", "False") else value)
        if name == "site":  # A Sequential's layers are named by numbers.
            options[name] = value
        kind = str(parameters[name].annotation)
        if isinstance(options[name], str) and not any(x in kind for x in ("str", "Any", "Literal")):
            raise ValueError(f"{name} takes a number, a list or true or false, but got {value!r}.")
    return options


def _read_target(text: str) -> "Target":
    from mechrl.core import targets

    named: dict[str, Target] = {"critic": targets.value, "entropy": targets.entropy}
    site, _, index = text.rpartition(":")
    if text in named:
        return named[text]
    if not site or not index.isdecimal():
        raise ValueError(
            f"--target is actor, critic, entropy, action:N, or a unit as SITE:N, but got {text!r}."
        )
    return targets.action(int(index)) if site == "action" else targets.unit(site, int(index))
