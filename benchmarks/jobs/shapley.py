"""Exact, sampled and amortised Shapley values of an agent's features."""

import math
from functools import cache, partial
from itertools import product

import torch
from torch import nn

import mechrl
from benchmarks.job import Peer, Race, job
from benchmarks.networks import unseen_cnn, unseen_mlp
from mechrl import shapley
from mechrl.zoo import mastermind

# The settings that Beechey and Şimşek (2025) published for Mastermind-222.
STATES, TRAINED_ON, BATCH, EPOCHS, WIDTH, RATE, HIDDEN = 10_000, 8000, 128, 50, 64, 2.5e-4, -2.0
BUDGETS = (10, 14, 20, 28, 40, 56, 80, 112, 160, 224, 320)
RECIPE_SHARE = 0.1


def wrapped(net, obs):
    return mechrl.wrap(net, example=obs[:2], outputs=("logits", "value"), act="sample")


def by_definition(worth, players):
    """Shapley values, [state, player, *value], from `worth(present)` for every coalition."""
    values = 0
    for coalition in product([False, True], repeat=players):
        present, size = torch.tensor(coalition), sum(coalition)
        inside, outside = (math.comb(players - 1, max(n, 0)) or 1 for n in (size - 1, size))
        weights = torch.where(present, 1 / inside, -1 / outside) / players
        values = values + worth(present)[:, None] * weights[:, None]
    return values


def agree(ours, theirs):
    torch.testing.assert_close(ours.values[: len(theirs)].float(), theirs, atol=1e-4, rtol=1e-3)


