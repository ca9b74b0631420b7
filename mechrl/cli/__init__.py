"""The `mechrl` command. Commands import what they need when they run, so that help is instant."""

import os
import sys

import typer

from mechrl.cli import circuit, credit, memory, patch, probe, report, sae, saliency, shapley, steer

# mechrl raises these with a cause and a remedy. Any other is named too.
EXPLAINED = (ValueError, TypeError, OSError, MemoryError, ImportError)

app = typer.Typer(
    help="Mechanistic interpretability for policy networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(report.report)
app.command()(probe.probe)
app.command()(patch.patch)
app.command()(circuit.circuit)
app.command()(steer.steer)
app.command()(sae.sae)
app.command()(saliency.saliency)
app.command()(memory.memory)
app.command()(credit.credit)
app.command()(shapley.shapley)


def main() -> None:
    """Run a command. A failure is one message and exit status 1; MECHRL_DEBUG=1 adds the traceback."""
    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # Frames are drawn off screen.
        os.environ.setdefault(driver, "dummy")
    try:
        app()
    except Exception as error:
        if os.environ.get("MECHRL_DEBUG"):
            raise
        is_explained = isinstance(error, EXPLAINED)
        sys.exit(f"Error: {error}" if is_explained else f"Error: {type(error).__name__}: {error}")
