"""The monitor in a plain loop: what it finds, what it costs, and what it leaves alone."""

import random
from contextlib import nullcontext
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import probes, teams
from mechrl.training import Monitor, pacing
from mechrl.training.gauge import idle_units

HOSTILE = "=1+1</script><b>"
FEW = {"steps": 400, "max_steps": 20}


class Noise(gym.Env):
    """Twenty random numbers a step, drawn from every global generator."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (20,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        self.obs = (np.random.randn(20) + torch.randn(20).numpy() + random.random()).astype("f")
        return self.obs, 0.0, False, False, {}


def bottleneck():
    return nn.Sequential(nn.Linear(20, 3), nn.Tanh(), nn.Linear(3, 2))


def wrapped(net, **options):
    return mechrl.wrap(net, torch.zeros(1, 20), env=Noise, **options)


def learn_first_entry(net, monitor, updates):
    optimiser, env = torch.optim.Adam(net.parameters(), 0.03), Noise()
    for update in range(1, updates + 1):
        obs = torch.from_numpy(np.stack([env.step(0)[0] for _ in range(16)]))
        optimiser.zero_grad()
        (net(obs)[:, 0] - obs[:, 0]).square().mean().backward()
        if monitor:  # The worst moment: gradients are waiting.
            monitor.update(update)
        optimiser.step()


@pytest.fixture(scope="module")
def history():
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    net = bottleneck()
    concepts = {HOSTILE: lambda env: env.obs[0], "ignored": lambda env: env.obs[1]}
    monitor = Monitor(wrapped(net, name=HOSTILE), concepts=concepts, every=30, **FEW)
    learn_first_entry(net, monitor, 100)
    return monitor.history()


def test_a_monitored_loop_ends_with_the_same_weights_and_random_state():
    def run(is_monitored):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        layers = nn.Linear(20, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2)
        net = nn.Sequential(*layers)
        monitor = Monitor(wrapped(net), concepts="obs[0]", every=2, **FEW) if is_monitored else None
        learn_first_entry(net, monitor, 5)
        assert not monitor or monitor.history().steps == [0, 2, 4, 5]
        assert all(module.training and not module._forward_hooks for module in net.modules())
        return net.state_dict(), [torch.rand(()).item(), np.random.randn(), random.random()]

    assert_close(run(True), run(False), rtol=0, atol=0)


def test_the_concept_that_is_trained_emerges_and_the_other_does_not(history):
    found = history.emergence().set_index("concept")
    assert history.steps == [0, 30, 60, 90, 100]
    assert found.loc[HOSTILE, "emerged"] == 30
    assert found.loc[HOSTILE, "end"] > 0.9 > 0.5 > found.loc[HOSTILE, ["start", "untrained"]].max()
    assert pd.isna(found.loc["ignored", "emerged"])
    assert history.dynamics().milestones().set_index("concept").loc[HOSTILE, "learned"] == "30"


def test_what_was_there_from_the_start_has_not_emerged():
    net = bottleneck()
    learn_first_entry(net, None, 60)
    monitor = Monitor(wrapped(net), concepts="obs[0]", start=60, **FEW)
    monitor.update(61)
    with pytest.warns(UserWarning, match="as they were at step 60"):
        history = monitor.history()
    assert history.select(measure="probe").to_frame()["learned"].all()
    assert history.emergence()["emerged"].isna().all()


class Normaliser(nn.Module):
    """Until it has statistics, large entries drown the first."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor([1.0] + [100.0] * 19))

    def forward(self, obs):
        return obs * self.scale


@pytest.mark.filterwarnings("ignore:The weights of")
@pytest.mark.parametrize("is_inside", [True, False])
def test_better_normalisation_does_not_pass_for_learning(is_inside):
    torch.manual_seed(0)
    normaliser, net = Normaliser(), bottleneck()
    inside, outside = nn.Sequential(normaliser, net), lambda obs: net(normaliser(obs))
    agent = wrapped(inside) if is_inside else wrapped(net, step=outside)
    monitor = Monitor(agent, concepts="obs[0]", every=1, **FEW)
    normaliser.scale[1:] = 0
    with nullcontext() if is_inside else pytest.warns(UserWarning, match="outside its module"):
        monitor.update(1)
    found = monitor.history().emergence().iloc[0]
    assert found["change"] > 0.9
    assert found["untrained"] > 0.9
    assert pd.isna(found["emerged"])


@pytest.mark.filterwarnings("ignore:The weights of")
def test_no_stage_is_measured_with_the_statistics_of_a_later_one():
    normaliser, net = Normaliser(), bottleneck()
    agent = wrapped(net, step=lambda obs: net(normaliser(obs)))
    monitor = Monitor(agent, concepts="obs[0]", overhead=1e-9, **FEW)
    normaliser.scale[1:] = 50
    with pytest.warns(UserWarning, match="outside its module"):
        monitor.update(1)
    normaliser.scale[1:] = 0
    monitor.update(2)
    history = monitor.history()
    assert (history.steps, list(history.skipped)) == ([1, 2], ["step 0"])
    assert history.select(measure="probe").values.flatten().round().tolist() == [0, 1]