def on_a_grid(method, scale):
    net, obs = unseen_mlp(6, 3), torch.randint(5, (2000 * scale, 6)).float()
    obs = torch.cat([obs[: len(obs) // 2]] * 2)

    @torch.no_grad()
    def loop():
        policy, digits = net(obs)[0].softmax(1), obs.long() * 5 ** torch.arange(6)

        def worth(present):
            _, group, counts = digits[:, present].sum(1).unique(False, True, True)
            sums = torch.zeros(len(counts), 3).index_add_(0, group, policy)
            return (sums / counts[:, None])[group]

        return by_definition(worth, 6)

    run = partial(method, wrapped(net, obs), obs)
    return Race("2,000 states, 6 features", run, [Peer("loop", loop, agree)])


job("shapley.exact")(lambda scale: on_a_grid(shapley.exact, scale))
job("shapley.explain")(lambda scale: on_a_grid(shapley.explain, scale))


@job("shapley.exact", "outcomes")
def outcomes(scale):
    agent = mechrl.load("hypercube", length=4 if scale == 1 else 5, dimensions=3 + (scale > 1))
    return Race("a cube of 64 cells", partial(shapley.exact, agent, kind="outcome"))


@job("shapley.steady_state")
def steady_state(scale):
    agent = mechrl.load("hypercube", length=4 if scale == 1 else 5, dimensions=3 + (scale > 1))
    return Race("a cube of 64 cells", partial(shapley.steady_state, agent))


@job("shapley.sampled", "nearest neighbours, with the control")
def sampled(scale):
    net, obs = unseen_mlp(4, 2), torch.randn(1000 * scale, 4)
    at = obs[::scale][::10]

    def worth(visited, asked, policy, present):
        if not present.any():
            return policy.mean(0).expand(len(asked), -1)
        count = int(max(0.2 * len(visited) ** (4 / (4 + present.sum())), 8))
        distances = torch.cdist(asked[:, present], visited[:, present])
        return policy[distances.topk(count, largest=False, sorted=False).indices].mean(1)

    @torch.no_grad()
    def loop():
        """The values and the control, without standard errors."""
        policy = net(obs)[0].softmax(1)
        noisy = [torch.cat([x, torch.randn(len(x), 1)], dim=1) for x in (obs, at[:64])]
        return [
            by_definition(partial(worth, *x, policy), x[0].shape[1]) for x in ((obs, at), noisy)
        ]

    run = partial(shapley.sampled, wrapped(net, obs), obs, at=at)
    return Race("100 states among 1,000", run, [Peer("loop", loop)])


@job("shapley.removal")
def removal(scale):
    net, obs = unseen_cnn(), torch.rand(8 * scale, 3, 60, 80)
    boxes = {f"object {n}": (10 * n, 15 * n, 10 * n + 8, 15 * n + 8) for n in range(5)}

    @torch.no_grad()
    def loop():
        def worth(present):
            painted = obs.clone(memory_format=torch.channels_last)
            for is_kept, (top, left, bottom, right) in zip(present, boxes.values(), strict=True):
                if not is_kept:
                    painted[:, :, top:bottom, left:right] = 0
            return net(painted)[0].softmax(1)

        return by_definition(worth, len(boxes))

    run = partial(shapley.removal, wrapped(net, obs), obs, objects=boxes, fill=0.0)
    return Race("8 frames, 5 objects", run, [Peer("loop", loop, agree)])


def recipe(agent, obs, epochs, after_epoch=lambda explain: None):
    """FastSVERL as published, but spared the call of the agent in each batch, and with fused Adam."""
    policy, features = agent(obs).logits.softmax(1), obs.shape[1]
    actions, sizes = policy.shape[1], torch.arange(1, features)

    def network(outputs, *last):
        layers = nn.Linear(features, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
        return nn.Sequential(*layers, nn.Linear(WIDTH, outputs), *last)

    def train(model, loss_of, epochs):
        optimiser = torch.optim.Adam(model.parameters(), RATE, fused=True)
        for _ in range(epochs):
            for rows in torch.randperm(TRAINED_ON).split(BATCH)[: TRAINED_ON // BATCH]:
                optimiser.zero_grad()
                loss_of(rows).backward()
                optimiser.step()
            yield

    def worth_loss(rows):
        present = torch.rand(len(rows), features) < 0.5
        return nn.functional.mse_loss(worth(obs[rows].where(present, HIDDEN)), policy[rows])

    def values_loss(rows):
        present = torch.randperm(features) <= torch.multinomial(1 / (sizes * (features - sizes)), 1)
        with torch.no_grad():
            gain = worth(obs[rows].where(present, HIDDEN)) - empty
        found = values(obs[rows]).view(-1, features, actions)[:, present].sum(1)
        return nn.functional.mse_loss(found, gain)

    @torch.no_grad()
    def explain(at):
        found = values(at).view(-1, features, actions)
        return found + ((worth(at) - empty - found.sum(1)) / features)[:, None]

    worth, values = network(actions, nn.Softmax(1)), network(features * actions)
    list(train(worth, worth_loss, epochs))
    empty = worth(torch.full((1, features), HIDDEN)).detach()
    for _ in train(values, values_loss, epochs):
        after_epoch(explain)


@cache
def mastermind_task():
    """The recipe's final error, and the share of its updates after which it first reaches that."""
    agent, errors = mastermind.load(ties="first"), []
    states = shapley.steady_state(agent)
    visits = states.obs[torch.multinomial(states.weights, 10 * STATES, replacement=True)]
    truth = shapley.exact(agent, states).values

    def error(values):
        return float((values - truth).square().mean())

    recipe(
        agent, visits[:STATES], EPOCHS, lambda explain: errors.append(error(explain(states.obs)))
    )
    needed = next(epoch for epoch, found in enumerate(errors, 1) if found <= errors[-1])

    def is_as_good(explainer):
        return error(explainer(agent, states).values) <= errors[-1]

    return agent, visits, is_as_good, (EPOCHS + needed) / (2 * EPOCHS)


@job("shapley.fit", "Mastermind-222, to the recipe's final error", target=10)
def fit(scale):
    """mechrl's time includes its check. With more states, the recipe needs no more updates."""
    agent, visits, is_as_good, needed = mastermind_task()
    states = visits[: STATES * scale]
    fits = (partial(shapley.fit, agent, states, updates=n, progress=False) for n in BUDGETS)
    run = partial(recipe, agent, states[:STATES], round(EPOCHS * RECIPE_SHARE))
    peer = Peer("FastSVERL", run, share=RECIPE_SHARE / needed)
    return Race(f"{STATES:,} states", next(each for each in fits if is_as_good(each())), [peer])


@job("shapley.Explainer")
def explainer(scale):
    obs = torch.randn(10_000 * scale, 6)
    agent = wrapped(unseen_mlp(6, 3), obs)
    fitted = shapley.fit(agent, obs[:500], updates=2, progress=False)
    return Race("10,000 states", partial(fitted, agent, obs))
