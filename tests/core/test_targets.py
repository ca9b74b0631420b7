import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

import mechrl
from mechrl import targets
from tests.support.networks import Cnn, agent_of, observations


@pytest.fixture
def run():
    agent = agent_of(Cnn())
    inputs = agent.inputs(observations(agent.module, 6))
    edited, _ = agent.edited(mechrl.Steer("fc", torch.randn(7))).run_with_cache(inputs)
    return agent(inputs), edited, agent.context(inputs)


def test_policy_targets_equal_torchs_distributions(run):
    plain, edited, context = run
    before, after = Categorical(logits=plain.logits), Categorical(logits=edited.logits)
    assert_close(targets.kl(edited, context), kl_divergence(before, after))
    assert_close(targets.entropy(edited), after.entropy())
    assert_close(targets.chosen_action(edited, context), after.log_prob(plain.action))
    other = mechrl.Output(logits=plain.logits.roll(1, 1), action=(plain.action + 1) % 3)
    gap = after.log_prob(other.action) - after.log_prob(plain.action)
    assert_close(targets.toward(other)(edited, context), gap)


def test_the_logit_gap_keeps_the_unedited_pair_of_actions(run):
    plain, edited, context = run
    order = plain.logits.argsort(descending=True)
    ranked = edited.logits.gather(1, order)
    assert_close(targets.logit_gap(edited, context), ranked[:, 0] - ranked[:, 1])


def test_site_targets_read_the_cache(run):
    _, edited, _ = run
    assert_close(targets.unit("conv2", 3)(edited), edited.cache["conv2"][:, 3].mean((1, 2)))
    along = mechrl.Direction.along("fc", 5 * torch.eye(7)[2])
    assert_close(targets.direction(along)(edited), edited.cache["fc"][:, 2])


def test_a_target_that_the_agent_cannot_give_says_so(run):
    plain, _, context = run
    with pytest.raises(ValueError, match="needs Q-values"):
        targets.q(0)(plain)
    with pytest.raises(ValueError, match=r"one number per row, shape \(6,\)"):
        targets.checked(lambda output: output.logits)(plain, context)
