import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mechrl
from mechrl import selftalk
from mechrl.selftalk import Inject, SelfTalk, Vocabulary
from tests.selftalk.support import DOORS, Cue, Lstm, lstm_talk, noise

SENTENCE = Vocabulary("{size} (door) {door}.", door=DOORS, size=["a.", "a. or b*"])


def test_every_sentence_survives_the_trip_through_a_tensor():
    for size, door in itertools.product(*SENTENCE.slots.values()):
        text = f"{size} (door) {door}."
        message = SENTENCE.encode(SENTENCE.parse(text))
        assert message.sum() == 2
        assert SENTENCE.read(message) == [text]
    assert SENTENCE.encode(SENTENCE.parse({"door": 1})).tolist() == [0, 0, 0, 1, 0]
    assert SENTENCE.read(torch.zeros(1, 5)) == [""]


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: Vocabulary(DOORS), "Name each slot"),
        (lambda: Vocabulary(door="abc"), "two or more different words"),
        (lambda: Vocabulary(door=["a", "a"]), "two or more different words"),
        (lambda: Vocabulary("{door} {room}", door=DOORS), "each of the slots"),
        (lambda: SENTENCE.parse("a. (door) d."), "cannot say"),
        (lambda: SENTENCE.parse({"dor": "a"}), "Did you mean 'door'"),
        (lambda: SENTENCE.parse({"door": 3}), "Available: a, b, c"),
        (lambda: SelfTalk(Lstm(), SENTENCE, state=None), "recurrent policy"),
        (lambda: SelfTalk(Lstm(), DOORS, state=torch.zeros(8)), "Expected a Vocabulary"),
        (lambda: lstm_talk()(torch.zeros(1, 3), torch.zeros(1, 8)), "initial_state"),
        (lambda: lstm_talk(hear="obs").wrap(torch.zeros(1, 3, 2)), "use hear='state'"),
        (lambda: mechrl.load("gridworld").edited(Inject("a")), "not an agent with a message"),
        (lambda: selftalk.unroll(lstm_talk(), noise(4, 2, 3), first=noise(2, 4)), r"\(4, 2\)"),
    ],
)
def test_bad_input_names_its_cause(call, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        call()


@pytest.mark.parametrize("hear", ["state", None])
def test_a_new_channel_leaves_the_policy_playing_as_it_did(hear):
    talk, obs = lstm_talk(hear=hear, fresh=True), noise(6, 4, 3)
    run, state = selftalk.unroll(talk, obs.double().numpy()), None
    for step, seen in enumerate(obs):
        logits, _, state = talk.policy(seen, state)
        assert torch.equal(run.output.logits[step], logits)


@pytest.mark.parametrize("batch", [2, 5])
def test_a_stacked_lstm_keeps_its_layers_ahead_of_the_batch(batch):
    class Stacked(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 4, num_layers=2)

        def forward(self, obs, memory):
            outputs, memory = self.lstm(obs[None], memory)
            return outputs[0], memory

    options = {"state": (torch.zeros(2, 4),) * 2, "outputs": ("logits", "state"), "batch_axis": 1}
    talk, obs = SelfTalk(Stacked(), Vocabulary(door=DOORS), **options), noise(4, batch, 3)
    run, agent = selftalk.unroll(talk, obs), talk.wrap(obs[0])
    assert_close(run.output.logits, talk.policy.lstm(obs)[0])
    assert_close(agent(obs[1], agent(obs[0]).state).logits, run.output.logits[1])
    assert selftalk.distillation_loss(talk, run) > 0


def test_a_step_follows_the_papers_formula():
    talk, obs = lstm_talk(hear="obs"), noise(5, 6, 3)
    run, memory, message = selftalk.unroll(talk, obs), None, torch.zeros(6, 3)
    for step, seen in enumerate(obs):
        assert torch.equal(run.heard[step], message)
        logits, _, memory = talk.policy(torch.cat([seen, message], 1), memory)
        message = torch.eye(3)[talk.decoder.slots[0](torch.cat(memory, 1)).argmax(1)]
        assert_close(run.output.logits[step], logits)
    assert len(run.heard[1:].argmax(-1).unique()) > 1


def test_a_sentences_later_words_follow_its_earlier_ones():
    """With nothing to go on, each slot's likeliest word alone would give the false "a b"."""
    talk = lstm_talk(Vocabulary(first=DOORS, second=DOORS), fresh=True)
    pairs = torch.tensor([[0, 0]] * 4 + [[1, 1]] * 3 + [[2, 1]] * 3)[None]
    optimiser = torch.optim.Adam(talk.decoder.parameters(), 0.05)
    for _ in range(60):
        run = selftalk.unroll(talk, torch.zeros(1, 10, 3))
        labels = {"first": pairs[..., 0], "second": pairs[..., 1]}
        optimiser.zero_grad()
        selftalk.grounding_loss(talk, run, labels).backward()
        optimiser.step()
    assert set(talk.vocabulary.read(run.output.state["message"])) == {"a a"}


def test_reward_cannot_change_what_a_word_means():
    talk = lstm_talk()
    selftalk.unroll(talk, noise(5, 4, 3)).output.logits.sum().backward()
    assert all(weight.grad is None for weight in talk.decoder.parameters())
    assert talk.embedding.grad.abs().sum() > 0


def test_unroll_begins_episodes_afresh_and_a_rollback_keeps_only_the_message():
    talk, obs = lstm_talk(), noise(6, 2, 3)
    at = torch.zeros(6, 2, dtype=torch.bool)
    at[3, 0] = True
    plain = selftalk.unroll(talk, obs)
    kept = talk.initial_state(2) | {"message": plain.heard[3]}
    for name, state in (("first", None), ("rollbacks", kept)):
        logits = selftalk.unroll(talk, obs, **{name: at}).output.logits
        assert_close(logits[3:, 0], selftalk.unroll(talk, obs[3:], state).output.logits[:, 0])
        assert not torch.allclose(logits[3:, 0], plain.output.logits[3:, 0])
        assert_close(logits[:, 1], plain.output.logits[:, 1])


def test_dict_observations_and_a_counter_in_the_memory():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.GRUCell(6, 4)

        def forward(self, obs, state):
            memory = self.cell(torch.cat([obs["cue"], obs["message"]], 1), state["gru"])
            return memory, {"count": state["count"] + 1, "gru": memory}

    state = {"count": torch.tensor(0), "gru": torch.ones(4)}
    talk = SelfTalk(
        Counting(), Vocabulary(door=DOORS), state=state, outputs=("logits", "state"), hear="obs"
    )
    obs = {"cue": noise(2, 3)}
    agent = talk.wrap(obs)
    later = agent(obs, agent(obs).state)
    assert later.state["memory"]["count"].tolist() == [2, 2]
    told = agent.edited(Inject("b"))(obs, later.state)
    expected = talk(obs, talk.initial_state(2) | {"message": torch.eye(3)[[1, 1]]})
    assert_close(told.state, expected.state)


def test_the_order_in_which_a_policy_returns_its_dict_does_not_matter():
    class Reordering(Lstm):
        def forward(self, obs, state):
            logits, value, (h, c) = super().forward(obs, (state["h"], state["c"]))
            return logits, value, {"c": c, "h": h}

    plain, state = lstm_talk(), {"h": torch.zeros(8), "c": torch.zeros(8)}
    talk, obs = SelfTalk(Reordering(), plain.vocabulary, state=state, hidden=16), noise(5, 4, 3)
    talk.load_state_dict(plain.state_dict())
    assert_close(*(selftalk.unroll(each, obs).output.logits for each in (talk, plain)))


def test_a_memory_that_does_not_fit_is_explained():
    talk = SelfTalk(Lstm(), SENTENCE, state=(torch.zeros(7),) * 2)
    with pytest.raises(RuntimeError, match=r"memory \[\(2, 7\), \(2, 7\)\].*no batch axis"):
        selftalk.unroll(talk, noise(4, 2, 3))


def test_an_injection_changes_only_the_slots_and_steps_that_it_names():
    agent = lstm_talk(SENTENCE).wrap(torch.zeros(1, 3), env=Cue)
    rollout, heard, cell = mechrl.record(agent, steps=20), "state.message", "state.memory[1]"
    own, told, wiped = (
        agent.edited(*edits).run_with_cache(rollout, sites=[heard, cell])[1]
        for edits in (
            [],
            [Inject({"door": "c"}, forget=False, when=range(1, 2))],
            [Inject({"door": "c"}, when=range(1, 2))],
        )
    )
    late = rollout.step == 1
    assert (told[heard][late, 2:] == torch.tensor([0, 0, 1])).all()
    assert not torch.equal(told[heard], own[heard])
    assert torch.equal(told[heard][:, :2], own[heard][:, :2])
    assert not told[heard][~late].any()
    assert torch.equal(told[cell], own[cell])
    assert own[cell].any()
    assert not wiped[cell].any()
