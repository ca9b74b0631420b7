import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from mechrl import selftalk
from mechrl.core import tree
from mechrl.selftalk import SelfTalk, Variant, Vocabulary
from tests.selftalk.support import DOORS, Cue, lstm_talk, noise

STEPS, BATCH = 7, 3


def after_rollback(talk, run, first, step, row, horizon):
    """One rollback, played a step at a time until its episode ends."""
    state = talk.initial_state(1)
    state["message"] = run.output.state["message"][step - 1, [row]]
    for now in range(step, min(step + horizon, STEPS)):
        if first[now, row]:
            return
        output = talk(run.obs[now, [row]], state)
        state = output.state
        yield now, output


def assert_same_with_gradients(ours, expected, talk):
    assert_close(ours, expected)
    weights = list(talk.policy.parameters())
    options = {"retain_graph": True, "allow_unused": True, "materialize_grads": True}
    assert_close(*(torch.autograd.grad(loss, weights, **options) for loss in (ours, expected)))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("hear", ["state", "obs"])
def test_the_losses_match_their_formulas_written_as_loops(hear, seed):
    talk = lstm_talk(hear=hear, seed=seed).double()
    first = noise(STEPS, BATCH, seed=seed + 1) > 1
    first[0] = True
    run = selftalk.unroll(talk, noise(STEPS, BATCH, 3, seed=seed).double(), first=first)
    at = noise(STEPS, BATCH, seed=seed + 2) > 0
    errors, divergences = [], []
    for step, row in (at & ~first).nonzero().tolist():
        divergences.append(0)
        for now, output in after_rollback(talk, run, first, step, row, horizon=3):
            true = run.output.logits[now, row].detach().softmax(0)
            terms = true * (true.log() - output.logits[0].log_softmax(0))
            divergences[-1] += 0.5 ** (now - step) * terms.sum()
            if now == step:
                memory = torch.cat([leaf[now, row].detach() for leaf in run.memory])
                errors.append((torch.cat(output.state["memory"], 1)[0] - memory).square().mean())
    rebuilt = selftalk.reconstruction_loss(talk, run, at)
    distilled = selftalk.distillation_loss(talk, run, at, horizon=3, discount=0.5)
    assert_same_with_gradients(rebuilt, torch.stack(errors).mean(), talk)
    assert_same_with_gradients(distilled, torch.stack(divergences).mean(), talk)


class Gaussian(nn.Module):
    """Its mean is its memory: the observation, plus `keeps` of the memory before."""

    def __init__(self, keeps):
        super().__init__()
        self.keeps = keeps

    def forward(self, obs, memory):
        memory = obs + self.keeps * memory
        return memory, torch.full_like(memory, 2.0), memory


@pytest.mark.parametrize("keeps", [0.0, 0.5])
def test_a_rollback_costs_exactly_what_the_memory_held(keeps):
    outputs = ("mean", "std", "state")
    talk = SelfTalk(Gaussian(keeps), Vocabulary(door=DOORS), state=torch.zeros(3), outputs=outputs)
    run = selftalk.unroll(talk, torch.ones(2, 4, 3))
    assert selftalk.reconstruction_loss(talk, run).item() == pytest.approx(keeps**2)
    assert selftalk.distillation_loss(talk, run).item() == pytest.approx(3 * keeps**2 / 8)
    never = torch.zeros(2, 4)
    assert selftalk.reconstruction_loss(talk, run, never) == 0
    assert selftalk.distillation_loss(talk, run, never) == 0


@pytest.mark.parametrize("shape", [(3,), (1, 3)])
def test_distillation_takes_one_std_for_every_row(shape):
    class Shared(Gaussian):
        def forward(self, obs, memory):
            mean, _, memory = super().forward(obs, memory)
            return mean, torch.tensor([0.5, 1, 2]).view(shape), memory

    outputs = ("mean", "std", "state")
    talk = SelfTalk(Shared(1.0), Vocabulary(door=DOORS), state=torch.zeros(3), outputs=outputs)
    run = selftalk.unroll(talk, torch.ones(2, 4, 3))
    assert selftalk.distillation_loss(talk, run).item() == pytest.approx((4 + 1 + 1 / 4) / 2)