def test_scores_and_drift_are_those_of_the_methods_on_checkpoints():
    net = bottleneck()
    agent = wrapped(net)
    first = agent.with_weights(agent.network.step.copy_of_weights())
    rollout = mechrl.record(first, steps=128, max_steps=1)
    labels = {"sum": rollout.obs[:, :2].sum(1)}
    monitor = Monitor(agent, rollout, concepts=labels, overhead=1e-9)
    learn_first_entry(net, None, 20)
    monitor.update(20)
    history = monitor.history()

    expected = probes.dynamics({"0": first, "20": agent}, rollout, labels).to_frame()
    found = history.select(measure="probe").to_frame().rename(columns={"value": "score"})
    columns = ["score", "low", "high", "shuffled", "observation"]
    pd.testing.assert_frame_equal(found[columns], expected[columns])
    assert found["untrained"].tolist() == pytest.approx(expected["untrained"].tolist(), abs=0.03)

    x, y = (a.run_with_cache(rollout.obs)[1]["1"].double() for a in (first, agent))
    x, y = x - x.mean(0), y - y.mean(0)
    biased = (x.T @ y).square().sum() / (x.T @ x).norm() / (y.T @ y).norm()
    drift = history.select(measure="drift").values[:, 0]
    assert_close(drift, torch.tensor([0, 1 - biased]), atol=0.04, rtol=0)
    assert drift[1] > 0.2


@given(st.sets(st.integers(0, 5)), st.sampled_from([(6,), (6, 2, 3)]), st.sampled_from([0.0, 1.0]))
def test_a_unit_is_dead_if_it_never_changes_and_dormant_if_it_is_small(stuck, shape, level):
    rows = torch.rand(40, *shape, generator=torch.Generator().manual_seed(0))
    rows[:, list(stuck)] = level
    steps = mechrl.Rollout.from_tensors({"site": rows}, episode=torch.arange(40))
    assert idle_units(steps, "site") == pytest.approx(
        (len(stuck) / 6, len(stuck) / 6 * (not level))
    )


def test_a_layer_that_dies_and_weights_that_diverge_do_not_stop_the_run():
    net = nn.Sequential(nn.Linear(20, 4), nn.ReLU(), nn.Linear(4, 2))
    monitor = Monitor(wrapped(net), concepts="obs[0]", every=1, **FEW)
    for step, units in enumerate([1, 4], start=1):
        net[0].bias.data[:units] = -100
        monitor.update(step)
    net[0].bias.data[0] = torch.nan
    with pytest.warns(UserWarning, match="skips step 3"):
        monitor.update(3)
    history = monitor.history()
    assert history.select(measure="dead").values.flatten().tolist() == [0, 0.25, 1]
    assert history.select(measure="drift").values.isnan().flatten().tolist() == [False, False, True]
    assert "NaN" in history.skipped["step 3"]


@pytest.mark.parametrize("seconds", [0.5, 30, 3000])
def test_the_monitor_keeps_to_its_share_of_the_clock(seconds, monkeypatch):
    """On a pretended clock, in which the check takes 0.02 s and each measurement 0.5 s."""
    clock = [0.0]

    def taking(cost, *_):
        clock[0] += cost

    monkeypatch.setattr(pacing, "perf_counter", lambda: clock[0])
    for job in ("_prepare", "_copy"):
        monkeypatch.setattr(Monitor, job, partial(taking, 0.5))
    measured = []
    monkeypatch.setattr(
        Monitor, "_measure", lambda _, step, agent: taking(0.5, measured.append(step))
    )
    monkeypatch.setattr("mechrl.training.monitor._writer", partial(taking, 0.02))
    monitor = Monitor(wrapped(bottleneck()), **FEW)
    for step in range(1, 3001):
        taking(seconds / 3000)
        monitor.update(step)
    assert monitor.seconds <= 0.05 * seconds
    assert measured == sorted(set(measured))
    if seconds == 3000:
        assert 50 < len(measured) < 200
        assert measured[1] < 30 < 2800 < measured[-1]
    if seconds == 0.5:  # Nothing was paid for, and a few stages wait.
        monitor._pacer.run(everything=True)
        assert measured == [0, 256, 512, 1024, 2048]


