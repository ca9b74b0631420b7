"""Time every public method on a small input and on ten times that, beside its best peer."""

import re
import time
import traceback
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.job import all_jobs, measure
from benchmarks.timing import describe_machine

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
HEADER = (
    "| Method | Small input | First call | Time | At 10× | Best peer | Ratio | At 10× | Target |\n"
    "|---|---|--:|--:|--:|---|--:|--:|--:|\n"
)


def main(
    pattern: Annotated[str, typer.Argument(help="Run only jobs whose name matches.")] = "",
    large: Annotated[bool, typer.Option(help="Also time the 10× input.")] = True,
    cpu_time: Annotated[bool, typer.Option(help="Use process time, on a busy machine.")] = False,
    write: Annotated[bool, typer.Option(help="Put the rows into docs/performance.md.")] = False,
):
    """Time every public method on a small input and on ten times that, beside its best peer."""
    clock, failed = time.process_time if cpu_time else time.perf_counter, []
    describe_machine()
    print(HEADER, end="")
    for job in all_jobs():
        if not re.search(pattern, job.name.replace("`", "")):
            continue
        try:
            line = row(job, measure(job, 1, clock), measure(job, 10, clock) if large else None)
        except Exception:  # One broken job must not cost the rest of a long run.
            traceback.print_exc()
            failed.append(job.name)
            continue
        print(line, end="", flush=True)
        if write:
            publish(line)
    if failed:
        raise SystemExit(f"Failed: {'; '.join(failed)}")


def row(job, small, large):
    times = [duration(small.first), duration(small.best), duration(large.best) if large else ""]
    ratios = [ratio(timing, job.target) for timing in (small, large)]
    target = f"{job.target:g}×" if job.target else ""
    return f"| {' | '.join([job.name, small.input, *times, small.peer or '', *ratios, target])} |\n"


def duration(seconds):
    value, unit = (seconds, "s") if seconds >= 0.9995 else (seconds * 1e3, "ms")
    return f"{digits(value)} {unit}"


def ratio(timing, target):
    """In bold where it misses the target or, without one, where the peer is faster."""
    if not timing or not timing.peer:
        return ""
    shown = digits(timing.peer_best / timing.best)
    return f"{shown}×" if float(shown) >= (target or 1) else f"**{shown}×**"


def digits(value):
    return f"{value:.{0 if value >= 9.95 else 1 if value >= 0.995 else 2}f}"


def publish(line):
    """Replace one row of the page's table, and drop the rows of jobs that are gone."""
    before, rest = PAGE.read_text().split(HEADER)
    table = re.match(r"(\|.*\n)*", rest).group()
    rows = {text[2:].split(" | ")[0]: text for text in [*table.splitlines(keepends=True), line]}
    kept = "".join(rows.get(job.name, "") for job in all_jobs())
    PAGE.write_text(before + HEADER + kept + rest.removeprefix(table))


if __name__ == "__main__":
    typer.run(main)
