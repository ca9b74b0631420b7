"""World models as agents: a planted one with known answers, and the bundled one."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from torch import distributions as dist
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import mechrl
from mechrl import probes, training
from mechrl.zoo import fog
from mechrl.zoo.fog import train
from mechrl.zoo.fog.network import FogModel

HOSTILE = "=1+1</script><b>"


class Pushed(gym.Env):
    """A point that moves by its action. Its third entry is noise."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Box(-1, 3, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.left = self.np_random.normal(size=3).astype("f"), 10
        return self.at, {}

    def step(self, action):
        self.at = np.append(self.at[:2] + action, self.np_random.normal()).astype("f")
        self.left -= 1
        return self.at, float(action[0]), self.left == 0, False, {}


class Exact(nn.Module):
    """The action comes in between `before` and `after`."""

    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(3, 3, bias=False), nn.Identity()
        self.before.weight.data = torch.diag(torch.tensor([1.0, 1.0, 0.0]))

    def forward(self, obs, action):
        return self.after(self.before(obs) + functional.pad(action, (0, 1))), action[:, 0]


def planted(net=None, **options):
    usual = {"action_space": Pushed.action_space, "outputs": ("next", "reward"), "env": Pushed}
    return training.wrap_world_model(net or Exact(), torch.zeros(1, 3), **usual | options)


@pytest.fixture(scope="module")
def pushes():
    return mechrl.record(planted(name=HOSTILE), steps=400, sites=["before", "after"])


@pytest.fixture(scope="module")
def walks():
    return mechrl.record(mechrl.load("maze-world-model"), steps=64 * 40)


def test_each_row_holds_the_action_taken_on_its_observation(pushes):
    following = pushes.future(pushes.obs["observation"], 1)
    known = ~following[:, 0].isnan()
    assert_close(pushes.outputs.mean[known, :2], following[known, :2])
    assert_close(pushes.outputs.value, pushes.rewards.float())
    quartiles = pushes.actions.flatten().quantile(torch.tensor([0.25, 0.5, 0.75]))
    assert_close(quartiles, torch.tensor([0.0, 1.0, 2.0]), atol=0.2, rtol=0)


def test_the_lens_finds_the_next_state_where_the_action_comes_in(pushes):
    error = probes.tuned_lens(pushes).to_frame().set_index("site")["error"]
    assert error["after"] < 1e-6
    assert error["before"] == pytest.approx(2 / 3 * 16 / 12, rel=0.15)  # The action's variance.


def test_errors_are_those_worked_out_by_hand(pushes):
    edited = planted().edited(mechrl.Steer("after", torch.tensor([2.0, 0.0, 0.0])))
    errors = training.prediction_errors(edited, pushes)
    seen, following = pushes.obs["observation"], pushes.future(pushes.obs["observation"], 1)
    known = ~following[:, 0].isnan()
    intact = following[known, 2].double().square() / 3
    assert errors.arms == ["intact", "edited", "random, same size", "untrained", "no change"]
    assert_close(errors.values[:, 0], intact)
    assert_close(errors.values[:, 4], (following - seen)[known].double().square().mean(1))
    assert errors.difference("edited").mean == pytest.approx(4 / 3, abs=1e-4)
    assert errors.difference("random, same size").mean == pytest.approx(4 / 3, abs=0.15)
    part = training.prediction_errors(planted(), pushes[pushes.step == 3])
    assert_close(part.values[:, 0], intact[pushes.step[known] == 3])


def test_a_model_reads_any_policys_rollout_with_its_concepts(tmp_path):
    policy = mechrl.wrap(nn.Linear(4, 2), torch.zeros(1, 4), act="sample", env="CartPole-v1")
    played, net = mechrl.record(policy, steps=50, sites=[], path=tmp_path), nn.Linear(6, 8)
    model = training.wrap_world_model(
        net,
        played.obs,
        action_space=gym.spaces.Discrete(2),
        outputs="next_classes",
        step=lambda obs, action: net(torch.cat([obs, action], 1)).view(-1, 4, 2),
    )
    own = mechrl.replay(model, played[10:], sites=[])
    expected = net(torch.cat([played.obs, functional.one_hot(played.actions, 2)], 1))[10:]
    assert_close(own.outputs.logits.flatten(1), expected.detach())
    assert_close(own.concepts["pole_angle"], played.obs[10:, 2])
    with pytest.raises(ValueError, match="truth="):
        training.prediction_errors(model, played)
    errors = training.prediction_errors(model, played, truth=lambda obs: obs > 0)
    assert errors.difference("no change").mean < -0.2


