"""Which channels move the bundled Pong agent's paddle, and whether it needs them."""

from pathlib import Path

import torch

import mechrl

UP, DOWN = [2, 4], [3, 5]


def upward(output):
    """The log-odds of moving up rather than down."""
    return output.logits[:, UP].logsumexp(1) - output.logits[:, DOWN].logsumexp(1)


agent = mechrl.load("pong")
rollout = mechrl.record(agent, steps=10_000, max_steps=1000)
in_play = ~rollout.concepts["ball_y"].isnan()


def pick(actions):
    rows = (torch.isin(rollout.actions, torch.tensor(actions)) & in_play).nonzero()[:, 0]
    return rollout[
        rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:256]]
    ]


effects = mechrl.patching.sweep(agent, clean=pick(UP), corrupt=pick(DOWN), target=upward)
effects.save(Path(__file__).with_suffix(".png"))
print(f"Log-odds between the two kinds of state: {effects.gap.mean():.2f}")
for site, values in effects.values.items():
    strongest = effects.top(site, values.shape[1] // 4)
    share = values[:, strongest].sum() / values.sum()
    trial = mechrl.patching.knockout(
        agent, rollout, site, strongest, episodes=16, max_steps=1000, seed=1
    )
    print(f"{site}: {strongest[:8]} and the others carry {share:.0%}; needed: {trial.matters}")
    print(trial)
