import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import patching
from mechrl.core.actions import ILLEGAL
from mechrl.patching.students import TreeLearner, TreePolicy, stakes
from tests import test_results as contract
from tests.support.data import noise
from tests.support.environments import Countdown
from tests.support.networks import RECURRENT
from tests.support.planted import pointer_agent

quick = partial(patching.distil, rounds=2, steps=300, episodes=6)


def tag_reader(outputs="logits"):
    """In Countdown, it takes action 1 where the tag is above a half."""
    net = nn.Linear(4, 2)
    net.weight.data = torch.tensor([[0.0, 0, 0, 0], [0, 0, 20, 0]])
    net.bias.data = torch.tensor([10.0, 0])
    return mechrl.wrap(net, noise(1, 4), outputs=outputs, env=Countdown)


def test_a_tree_module_predicts_as_scikit_learn_does():
    x, fresh = noise(200, 5), noise(500, 5, seed=1)
    labels = (x[:, :2] > 0).sum(1) * 2  # Actions 1 and 3 never occur.
    classifier = DecisionTreeClassifier(random_state=0).fit(x, labels)
    fresh[0, classifier.tree_.feature[0]] = classifier.tree_.threshold[0]
    found = TreePolicy(classifier, [5])(fresh).argmax(1)
    assert found.tolist() == classifier.predict(fresh).tolist()
    regressor = DecisionTreeRegressor(max_depth=4, random_state=0).fit(x, x[:, :2])
    assert_close(TreePolicy(regressor, [2])(fresh), torch.tensor(regressor.predict(fresh)).float())


def test_a_tree_recovers_a_planted_rule():
    template = DecisionTreeClassifier(max_leaf_nodes=2)
    student, result = quick(tag_reader(), template)
    nodes = student.module.estimator.tree_
    assert (nodes.feature[0], nodes.threshold[0]) == (2, pytest.approx(0.5, abs=0.03))
    assert "tag <= 0." in student.module.rules(["step", "length", "tag", "last"])
    assert result.size == {"leaves": 2, "depth": 1}
    assert not hasattr(template, "tree_")


def test_a_tree_prefers_the_few_states_with_much_at_stake():
    obs = torch.zeros(10, 4)
    q = torch.tensor([[0.1, 0.0]] * 9 + [[0.0, 5.0]])
    learner = TreeLearner(tag_reader("q"), DecisionTreeClassifier(), 0)
    student = learner.fit(mechrl.Inputs(obs), mechrl.Output(q=q, action=q.argmax(1)))
    assert student(obs[:1]).action.item() == 1
    assert stakes(torch.tensor([[3.0, ILLEGAL, 1.0]])).item() == 2


@pytest.mark.parametrize("outputs", ["logits", "q"])
def test_a_network_learns_on_a_copy_and_the_random_state_is_left(outputs):
    teacher, net = tag_reader(outputs), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))
    weights, random_state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    student, result = quick(teacher, net, learning_rate=0.05, episodes=30)
    assert result.agreement.mean > 0.85
    assert_close(net.state_dict(), weights, rtol=0, atol=0)
    assert torch.equal(random_state, torch.get_rng_state())
    assert_close(result.values, mechrl.compare(teacher, student, episodes=30).values)


@pytest.mark.parametrize("kind", ["network", "tree"])
def test_continuous_actions_are_learned(kind):
    student = nn.Linear(8, 1) if kind == "network" else DecisionTreeRegressor(max_depth=6)
    result = quick(pointer_agent(), student, learning_rate=0.02, epochs=10)[1]
    assert result.agreement.mean > 0.8
    assert result.matches[..., 1].sum() < 0.25 * 120


def test_agreement_with_a_recurrent_teacher_equals_a_replay_of_the_students_episodes():
    teacher = mechrl.load("memory-gru")
    student, result = quick(teacher, DecisionTreeClassifier(), episodes=20)
    steps = int(result.comparison.second.lengths.sum())
    played = mechrl.record(student, steps=steps, sites=[])
    wanted = mechrl.replay(teacher, played, sites=[]).outputs.logits.argmax(1)
    assert result.agreement.mean == pytest.approx((wanted == played.actions).double().mean())
    assert result.comparison.estimate.high < 0  # No policy without memory can do this task.


def test_later_rounds_learn_from_the_students_states_and_none_from_held_out_seeds(monkeypatch):
    seeds, lessons, fit = [], [], TreeLearner.fit
    monkeypatch.setattr(TreeLearner, "fit", lambda *args: lessons.append(args[1:]) or fit(*args))

    class Watched(Countdown):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    teacher, stump = tag_reader(), DecisionTreeClassifier(min_samples_split=10_000)
    mechrl.evaluate(teacher, Watched, episodes=6)
    held_out = seeds.copy()
    seeds.clear()
    quick(teacher, stump, Watched)
    assert seeds[-12:] == held_out * 2
    assert not set(held_out) & set(seeds[:-12])
    states, wanted = lessons[1]
    # Entry 3 is the last action. The teacher played the first round, and a constant the second.
    assert [len(obs[obs[:, 0] > 0, 3].unique()) for obs in states.obs.split(300)] == [2, 1]
    assert_close(wanted.action, (states.obs[:, 2] > 0.5).long())


def test_cartpole_fits_in_a_small_tree(agents):
    teacher = mechrl.load(agents / "sb3-ppo-CartPole-v1" / "CartPole-v1.zip", env="CartPole-v1")
    student = DecisionTreeClassifier(max_leaf_nodes=16)
    result = patching.distil(teacher, student, rounds=3, steps=1000, episodes=8, max_steps=200)[1]
    assert result.comparison.second.estimate.mean > 190


def test_a_student_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"of shape \(2,\) for each row"):
        quick(tag_reader(), nn.Linear(4, 3))
    with pytest.raises(TypeError, match="DecisionTreeClassifier, but got DecisionTreeRegressor"):
        quick(tag_reader(), DecisionTreeRegressor())


def test_importing_the_methods_leaves_the_slow_libraries_alone():
    code = "import sys, mechrl.patching; print({'sklearn', 'pandas', 'altair'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("name", ["trace", "decomposition", "distillation"])
def test_a_result_keeps_the_contract(name, tmp_path, monkeypatch):
    net, site = nn.ModuleDict({contract.HOSTILE: RECURRENT["gru_cell"]()}), contract.HOSTILE + ".fc"
    agent = mechrl.wrap(
        net,
        noise(1, 4),
        step=net[contract.HOSTILE],
        outputs=("logits", "value", "state"),
        state=torch.zeros(6),
        env=Countdown,
        name=contract.HOSTILE,
    )
    rollout = mechrl.record(agent, steps=100)
    pairs = patching.episodes_by_concept(rollout, "obs[2]", steps=3)
    make = {
        "trace": lambda: patching.trace(agent, *pairs, site, target=mechrl.targets.value),
        "decomposition": lambda: patching.decompose(agent, rollout, site),
        "distillation": lambda: quick(agent, DecisionTreeClassifier(), rounds=1)[1],
    }
    monkeypatch.setitem(contract.RESULTS, name, make[name]())
    contract.test_a_result_comes_back_whole_from_its_file(name, tmp_path)
    contract.test_a_users_names_stay_text_in_pages_and_spreadsheets(name, tmp_path)
