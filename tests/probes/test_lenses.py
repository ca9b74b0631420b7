import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import Output, probes
from mechrl.core.actions import ILLEGAL
from tests.support.data import noise, rollout_of, walks
from tests.support.dt import load_dt
from tests.support.networks import Cnn, Mlp, agent_of


def played(agent, obs):
    return mechrl.replay(agent, rollout_of({"x": obs}, obs=obs), progress=False)


def kl(real, guess):
    laws = (torch.distributions.Categorical(logits=x.double()) for x in (real, guess))
    return torch.distributions.kl_divergence(*laws).mean().item()


def table(result):
    return result.to_frame().set_index("site")


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = Mlp(), Mlp()

    def forward(self, x):
        return self.actor(x)[0], self.critic(x)[1]


def test_the_head_lens_is_the_actor_applied_to_a_layer_and_never_the_critics():
    net, obs = TwoTowers(), noise(200, 4)
    lens = probes.head_lens(played(agent_of(net), obs))
    early = net.actor.actor(net.actor.act1(net.actor.fc1(obs)))
    real = net(obs)[0]
    assert lens.settings["into"] == "actor.act2"
    assert lens.values.tolist() == pytest.approx([kl(real, early), 0], abs=1e-7)
    same = (early.argmax(1) == real.argmax(1)).double().mean().item()
    assert table(lens).agreement["actor.act1"] == pytest.approx(same)
    assert lens.skipped == dict.fromkeys(
        ["critic.act1", "critic.act2"], "the policy does not read it"
    )


def test_a_transformers_final_norm_still_applies(agents):

    agent = load_dt(agents)
    rollout = mechrl.record(agent, steps=40, max_steps=8, progress=False)
    stream, net = rollout["blocks.0.hook_resid_post"][:, -1], agent.module
    expected = kl(rollout.outputs.logits, net.action_predictor(net.transformer.ln_final(stream)))
    without_norm = kl(rollout.outputs.logits, net.action_predictor(stream))
    assert expected != pytest.approx(without_norm, rel=0.01)
    assert probes.head_lens(rollout).values.tolist() == pytest.approx([expected, 0], abs=1e-4)


def test_the_head_lens_says_why_it_cannot_read_a_site():
    rollout = played(agent_of(Cnn()), noise(40, 2, 16, 16))
    assert "its shape is (5, 16, 16)" in probes.head_lens(rollout).skipped["relu@0"]
    with pytest.raises(ValueError, match=r"head reads \(7,\).*Use tuned_lens"):
        probes.head_lens(rollout, "conv1")
    with pytest.raises(ValueError, match=r"'critic\.act2' does not"):
        probes.head_lens(played(agent_of(TwoTowers()), noise(40, 4)), into="critic.act2")


def test_the_tuned_lens_finds_the_depth_at_which_a_product_is_formed():
    x = noise(1500, 2)
    product = x.prod(1, keepdim=True)
    sites = {"early": x, "late": torch.cat([product, x], 1), "walk": walks(10, 150, 40, seed=1)}
    policy = Output(logits=product * torch.tensor([8.0, -8.0]))
    found = table(probes.tuned_lens(rollout_of(sites, obs=x), policy=policy))
    assert found.explained["late"] > 0.999
    assert found.agreement["late"] > 0.99
    assert (found.explained[["early", "walk", "observation"]] < 0.02).all()
    probs = policy.logits.softmax(1)
    assert found.error["constant"] == pytest.approx(
        kl(policy.logits, probs.mean(0).log()), rel=0.01
    )


