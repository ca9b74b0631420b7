"""Each command as a user runs it: a new process, so its imports and its output file count."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import mechrl
from benchmarks import agents
from benchmarks.job import Race, job, scratch

MLP, GRU = (f"{agents.__file__}:{name}" for name in ("mlp", "gru"))
# Each command's agent, its fixed options, and the small input's sizes.
COMMANDS = {
    "probe": (MLP, "-o scores.csv", {"steps": 2000}),
    "patch": (MLP, "-o effects.csv", {"steps": 1000, "pairs": 64}),
    "circuit": (MLP, "--method integrated -o circuit.csv", {"steps": 1000, "states": 32}),
    "steer": (MLP, "--concept cart_position -o curve.csv", {"steps": 1000, "episodes": 10}),
    "sae": (MLP, "--save sae.safetensors", {"steps": 2000, "samples": 30_000}),
    "saliency": (MLP, "-o maps.csv", {"steps": 300, "rows": 100}),
    "memory": (GRU, "-o horizon.csv", {"steps": 500, "decisions": 32}),
    "shapley": (MLP, "-o values.csv", {"steps": 1000, "states": 20}),
    "credit": ("speaker-listener", "-o credit.csv", {"steps": 500}),
}


def run(*arguments):
    folder = scratch("command").parent
    command = [Path(sys.executable).with_name("mechrl"), *map(str, arguments)]
    variables = os.environ | {"PYTHONPATH": str(Path(agents.__file__).parents[1])}
    subprocess.run(command, cwd=folder, env=variables, check=True, stdout=subprocess.DEVNULL)


def race(command, agent, options, sizes, scale, what=None):
    scaled = [word for name, size in sizes.items() for word in (f"--{name}", size * scale)]
    described = what or ", ".join(f"{size:,} {name}" for name, size in sizes.items())
    return Race(described, partial(run, command, agent, *options.split(), *scaled))


for name, arguments in COMMANDS.items():
    job(f"mechrl {name}")(partial(race, name, *arguments))


@job("mechrl --help")
def help_(scale):
    return Race("The same at 10×", partial(run, "--help"))


@job("mechrl report", "Pong")
def pong(scale):
    sizes = {"steps": 400, "max-steps": 25}
    return race("report", "pong", "", sizes, scale, "A tenth of the default's steps")


@job("mechrl report", "a team")
def team(scale):
    sizes = {"steps": 250, "episodes": 3}
    return race("report", "spread", "", sizes, scale, "A tenth of the default's steps")


@job("report.analyse")
def analyse(scale):
    options = {"steps": 400 * scale, "episodes": 2 * scale}
    return Race("400 steps, 2 episodes", partial(mechrl.report.analyse, agents.mlp(), **options))