def test_grounding_is_the_cross_entropy_over_the_labelled_steps():
    talk = lstm_talk()
    run = selftalk.unroll(talk, noise(2, 2, 3))
    logits = talk.decoder.slots[0](torch.cat(run.memory, -1))
    loss = selftalk.grounding_loss(talk, run, {"door": torch.tensor([[2, math.nan], [0, -1]])})
    assert_same_with_gradients(
        loss, functional.cross_entropy(logits[:, 0], torch.tensor([2, 0])), talk
    )
    assert selftalk.grounding_loss(talk, run, {"door": torch.full((2, 2), -1)}) == 0


@pytest.mark.parametrize(
    ("labels", "complaint"),
    [
        ({"doors": torch.zeros(2, 4)}, "No label is named 'door'"),
        ({"door": torch.zeros(4, 2)}, r"needs the shape \(2, 4\)"),
        ({"door": torch.full((2, 4), 3)}, "from 0 to 2"),
        ({"door": torch.full((2, 4), 0.5)}, "from 0 to 2"),
        ({"door": [["a"] * 4] * 2}, "from 0 to 2"),
    ],
)
def test_bad_labels_are_refused(labels, complaint):
    talk = lstm_talk()
    with pytest.raises(ValueError, match=complaint):
        selftalk.grounding_loss(talk, selftalk.unroll(talk, noise(2, 4, 3)), labels)


def test_a_variant_must_fit_its_module_and_only_rl_rolls_back_in_play():
    for name, hear in (("decoder", "state"), ("pd", None)):
        talk = lstm_talk(hear=hear)
        run = selftalk.unroll(talk, noise(2, 4, 3))
        with pytest.raises(ValueError, match="needs SelfTalk"):
            Variant(name).loss(talk, run, {"door": torch.zeros(2, 4)})
    before = torch.get_rng_state()
    assert Variant("rl", rate=0.2).rollbacks(5000).float().mean() == pytest.approx(0.2, abs=0.02)
    assert not any(Variant(name).rollbacks(500).any() for name in ("rerouted", "mr", "pd"))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("name", ["decoder", "rl", "mr", "pd"])
def test_each_variant_teaches_an_lstm_to_obey_and_the_plain_decoder_does_not(name):
    talk = lstm_talk(hear=None if name == "decoder" else "state", fresh=True)
    variant = Variant(name, rate=None if name == "decoder" else 0.5)
    optimiser = torch.optim.Adam(talk.parameters(), 0.03)
    doors = torch.arange(3).repeat(8)
    obs = torch.stack([torch.eye(3)[doors], torch.zeros(24, 3)])
    for _ in range(120):
        run = selftalk.unroll(talk, obs, rollbacks=variant.rollbacks(2, 24))
        expected_reward = run.output.logits[1].softmax(1)[range(24), doors].mean()
        optimiser.zero_grad()
        (variant.loss(talk, run, {"door": doors.expand(2, -1)}) - expected_reward).backward()
        optimiser.step()
    result = selftalk.faithfulness(talk.wrap(obs[0]), Cue, 60)
    assert result.correctness == result.correlational == 1
    assert result.gain().mean == 0 if name == "decoder" else result.causal == 1


@pytest.mark.device
def test_losses_and_measures_agree_across_devices(device):
    def on(place):
        talk = lstm_talk(Vocabulary(door=DOORS)).to(place)
        first, labels = noise(4, 3) > 1, {"door": torch.ones(4, 3)}
        run = selftalk.unroll(talk, noise(4, 3, 3).to(place), first=first, rollbacks=first.flip(0))
        losses = [Variant(name, rate=0.5).loss(talk, run, labels) for name in ("mr", "pd")]
        agent = talk.wrap(torch.zeros(1, 3), env=Cue)
        told = agent.edited(selftalk.Inject("b"))(torch.ones(1, 3)).logits
        result = selftalk.faithfulness(agent, episodes=6)
        assert len(result.to_frame()) == 4
        return tree.map_leaves(lambda x: x.detach().cpu(), [*losses, told, result.tallies])

    assert_close(on(device), on("cpu"), atol=1e-4, rtol=1e-4)
