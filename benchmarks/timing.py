"""Timing for side-by-side comparisons."""

import platform
import time

import torch


def timed(job, repeats=1):
    """The job's result and its best time in seconds."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = job()
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)


def describe_machine():
    capability = torch.backends.cpu.get_cpu_capability()
    threads = torch.get_num_threads()
    print(f"{platform.machine()} {capability}, {threads} threads, torch {torch.__version__}")
