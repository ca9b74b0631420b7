"""Arguments that the commands share, and how their text becomes agents and environments."""

import runpy
import sys
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mechrl

if TYPE_CHECKING:
    from mechrl.core.agent import Agent
    from mechrl.core.files import Stored

RESULT_SUFFIXES = (".csv", ".png", ".svg", ".pdf", ".html", ".safetensors")

AgentArgument = Annotated[
    str,
    typer.Argument(
        metavar="AGENT",
        help="A bundled agent (pong), a Stable-Baselines3 zip, hf://owner/repo, or file.py:factory.",
    ),
]
EnvOption = Annotated[
    str | None, typer.Option(help="An environment id or file.py:factory. Default: the agent's own.")
]
OutputOption = Annotated[
    Path | None,
    typer.Option("--output", "-o", help=f"A file to write: {', '.join(RESULT_SUFFIXES)}."),
]
SeedOption = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]
StepsOption = Annotated[int | None, typer.Option(min=1, help="Steps to record.")]
MaxStepsOption = Annotated[int | None, typer.Option(min=1, help="Cut episodes at this length.")]


def read_agent(text: str) -> "Agent":
    factory = _factory(text)
    if factory is None:
        return mechrl.load(text)
    made = factory()
    try:
        return made if isinstance(made, mechrl.Agent) else mechrl.wrap(made)
    except TypeError as error:
        raise ValueError(f"{text} must return mechrl.wrap(net, example=...): {error}") from error


def read_env(text: str | None, agent: "Agent") -> Any:
    if text is None and agent.env is None:
        raise ValueError(
            f"{agent.name} does not say which environment it plays. Name one with --env."
        )
    return text and (_factory(text) or text)


def require_writable(path: Path, suffixes: Collection[str]) -> None:
    """Say so before the slow work, and never write over a checkpoint or a script by mistake."""
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"The output must end in {' or '.join(suffixes)}, but is {path}.")
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: it is a folder, or its folder does not exist.")


def require_safe_output(output: Path | None, inputs: Collection[str]) -> None:
    """Results share a suffix with weights and shards, and a factory may load weights from anywhere."""
    if output is None:
        return
    require_writable(output, RESULT_SUFFIXES)
    written = output.resolve()  # Saving follows links.
    for text in inputs:
        given = Path(text).expanduser().resolve()
        if written == given or (written.parent == given and (given / "manifest.json").is_file()):
            raise ValueError(f"Writing {output} could damage {text}. Choose a file elsewhere.")
    require_writable(written, RESULT_SUFFIXES)
    if written.exists() and written.suffix.lower() == ".safetensors":
        try:
            mechrl.load_result(written)
        except ValueError:
            raise ValueError(
                f"{output} holds something other than a result, perhaps weights or a part of a "
                "recording, and is left as it is. Choose another name."
            ) from None


def save(result: "Stored", output: Path | None) -> None:
    if output is not None:
        result.save(output)
        typer.echo(f"Wrote {output}")


def _factory(text: str) -> Callable[[], Any] | None:
    if text.endswith(".py"):
        raise ValueError(f"Name the function in {text} that makes it, as in {text}:make.")
    file, _, name = text.rpartition(":")
    if not file.endswith(".py"):
        return None
    from mechrl.core.errors import UnknownNameError

    names = _run_script(Path(file).expanduser().resolve())
    if not callable(names.get(name)):
        own = [
            key
            for key, value in names.items()
            if getattr(value, "__module__", "") == names["__name__"]
        ]
        raise UnknownNameError(f"function in {file}", name, own)
    return names[name]


@cache
def _run_script(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no script at {path}.")
    sys.path.insert(0, str(path.parent))  # As Python does, so that it can import its neighbours.
    return runpy.run_path(str(path), run_name=path.stem)