def test_each_teammate_has_its_own_curves_and_credit_follows_the_critic():
    actors = [nn.Sequential(nn.Linear(18, 8), nn.ReLU(), nn.Linear(8, 5)) for _ in range(3)]
    judge = nn.Sequential(nn.Linear(69, 8), nn.ReLU(), nn.Linear(8, 1))
    critic = teams.Q(judge, lambda obs, acts: judge(torch.cat([*obs.values(), *acts.values()], 1)))
    team = teams.wrap(actors, critic, env="mpe/simple_spread-v4")
    monitor = Monitor(team, concepts=["agent_1.x", "obs[0]"], steps=100, max_steps=20)
    with torch.no_grad():  # One actor changes, and the critic comes to heed one teammate's action.
        actors[2][0].bias[:4] = -100
        judge[0].weight[:, 59:] = 0
    monitor.update(1)
    history = monitor.history()
    last = history.to_frame().query("step == 1").set_index(["measure", "agent"]).sort_index()
    assert last.loc["credit_share", "value"].tolist() == pytest.approx([1, 0, 0], abs=1e-4)
    assert last.loc["credit_share", "untrained"].between(0.1, 0.6).all()
    assert last.loc["credit", "value"].abs().gt(1e-6).tolist() == [True, False, False]
    drift = last.loc["drift", "value"]
    assert drift["agent_2"] > 0.01 > 1e-6 > drift[["agent_0", "agent_1"]].abs().max()
    assert last.loc["dead", "value"]["agent_2"] >= 0.5
    assert set(last.loc["probe"].index) == {"agent_0", "agent_1", "agent_2", "critic"}
    assert "Teammates' credit" in history._repr_html_()
    findings = " ".join(map(str, mechrl.report.of_training(history).findings))
    assert "agent_0" in findings


def test_tensorboard_gets_each_value_and_control(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    net = bottleneck()
    monitor = Monitor(wrapped(net), concepts="obs[0]", every=5, tensorboard=tmp_path, **FEW)
    learn_first_entry(net, monitor, 10)
    log = EventAccumulator(str(tmp_path)).Reload()
    frame = monitor.history().select(measure="probe").to_frame()
    for column, group in {"value": "probe", "untrained": "probe_untrained"}.items():
        events = log.Scalars(f"{group}/obs[0]/1")
        assert [event.step for event in events] == [0, 5, 10]
        assert [event.value for event in events] == pytest.approx(frame[column].tolist(), abs=1e-6)
    assert {"drift/1", "dead/1", "probe_shuffled/obs[0]/1"} <= set(log.Tags()["scalars"])


def test_a_history_comes_back_whole_and_names_stay_text(history, tmp_path):
    for result in (history, history.select(concept=HOSTILE)):
        result.save(tmp_path / "run.safetensors")
        loaded = mechrl.load_result(tmp_path / "run.safetensors")
        pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
        assert_close(loaded.values, result.values, rtol=0, atol=0)
    history.save(tmp_path / "run.csv")
    assert ",=1" not in (tmp_path / "run.csv").read_text()
    page = mechrl.report.of_training(history).to_html()
    assert "<svg" in page
    assert "</script><b>" not in page
    assert "emerged" in page


def test_mistakes_are_refused_before_training_begins():
    agent, shared = wrapped(bottleneck()), Noise()
    rollout = mechrl.record(agent, steps=40, max_steps=5)
    cases = {
        "mechrl.wrap": lambda: Monitor(agent.module),
        "environments of its own": lambda: Monitor(agent, shared),
        "same environment twice": lambda: Monitor(agent, lambda: shared),
        "No concept is named 'obs0'": lambda: Monitor(agent, concepts=["obs0"]),
        "No site is named": lambda: Monitor(agent, sites="hidden"),
        "does not fit CartPole": lambda: Monitor(agent, "CartPole-v1"),
        "needs 4 episodes": lambda: Monitor(agent, steps=100),
        "4 episodes or more": lambda: Monitor(agent, rollout[:10]),
        "one row for each": lambda: Monitor(agent, rollout, concepts={"x": [1, 2]}),
        "needs an environment": lambda: Monitor(agent, rollout, concepts={"x": len}),
        "share of the time": lambda: Monitor(agent, overhead=0),
        "never falls": lambda: Monitor(agent, start=5).update(4),
    }
    for message, call in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_concept_that_cannot_be_probed_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="never changes"):
        history = Monitor(wrapped(bottleneck()), concepts={"one": lambda env: 1}, **FEW).history()
    assert list(history.skipped) == ["one"]
    assert "probe" not in set(history.to_frame()["measure"])
    assert "never changes" in mechrl.report.of_training(history).to_html()


@pytest.mark.device
def test_a_device_gives_the_cpus_history(device):
    net = bottleneck()

    def frame():
        history = Monitor(wrapped(net), concepts="obs[0]", steps=60, max_steps=10).history()
        return history.to_frame()[["value", "low", "observation"]]

    on_cpu = frame()
    net.to(device)
    pd.testing.assert_frame_equal(frame(), on_cpu, atol=1e-3)