def test_the_tuned_lens_minimises_kl_as_scikit_learn_does():
    x = noise(3000, 4)
    logits = (x @ noise(4, 3, seed=1)) ** 3 / 4
    weights = logits.softmax(1).T.flatten()
    peer = LogisticRegression(C=1e4).fit(x.repeat(3, 1), torch.arange(9000) // 3000, weights)
    best = kl(logits, torch.tensor(peer.decision_function(x)))
    lens = probes.tuned_lens(rollout_of(x), policy=Output(logits=logits))
    assert best < lens.values.item() < 1.05 * best


@pytest.mark.parametrize("output", ["logits", "q"])
def test_illegal_actions_are_neither_fitted_nor_scored(output):
    x = noise(600, 3)
    illegal = torch.nn.functional.one_hot(torch.arange(600) % 4).bool()
    scores = (x @ noise(3, 4, seed=1)).masked_fill(illegal, ILLEGAL)
    found = table(probes.tuned_lens(rollout_of(x), policy=Output(**{output: scores})))
    assert found.explained["site"] > 0.999
    assert found.agreement["site"] > 0.98
    assert 0.1 < found.error["constant"] < 10


def test_continuous_actions_are_scored_by_squared_error():
    x, unseen = noise(2000, 3), 0.5 * noise(2000, 2, seed=2)
    found = table(probes.tuned_lens(rollout_of(x), policy=Output(mean=x[:, :2] + unseen)))
    assert found.error["site"] == pytest.approx(unseen.square().mean().item(), rel=0.02)
    assert found.agreement.isna().all()


def test_a_deterministic_actor_is_read_before_its_squashing():
    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2), nn.Tanh())
    rollout = played(mechrl.wrap(net, noise(1, 4), outputs="action"), noise(200, 4))
    assert probes.head_lens(rollout).settings["into"] == "1"
    assert_close(probes.tuned_lens(rollout, "3").values.item(), 0.0)


def test_states_that_recur_in_other_episodes_are_counted():
    x = noise(200, 6)
    sites = {"fresh": x, "half": torch.where(torch.arange(200)[:, None] % 2 == 0, x, x[0])}
    sites["stuck"] = x[::20].repeat_interleave(20, dim=0)
    found = probes.tuned_lens(rollout_of(sites), policy=Output(mean=x[:, :1])).repeated
    assert found == {"fresh": 0, "half": 101 / 200, "stuck": 0}


def test_one_episode_is_refused():
    with pytest.raises(ValueError, match="held-out episodes"):
        probes.tuned_lens(rollout_of(noise(20, 2), 1), policy=Output(logits=noise(20, 2)))


class Dueling(nn.Module):
    def __init__(self):
        super().__init__()
        self.gaps, self.level = Mlp(), Mlp()

    def forward(self, x):
        gaps = self.gaps(x)[0]
        return 100 * self.level(x)[1].view(-1, 1) + gaps - gaps.mean(1, keepdim=True)


def test_a_site_that_holds_only_the_level_of_the_q_values_explains_nothing():
    level, gap = 10 * noise(500, 1), noise(500, 1, seed=1)
    policy = Output(q=level + gap * torch.tensor([1.0, -1.0]))
    found = table(probes.tuned_lens(rollout_of({"level": level, "gap": gap}), policy=policy))
    assert found.explained["level"] < 0.02
    assert found.explained["gap"] > 0.999
    assert found.error["constant"] == pytest.approx(gap.var().item(), rel=0.02)


def test_the_head_lens_passes_over_a_dueling_networks_value_stream():
    lens = probes.head_lens(played(mechrl.wrap(Dueling(), noise(1, 4), outputs="q"), noise(99, 4)))
    assert lens.settings["into"] == "gaps.act2"
    assert set(lens.skipped) == {"level.act1", "level.act2"}


def test_a_head_that_clips_is_read_in_full_from_its_own_input():
    x = noise(600, 3)
    policy = Output(mean=(3 * x[:, :2]).clamp(-2, 2))
    found = table(probes.tuned_lens(rollout_of({"own": x, "other": x[:, 2:]}), policy=policy))
    assert found.explained["own"] > 0.999
    assert found.explained["other"] < 0.02


def test_an_error_that_one_episode_dominates_has_an_interval_that_leans_upward():
    x = noise(600, 1)
    missed = noise(600, 1, seed=1) * torch.where(torch.arange(600) < 60, 0.5, 0.05)[:, None]
    row = table(probes.tuned_lens(rollout_of(x), policy=Output(mean=x + missed))).loc["site"]
    assert row.error_low * row.error_high == pytest.approx(row.error**2)
    assert row.error_high > 5 * row.error
    assert row.explained - row.explained_low > 4 * (row.explained_high - row.explained) > 0


def test_neither_a_lens_nor_the_constant_has_seen_the_episode_that_scores_it():
    logits = noise(80, 2) + torch.tensor([[2.0, 0.0], [0.0, 2.0]]).repeat_interleave(40, dim=0)
    lens = probes.tuned_lens(rollout_of(noise(80, 90, seed=1), 2), policy=Output(logits=logits))
    first, second = logits.split(40)
    swapped = [
        kl(own, other.softmax(1).mean(0).log()) for own, other in [(first, second), (second, first)]
    ]
    assert table(lens).error["constant"] == pytest.approx(sum(swapped) / 2)
    assert table(lens).explained["site"] < 0.1
