"""Peak memory while the bundled Pong agent's movie grows longer.

python -m benchmarks.movie_memory [STEPS ...]
"""

import resource
import sys

import mechrl
from benchmarks.job import scratch

if __name__ == "__main__":
    agent = mechrl.load("pong")
    for steps in map(int, sys.argv[1:] or (250, 1000)):
        made = mechrl.saliency.movie(agent, scratch("pong.mp4"), max_steps=steps)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{made.steps} steps: peak memory {peak:.0f} MB")
