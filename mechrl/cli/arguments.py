"""Arguments that the commands share, and how their text becomes agents and environments."""

import runpy
import shlex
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
DeviceOption = Annotated[str | None, typer.Option(help="Where the network runs, such as cuda.")]
JobsOption = Annotated[
    int, typer.Option(help="Worker processes; -1 for all cores. The results are the same.")
]
TeammateOption = Annotated[str | None, typer.Option(help="Of a team, the one to study alone.")]
MaxStepsOption = Annotated[int | None, typer.Option(min=1, help="Cut episodes at this length.")]


def read_agent(text: str, device: str | None = None, teammate: str | None = None) -> "Agent":
    return _agent_and_code(text, device, teammate)[0]


def read_env(text: str | None, agent: "Agent") -> Any:
    if text is None and agent.env is None:
        raise ValueError(
            f"{agent.name} does not say which environment it plays. Name one with --env."
        )
    return text and (_factory(text) or text)


def read_setup(
    agent: str, env: str | None, device: str | None, teammate: str | None = None
) -> tuple["Agent", Any, str]:
    """The agent, the environment, and the lines of Python that make them."""
    loaded, lines = _agent_and_code(agent, device, teammate)
    source = read_env(env, loaded)
    lines.append(f"env = {_factory_code(env) if env and callable(source) else repr(source)}")
    uses_scripts = callable(source) or _factory(agent)
    return loaded, source, "\n".join(["import runpy"] * bool(uses_scripts) + lines)


def command_line() -> str:
    return shlex.join(["mechrl", *sys.argv[1:]])


def require_writable(path: Path, suffixes: Collection[str]) -> None:
    """Say so before the slow work, and never write over a checkpoint or a script by mistake."""
    _require_place(path, suffixes)
    _require_place(path.resolve(), suffixes)  # Saving follows links.


def _require_place(path: Path, suffixes: Collection[str]) -> None:
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"The output must end in {' or '.join(suffixes)}, but is {path}.")
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"Cannot write {path}: it is a folder, or its folder does not exist.")


def require_safe_output(output: Path | None, inputs: Collection[str]) -> None:
    """Results share a suffix with weights and shards, and a factory may load weights from anywhere."""
    if output is None:
        return
    _require_place(output, RESULT_SUFFIXES)
    written = output.resolve()
    for text in inputs:
        given = Path(text).expanduser().resolve()
        if written == given or (written.parent == given and (given / "manifest.json").is_file()):
            raise ValueError(f"Writing {output} could damage {text}. Choose a file elsewhere.")
    _require_place(written, RESULT_SUFFIXES)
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


def _agent_and_code(
    text: str, device: str | None, teammate: str | None
) -> tuple["Agent", list[str]]:
    from mechrl.loading import require_device

    if device is not None:
        require_device(device)
    if text.endswith((".pt", ".pth", ".safetensors")):
        raise ValueError(
            f"{text} holds only weights. Write a function that returns mechrl.load({text!r}, "
            "MyNet(), example=...), and name it, as in my_agent.py:make_agent."
        )
    factory = _factory(text)
    agent = mechrl.load(text) if factory is None else factory()
    lines = [
        f"agent = mechrl.load({text!r})" if factory is None else f"agent = {_factory_code(text)}()"
    ]
    if not isinstance(agent, mechrl.Agent):
        try:
            agent = mechrl.wrap(agent)
        except TypeError as error:
            raise ValueError(
                f"{text} must return mechrl.wrap(net, example=...): {error}"
            ) from error
        lines.append("agent = mechrl.wrap(agent)")
    if device is not None:
        agent.module.to(device)
        lines.append(f"agent.module.to({device!r})")
    if teammate is not None:
        from mechrl.teams.team import require_team

        agent = require_team(agent)[teammate]
        lines.append(f"agent = agent[{teammate!r}]")
    return agent, lines


def _factory_code(text: str) -> str:
    file, _, name = text.rpartition(":")
    return f"runpy.run_path({str(Path(file).expanduser())!r})[{name!r}]"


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
