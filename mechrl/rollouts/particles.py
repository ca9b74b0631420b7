"""Ready-made concepts for the Multi Particle Environments."""

import math
from collections.abc import Callable
from typing import Any

from mechrl.rollouts.environments import Env


def particle_labels(env: Env) -> Callable[[Env], dict[str, Any]] | None:
    is_mpe = any(kind.__module__.startswith("mpe2.") for kind in type(env.unwrapped).__mro__)
    return _particles if is_mpe else None


def _particles(env: Any) -> dict[str, Any]:
    """Each mover's position and nearest landmark, and the landmark that a speaker has to name."""
    world, labels = env.unwrapped.world, {}
    landmarks = [landmark.state.p_pos.tolist() for landmark in world.landmarks]
    for agent in world.agents:
        goal = getattr(agent, "_goal_b", None)
        if goal in world.landmarks:
            labels[f"{agent.name}.goal"] = world.landmarks.index(goal)
        if agent.movable:
            place = agent.state.p_pos.tolist()
            labels[f"{agent.name}.x"], labels[f"{agent.name}.y"] = place
            if distances := [math.dist(place, landmark) for landmark in landmarks]:
                labels[f"{agent.name}.landmark"] = distances.index(min(distances))
                labels[f"{agent.name}.distance"] = min(distances)
    return labels
