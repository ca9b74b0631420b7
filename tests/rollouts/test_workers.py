"""Atari games are stepped in worker processes, which must not show in any result."""

import multiprocessing
import os
from functools import partial

import cv2
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mechrl


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr("mechrl.rollouts.hosts.cpu_count", lambda: 3)


def forked_children():
    """joblib keeps its own workers for the next call, such as those of an earlier test."""
    return [x for x in multiprocessing.active_children() if not x.name.startswith("Loky")]


def test_workers_give_the_rollout_of_one_process(tmp_path, request):
    cv2.resize(np.zeros((2000, 2000), np.uint8), (900, 900))  # Starts threads that a fork lacks.
    agent, threads = mechrl.load("pong"), 2
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    options = {"max_steps": 40, "sites": "hidden", "concepts": {"process": lambda env: os.getpid()}}
    alone = mechrl.record(agent, steps=150, envs=1, **options)
    together = mechrl.record(agent, steps=150, envs=4, **options)
    assert len(together.concepts["process"].unique()) == (2 if os.uname().sysname == "Linux" else 1)
    del options["concepts"]
    mechrl.record(agent, steps=70, path=tmp_path, **options)
    resumed = mechrl.record(agent, steps=150, path=tmp_path, **options)
    for name in resumed.columns:
        assert_close(together.read(name), alone.read(name), equal_nan=True, atol=1e-4, rtol=1e-4)
        assert_close(resumed.read(name), alone.read(name), equal_nan=True, atol=1e-4, rtol=1e-4)
    assert not forked_children()
    assert torch.get_num_threads() == threads


def test_an_error_in_a_worker_is_raised_here():
    with pytest.raises(KeyError, match="no_such_key"):
        mechrl.record(mechrl.load("pong"), steps=9, concepts=lambda env, info: info["no_such_key"])
    assert not forked_children()
