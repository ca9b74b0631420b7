"""Causal Self-Talk: its losses with their backward passes, and its measures."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional

import mechrl
from benchmarks.job import Peer, Race, job
from mechrl import selftalk

STEPS, WIDTH, INPUTS, HORIZON = 80, 96, 20, 4
INPUT = "80 steps of 16 environments, LSTM"


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTMCell(INPUTS, WIDTH), nn.Linear(WIDTH, 6)

    def forward(self, obs, state):
        state = self.lstm(obs, state)
        return self.head(state[0]), state


@cache
def played(scale):
    """The trajectory has no graph, so that each loss's own backward pass is what is timed."""
    vocabulary = selftalk.Vocabulary(word=list("abcde"))
    state = (torch.zeros(WIDTH), torch.zeros(WIDTH))
    talk = selftalk.SelfTalk(Policy(), vocabulary, state=state, outputs=("logits", "state"))
    with torch.no_grad():
        run = selftalk.unroll(talk, torch.randn(STEPS, 16 * scale, INPUTS))
    at = torch.rand(run.shape) < 0.125
    at[0] = False
    return talk, run, at


def race(ours, loop):
    def with_backward(loss):
        value = loss()
        value.backward()
        return value.detach()

    peer = Peer("loop", lambda: with_backward(loop), torch.testing.assert_close)
    return Race(INPUT, lambda: with_backward(ours), [peer])


def rollbacks(talk, run, at):
    for step, rows in enumerate(at):
        if rows.any():
            yield (
                step,
                rows,
                talk.initial_state(int(rows.sum())) | {"message": run.heard[step, rows]},
            )


@job("selftalk.unroll")
def unroll(scale):
    talk, run, _ = played(scale)
    return Race(INPUT, lambda: selftalk.unroll(talk, run.obs).output.logits.sum().backward())


@job("selftalk.grounding_loss")
def grounding(scale):
    talk, run, _ = played(scale)
    words, memory = torch.randint(5, run.shape), torch.cat(run.memory, -1)

    def loop():
        decoder = talk.decoder.slots[0]
        return sum(map(functional.cross_entropy, map(decoder, memory), words)) / STEPS

    return race(lambda: selftalk.grounding_loss(talk, run, {"word": words}), loop)


@job("selftalk.reconstruction_loss")
def reconstruction(scale):
    talk, run, at = played(scale)
    memory = torch.cat(run.memory, -1)

    def loop():
        total = 0
        for step, rows, state in rollbacks(talk, run, at):
            rebuilt = torch.cat(talk.listen(run.obs[step, rows], state).state, -1)
            total += (rebuilt - memory[step, rows]).square().mean(1).sum()
        return total / at.sum()

    return race(lambda: selftalk.reconstruction_loss(talk, run, at), loop)


@job("selftalk.distillation_loss")
def distillation(scale):
    talk, run, at = played(scale)
    true = run.output.logits.softmax(-1)

    def loop():
        total = 0
        for step, rows, state in rollbacks(talk, run, at):
            for now in range(step, min(step + HORIZON, STEPS)):
                output = talk(run.obs[now, rows], state)
                state, policy = output.state, output.logits.log_softmax(-1)
                total += functional.kl_div(policy, true[now, rows], reduction="sum")
        return total / at.sum()

    return race(lambda: selftalk.distillation_loss(talk, run, at, horizon=HORIZON), loop)


@job("selftalk.faithfulness")
def faithfulness(scale):
    agent, episodes = mechrl.load("ducks"), 20 * scale
    talk, env = agent.module, mechrl.make_env(agent.env)
    selftalk.faithfulness(agent, episodes=2, max_steps=2)

    @torch.no_grad()
    def loop():
        """The same four arms, for four seeds. It counts only the obedience in each."""
        obeyed = []
        for forgets, is_told in ((False, False), (True, True), (True, False), (False, True)):
            for seed in range(4):
                (obs, _), state, over, word = (
                    env.reset(seed=seed),
                    talk.initial_state(1),
                    False,
                    None,
                )
                while not over:
                    starts = env.unwrapped.concept_labels()["trial_start"]
                    output = talk(torch.from_numpy(obs)[None], state)
                    state, action = output.state, int(output.logits.argmax())
                    obs, _, _, over, _ = env.step(action)
                    obeyed += [] if word is None else [action == word]
                    word = int(torch.randint(4, ())) if starts else None
                    if starts and forgets:
                        state["memory"] = torch.zeros_like(state["memory"])
                    if starts and is_told:
                        state["message"] = torch.eye(4)[[word]]
        return obeyed

    return Race(
        "20 episodes of ducks",
        lambda: selftalk.faithfulness(agent, episodes=episodes, progress=False),
        [Peer("loop", loop, share=4 / episodes)],
    )
