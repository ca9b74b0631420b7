"""Bundled agents. Each folder has the network, its weights and the script that trained it."""

import importlib
from typing import Any

from mechrl.core.agent import Agent

# Each name's module, and the function there that loads it.
NAMES = {
    "pong": ("mechrl.zoo.pong", "load"),
    "memory-gru": ("mechrl.zoo.memory", "load_gru"),
    "memory-transformer": ("mechrl.zoo.memory", "load_transformer"),
    "maze": ("mechrl.zoo.maze", "load"),
    "maze-world-model": ("mechrl.zoo.fog", "load"),
    "ducks": ("mechrl.zoo.ducks", "load"),
    "gridworld": ("mechrl.zoo.gridworld", "load"),
    "mastermind": ("mechrl.zoo.mastermind", "load"),
    "hypercube": ("mechrl.zoo.hypercube", "load"),
    "spread": ("mechrl.zoo.particles", "load_spread"),
    "speaker-listener": ("mechrl.zoo.particles", "load_speaker_listener"),
}


def load_bundled(name: str, /, **options: Any) -> Agent:
    module, loader = NAMES[name]
    return getattr(importlib.import_module(module), loader)(**options)
