"""`n_jobs` on local cores, Dask and Ray: the same bits, even when a worker is killed."""

import json
import multiprocessing.forkserver
import pickle
import shutil
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import gymnasium as gym
import joblib
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mechrl
from mechrl.rollouts import storage, workers
from mechrl.rollouts.workers import spread
from tests.conftest import missing
from tests.support import clusters
from tests.support.clusters import EXACTLY, assert_same_rows, chaotic_agent
from tests.support.environments import Countdown
from tests.support.networks import NETWORKS, Mlp, agent_of

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    clusters.shrink_parts(monkeypatch.setattr)


@pytest.fixture
def threads():
    """Workers that cost nothing to start, and still get their work as bytes."""
    with joblib.parallel_config(backend="threading"):
        yield


def test_the_test_game_does_show_a_change_of_batch():
    one, many = (mechrl.evaluate(chaotic_agent(), episodes=8, envs=envs) for envs in (1, 8))
    assert (one.returns - many.returns).abs().max() > 0.01


def test_any_number_of_workers_gives_the_same_returns(threads):
    agent = chaotic_agent()
    other, options = agent.edited(mechrl.Ablate("1")), {"episodes": 11, "envs": 3, "max_steps": 40}
    alone, together = (mechrl.compare(agent, other, n_jobs=n, **options) for n in (1, 7))
    assert together.to_frame().equals(alone.to_frame())


@pytest.mark.parametrize(
    ("steps", "lengths"), [(500, (1, 9)), (777, (20, 120)), (161, (10**6, 10**6 + 1))]
)
def test_parts_hold_the_first_steps_of_the_episodes_in_order(threads, steps, lengths):
    agent = agent_of(NETWORKS["gru_cell"](), act="sample", env=lambda: Countdown(lengths))
    rollout = mechrl.record(agent, steps=steps, envs=2, n_jobs=3)
    in_one_part = mechrl.record(agent, steps=steps, envs=16)
    assert_close(dict(rollout.columns), dict(in_one_part.columns))


def test_a_recording_resumes_on_other_workers(threads, tmp_path):
    agent = agent_of(NETWORKS["lstm"](), act="sample", env=lambda: Countdown((5, 60)))
    mechrl.record(agent, steps=500, envs=2, path=tmp_path, n_jobs=2)
    stopped = storage.read_manifest(tmp_path) | {"complete": False, "shards": 0}
    (tmp_path / "manifest.json").write_text(json.dumps(stopped))
    for shard in sorted(tmp_path.glob("shard-*"))[7:]:  # As a kill in mid-adoption leaves it.
        shard.unlink()
    rollout = mechrl.record(agent, steps=700, envs=2, path=tmp_path, n_jobs=3)
    expected = mechrl.record(agent, steps=700)
    assert_close({name: rollout.read(name) for name in rollout.columns}, dict(expected.columns))


def test_a_shard_that_is_there_twice_is_noticed(tmp_path):
    mechrl.record(agent_of(Mlp()), Countdown, steps=100, path=tmp_path)
    count = len(list(tmp_path.glob("shard-*")))
    shutil.copy(tmp_path / "shard-000000.safetensors", tmp_path / f"shard-{count:06}.safetensors")
    with pytest.raises(ValueError, match="some steps twice"):
        mechrl.open_rollout(tmp_path)


def test_patching_sweeps_are_the_same_on_workers(monkeypatch):
    agent, (clean, corrupt) = agent_of(Mlp()), torch.randn(2, 20, 4)
    for sweep in (
        lambda n: mechrl.patching.sweep(agent, clean, corrupt, n_jobs=n),
        lambda n: mechrl.patching.ablate(agent, clean, value="resample", n_jobs=n),
    ):
        whole = sweep(1)
        with monkeypatch.context() as patched:
            patched.setattr("mechrl.engine.blocks.BLOCK_ENTRIES", 300)
            alone, together = sweep(1), sweep(2)
        assert_close((together.values, together.gap), (whole.values, whole.gap))
        assert_close((together.values, together.gap), (alone.values, alone.gap), **EXACTLY)


def test_a_series_of_checkpoints_is_the_same_on_workers(tmp_path):
    for step in (1, 2, 3):
        torch.save(Mlp().state_dict(), tmp_path / f"step-{step}.pt")
    rollout = mechrl.record(agent_of(Mlp()), Countdown, steps=200, sites="fc1")
    alone, together = (
        mechrl.probes.dynamics(tmp_path, rollout, "obs[2]", untrained=2, n_jobs=n) for n in (1, 2)
    )
    assert together.to_frame().equals(alone.to_frame())