class Sampling(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.prior, self.latent = draw, nn.Linear(5, 3), nn.Identity()

    def forward(self, obs, action):
        return self.latent(self.draw(self.prior(torch.cat([obs, action], 1)))), action[:, 0]


def one_hot(x):
    return functional.one_hot(x.argmax(1), 3).float()


DRAWS = {
    "normal": (lambda x: dist.Independent(dist.Normal(x, 2.0), 1).rsample(), torch.clone),
    "normal, no gradient": (lambda x: dist.Normal(x, 2.0).sample(), torch.clone),
    "by hand": (lambda x: x + 2 * torch.randn_like(x), torch.clone),
    "classes": (lambda x: dist.OneHotCategoricalStraightThrough(logits=x).rsample(), one_hot),
    "gumbel": (lambda x: functional.gumbel_softmax(x, hard=True), one_hot),
    "relaxed": (
        lambda x: dist.RelaxedOneHotCategorical(torch.tensor(0.5), logits=x).rsample(),
        lambda x: (2 * x).softmax(1),
    ),
    "bits": (lambda x: dist.Bernoulli(logits=x).sample(), lambda x: (x > 0).float()),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_sampled_latent_is_refused_or_taken_at_its_mode(name, pushes):
    torch.manual_seed(0)
    draw, mode = DRAWS[name]
    net, before = Sampling(draw), torch.get_rng_state()
    with pytest.raises(ValueError, match="take_mode=True"):
        planted(net)
    found = planted(net, take_mode=True)(pushes.obs).mean
    assert_close(found, mode(net.prior(torch.cat([*pushes.obs.values()], 1))))
    assert torch.equal(before, torch.get_rng_state())


def test_an_edit_still_adds_noise_to_a_model_at_its_mode(pushes):
    model = planted(Sampling(DRAWS["normal"][0]), take_mode=True)
    noisy = model.edited(mechrl.Edit("latent", lambda x: x + torch.randn_like(x)))
    assert (noisy(pushes.obs).mean - model(pushes.obs).mean).std() == pytest.approx(1, abs=0.15)


def test_an_encoder_that_gives_the_truth_runs_in_eval_mode(pushes):
    net = Exact()
    net.before = nn.Sequential(net.before, nn.BatchNorm1d(3), nn.Dropout())
    errors = training.prediction_errors(planted(net), pushes, truth=net.before)
    assert errors.values[:, 0].max() < 1e-6
    assert net.before.training
    assert net.before[1].num_batches_tracked == 0


def test_errors_come_back_whole_and_names_stay_text(pushes, tmp_path):
    errors = training.prediction_errors(pushes.agent, pushes)
    errors.save(tmp_path / "errors.safetensors")
    loaded = mechrl.load_result(tmp_path / "errors.safetensors")
    pd.testing.assert_frame_equal(loaded.to_frame(), errors.to_frame())
    assert "<b>" not in loaded._repr_html_()


def test_mistakes_name_their_remedy(pushes):
    blown_up = planted().edited(mechrl.Edit("after", lambda x: x / 0))
    cases = {
        "exactly one of": lambda: planted(outputs="reward"),
        "No output of a world model": lambda: planted(outputs=("next", "value")),
        "returns 2 item": lambda: planted(outputs="next"),
        "action_space=": lambda: planted(action_space=2),
        "prediction_errors": lambda: mechrl.evaluate(planted()),
        "mechrl.evaluate": lambda: training.prediction_errors(fog.wanderer(), pushes),
        "followed by another": lambda: training.prediction_errors(planted(), pushes[9:10]),
        "NaN": lambda: training.prediction_errors(blown_up, pushes),
        "not from the world model's": lambda: mechrl.replay(
            planted(), mechrl.record(fog.wanderer(), steps=4, sites=[])
        ),
    }
    for message, call in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_the_bundled_models_memory_holds_its_position_in_unseen_mazes(walks):
    assert walks.settings["env"] == "mechrl/Fog-v0"
    frame = probes.fit(walks, ["mouse_x", "mouse_y"], "memory").to_frame()
    assert frame["learned"].all()
    assert (frame["low"] > 0.9).all()
    assert (frame[["untrained", "observation", "shuffled"]] < 0.7).all(axis=None)


def test_the_bundled_model_predicts_well_and_needs_its_position_to(walks):
    eraser = probes.leace(walks, "memory", ["mouse_x", "mouse_y"])
    errors = training.prediction_errors(walks.agent.edited(probes.Erase(eraser)), walks)
    assert errors.values[:, 0].mean() < 0.02
    assert errors.difference("no change").low > 0.2
    assert errors.difference("edited", "random, same size").low > 0.01


def test_the_training_scripts_walks_and_loss_are_the_environments_and_the_models():
    env = fog.env(unseen=False)()
    env.reset(seed=0)
    layout = env.unwrapped.layout
    maze = torch.from_numpy(layout.observe()[:1])
    views, actions = train.walks(maze, torch.Generator().manual_seed(0))
    model, state, losses = fog.wrap(FogModel()), None, []
    for step, action in enumerate(actions):
        output = model({"observation": views[step], "action": action}, state)
        seen, state = torch.from_numpy(env.step(int(action.argmax()))[0]), output.state
        assert_close(seen, views[step + 1, 0])
        losses.append(functional.cross_entropy(output.logits.view(9, 2), seen.flatten().long()))
    assert_close(train.prediction_loss(model.module, views, actions), torch.stack(losses).mean())


@pytest.mark.device
def test_a_device_gives_the_cpus_errors(device, pushes):
    def errors(place):
        model = planted(Exact().to(place)).edited(mechrl.Ablate("before"))
        return training.prediction_errors(model, pushes[:30]).values[:, [0, 1, 2, 4]]

    assert_close(errors(device), errors("cpu"), atol=1e-4, rtol=1e-4)