@pytest.mark.parametrize("on_disk", [False, True])
def test_merged_moments_give_the_probes_of_one_pass(tmp_path, monkeypatch, on_disk):
    path = tmp_path if on_disk else None
    whole = mechrl.record(agent_of(Mlp()), Countdown, steps=400, sites="fc2", path=path)
    rollout, options = whole[whole.step > 0], {"concepts": "obs[2]", "untrained": 0}
    in_one_pass = mechrl.probes.fit(rollout, **options)
    monkeypatch.setattr("mechrl.probes.crossfit.KEPT_ENTRIES", 0)
    monkeypatch.setattr("mechrl.probes.merging.STEPS_IN_A_STRETCH", 50)
    alone, together = (mechrl.probes.fit(rollout, n_jobs=n, **options) for n in (1, 2))
    assert together.to_frame().equals(alone.to_frame())
    assert_close(together.values, in_one_pass.values, atol=1e-3, rtol=0)
    column = whole[:5].column("obs")
    assert len(pickle.dumps(column)) < whole.obs.nbytes


def test_atari_is_the_same_with_forked_hosts_and_in_workers(monkeypatch):
    monkeypatch.setattr("mechrl.rollouts.hosts.cpu_count", lambda: 2)
    agent, options = (
        mechrl.load("pong"),
        {"steps": 340, "max_steps": 25, "envs": 4, "sites": "hidden"},
    )
    assert_same_rows(mechrl.record(agent, n_jobs=2, **options), mechrl.record(agent, **options))


def test_a_team_a_cached_solver_and_a_stable_baselines3_model_can_be_sent(threads):
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", "CartPole-v1", seed=0)
    for agent in (mechrl.load("spread"), mechrl.load("mastermind"), mechrl.wrap(model)):
        options = {"episodes": 2, "envs": 1, "max_steps": 5}
        alone, together = (mechrl.evaluate(agent, n_jobs=n, **options) for n in (1, 2))
        assert together.to_frame().equals(alone.to_frame())


@pytest.mark.parametrize("method", ["knockout", "amnesic", "masked_play", "fidelity", "diverging"])
def test_trials_of_several_arms_are_the_same_on_workers(threads, method):
    agent = agent_of(Mlp(), act="sample", env=Countdown)
    rollout = mechrl.record(agent, steps=100, sites="fc1")
    nan_at_step_4 = mechrl.Edit("fc1", lambda x: x * torch.nan, when=range(4, 5))
    trial = {
        "knockout": lambda: partial(mechrl.patching.knockout, agent, rollout, "fc1", [0, 1]),
        "amnesic": lambda: partial(mechrl.probes.amnesic, agent, rollout, "fc1", "obs[2]"),
        "masked_play": lambda: partial(mechrl.saliency.masked_play, agent),
        "fidelity": lambda: partial(
            mechrl.sae.evaluate, mechrl.sae.train(rollout, features=8, k=2, samples=256), rollout
        ),
        "diverging": lambda: partial(mechrl.steering.sweep, agent, nan_at_step_4, None, [1]),
    }[method]()
    alone, together = (trial(episodes=4, envs=3, n_jobs=n).returns for n in (1, 3))
    assert_close(together, alone, **EXACTLY)


def test_a_worker_computes_on_one_thread(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    with joblib.parallel_config(backend="sequential"):
        counts = spread(lambda parts: (torch.get_num_threads() for _ in parts), range(4), 2)
        assert set(counts) == {1}
    assert torch.get_num_threads() == 2


def test_workers_that_keep_failing_are_given_up_on(threads, monkeypatch):
    monkeypatch.setattr("mechrl.rollouts.workers._run_task", lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match="failed 3 times"):
        list(spread(list, range(2), 2))


@pytest.mark.parametrize("streams", [True, False])  # Ray's backend does not.
def test_failed_tasks_are_repeated_and_each_result_comes_once(threads, monkeypatch, streams):
    monkeypatch.setattr("joblib.parallel.ThreadingBackend.supports_return_generator", streams)
    calls, run_task = iter(range(99)), workers._run_task
    monkeypatch.setattr(workers, "_run_task", lambda *x: 1 / (next(calls) != 5) and run_task(*x))
    assert list(spread(list, range(70), 2)) == list(range(70))


def test_a_result_is_handed_over_while_later_tasks_run(threads, monkeypatch):
    """Or an interrupted recording would lose all that its workers had finished."""
    taken, run_task = threading.Event(), workers._run_task

    def last_one_waits(work, parts):
        assert pickle.loads(parts) != [2] or taken.wait(30)
        return run_task(work, parts)

    monkeypatch.setattr(workers, "_run_task", last_one_waits)
    with workers.Workers(2) as pool:
        assert next(pool.map(list, [0, 1, 2])) == 0
        taken.set()
        assert list(pool.map(list, [3, 4])) == [3, 4]


def test_a_generator_that_every_task_would_copy_is_refused(threads):
    shared, agent = np.random.default_rng(0), agent_of(Mlp(), env=Countdown)
    noisy = agent.edited(mechrl.Edit("fc1", lambda x: x + shared.normal()))

    def lucky():
        return gym.wrappers.TransformReward(Countdown(), lambda _: shared.normal())

    for arguments in ((agent, lucky), (noisy,)):
        with pytest.raises(ValueError, match="random numbers that the seed does not fix"):
            mechrl.evaluate(*arguments, episodes=4, envs=2, n_jobs=2)
    noise = {"noise": lambda _: shared.normal()}
    mechrl.record(agent, steps=200, envs=2, max_steps=10, n_jobs=2, concepts=noise)


def check_that_a_setting_which_workers_lack_is_noticed(monkeypatch):
    monkeypatch.setattr(clusters, "LEVEL", 30)
    agent, options = agent_of(Mlp()), {"steps": 300, "envs": 2, "max_steps": 25, "n_jobs": 2}
    env, concepts = partial(Countdown, (20, 21)), {"level": lambda _: clusters.LEVEL}
    edited = agent.edited(mechrl.Edit("fc1", lambda x: x * clusters.LEVEL))
    with pytest.raises(RuntimeError, match="'level' reads the first steps"):
        mechrl.record(agent, env, concepts=concepts, **options)
    with pytest.raises(RuntimeError, match="plays the first steps"):
        mechrl.record(edited, env, **options)
    with pytest.raises(RuntimeError, match="plays the first steps"):
        mechrl.record(agent, lambda: gym.wrappers.TimeLimit(env(), clusters.LEVEL), **options)


def check_that_a_parametrised_layer_can_be_sent():
    net = Mlp()
    torch.nn.utils.parametrizations.spectral_norm(net.fc1)
    agent, options = agent_of(net, env=Countdown), {"steps": 200, "envs": 2, "max_steps": 10}
    assert_same_rows(mechrl.record(agent, n_jobs=2, **options), mechrl.record(agent, **options))


def test_what_cannot_go_to_workers_is_refused_with_the_cause(threads, tmp_path):
    agent, options = agent_of(Mlp()), {"episodes": 4, "envs": 2, "n_jobs": 2}
    with pytest.raises(ValueError, match="n_jobs is a number of workers"):
        mechrl.evaluate(agent, Countdown, n_jobs=0)
    with pytest.raises(ValueError, match="pass an id or a function"):
        mechrl.evaluate(agent, gym.make("CartPole-v1"), **options)
    with (tmp_path / "log").open("w") as log, pytest.raises(TypeError, match="cannot be sent"):
        mechrl.evaluate(agent, lambda: log and Countdown(), **options)
    with pytest.raises(FileNotFoundError, match="file system that all of them share"):
        storage._stage(tmp_path / "elsewhere" / storage.STAGING, 1, [])
    broken = agent.edited(mechrl.Ablate("fc1", torch.nan))
    with pytest.raises(mechrl.DivergedError, match="at step 0 of episode"):
        mechrl.evaluate(broken, Countdown, **options)


def test_an_error_that_cannot_be_pickled_keeps_its_message(threads):
    class OddError(Exception):
        def __init__(self, what, why):
            super().__init__(f"{what} {why}")

    def work(_):
        raise OddError("no", "luck")

    with pytest.raises(RuntimeError, match="OddError: no luck"):
        list(spread(work, range(2), 2))


def test_what_the_workers_of_a_killed_run_left_is_cleared_first(tmp_path):
    (tmp_path / storage.STAGING / "left").mkdir(parents=True)
    with storage.writing(tmp_path, resume=True):
        assert not (tmp_path / storage.STAGING).exists()


# These come last, so that the tests above share one pair of local workers.
def test_local_cores_lose_nothing_with_a_worker_and_give_the_same_results(tmp_path):
    clusters.check_same_results(tmp_path)
    clusters.check_a_killed_worker(tmp_path)


def test_dask_loses_nothing_with_a_worker_and_gives_the_same_results(tmp_path, monkeypatch):
    import dask
    from distributed import Client, LocalCluster

    # The two workers, and the one that replaces the killed, then share one import of torch.
    multiprocessing.set_forkserver_preload(
        ["distributed", "tests.support.clusters", "mechrl.steering.sweeps"]
    )
    multiprocessing.forkserver.ensure_running()
    local = {"host": "127.0.0.1", "dashboard_address": None}
    local |= {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}),
        LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        Client(cluster),
        joblib.parallel_config(backend="dask"),
    ):
        clusters.check_same_results(tmp_path, n_jobs=-1)
        check_that_a_parametrised_layer_can_be_sent()
        monkeypatch.setattr(Countdown.__init__, "__defaults__", ((20, 30),))  # Workers lack this.
        with pytest.raises(RuntimeError, match="differently in a worker"):
            mechrl.evaluate(agent_of(Mlp()), Countdown, episodes=4, envs=2, n_jobs=2)
        clusters.check_a_killed_worker(tmp_path)
        check_that_a_setting_which_workers_lack_is_noticed(monkeypatch)


def test_ray_loses_nothing_with_a_worker(tmp_path):
    isolated = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        missing("Ray is tested only in a network namespace, which `unshare` cannot make here.")
    command = [*isolated, sys.executable, "-m", "tests.support.clusters", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, timeout=900)
    assert (tmp_path / "killed").exists()


def test_workers_in_this_process_leave_its_registry_alone():
    before = gym.registry["CartPole-v1"]
    agent = mechrl.wrap(torch.nn.Linear(4, 2), torch.zeros(1, 4))
    with joblib.parallel_config(backend="threading"):
        mechrl.evaluate(agent, "CartPole-v1", 4, envs=1, n_jobs=2)
    assert gym.registry["CartPole-v1"] is before
