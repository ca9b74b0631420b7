"""Training a sparse autoencoder beside sparsify, and judging one."""

import tempfile
from functools import cache, partial
from pathlib import Path

import torch

import mechrl
from benchmarks.job import Peer, Race, job, scratch
from benchmarks.networks import unseen_mlp
from mechrl import sae

K, FEATURES, SAMPLES, STEPS, TESTED = 32, 8192, 20_480, 24_000, 4000
RECORDING = Path(tempfile.gettempdir()) / "mechrl-benchmark-pong"
# The share of sparsify's samples that mechrl gets, for the small and for the large input.
NEEDED = {1: 0.35, 10: 0.4}
QUIET = {"progress": False}


@cache
def pong_activations():
    """The 512 most varied units of the bundled Pong agent's last feature map, to train and test on.

    They are centred and scaled, for the peers' sake.
    """
    options = {"sites": ["hidden", "relu3"], "max_steps": 1000, "path": RECORDING}
    x = mechrl.record(mechrl.load("pong"), steps=STEPS, **options, **QUIET)["relu3"].flatten(1)
    x = x[:, x.var(0).topk(512).indices]
    x = x - x.mean(0)
    return (x / x.std()).split([STEPS - TESTED, TESTED])


def batches(x, size):
    generator = torch.Generator().manual_seed(0)
    while True:
        for rows in torch.randperm(len(x), generator=generator).split(size)[:-1]:
            yield x[rows]


def sparsify(x, features, samples, lr, batch=1024, optimizer="adam", bf16=True, activation="topk"):
    """The loop of sparsify's Trainer, which itself takes only a language model."""
    from schedulefree import ScheduleFreeWrapper
    from sparsify import SparseCoder, SparseCoderConfig
    from sparsify.sign_sgd import SignSGD
    from transformers import get_linear_schedule_with_warmup

    config = SparseCoderConfig(num_latents=features, k=K, activation=activation)
    coder, steps, schedule = SparseCoder(x.shape[1], config), samples // batch, None
    if optimizer == "adam":
        descent = torch.optim.Adam(coder.parameters(), lr, fused=True)
        schedule = get_linear_schedule_with_warmup(descent, steps // 20, steps)
    else:
        descent = ScheduleFreeWrapper(SignSGD(coder.parameters(), lr), momentum=0.95)
        descent.train()
    for _, rows in zip(range(steps), batches(x, batch), strict=False):
        coder.set_decoder_norm_to_unit_norm()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = coder(rows).fvu
        loss.backward()
        coder.remove_gradient_parallel_to_decoder_directions()
        descent.step()
        descent.zero_grad()
        if schedule:
            schedule.step()
    if not schedule:
        descent.eval()
    return lambda rows: coder(rows).sae_out


@torch.no_grad()
def unexplained(rebuild, x):
    return float((rebuild(x) - x).square().sum() / (x - x.mean(0)).square().sum())


@job("sae.train", "TopK, 512 → 8,192, to sparsify's held-out error", target=2.5)
def train(scale):
    """sparsify's setting is the best that `python -m benchmarks.sae tune sparsify` finds."""
    x, test = pong_activations()
    sparsify(x, K, 1024, 1e-2)  # Its imports take seconds.

    def agree(ours, theirs):
        errors = unexplained(ours, test), unexplained(theirs, test)
        assert errors[0] <= errors[1], errors

    samples = round(NEEDED[scale] * SAMPLES * scale)
    run = partial(sae.train, x, features=FEATURES, k=K, samples=samples, **QUIET)
    peer = Peer("sparsify", partial(sparsify, x, FEATURES, SAMPLES * scale, 1e-2), agree)
    return Race(f"{SAMPLES:,} of its samples", run, [peer])


@cache
def cartpole():
    torch.manual_seed(0)
    options = {"outputs": ("logits", "value"), "env": "CartPole-v1", "act": "sample"}
    agent = mechrl.wrap(unseen_mlp(), example=torch.zeros(2, 4), **options)
    rollout = mechrl.record(agent, steps=20_000, sites=["body.act1"], **QUIET)
    return sae.train(rollout["body.act1"], "body.act1", samples=20_000, **QUIET), rollout


def judged(method, scale, peers=(), **options):
    dictionary, rollout = cartpole()
    run = partial(method, dictionary, rollout[: 2000 * scale], **options)
    return Race("2,000 steps, 1,600 features", run, list(peers))


@job("sae.score")
def score(scale):
    dictionary, rollout = cartpole()
    x = rollout["body.act1"][: 2000 * scale]

    def loop():
        errors, firings = 0, 0
        for rows in x.split(1024):
            top = ((rows - dictionary.b_dec) @ dictionary.W_enc + dictionary.b_enc).topk(K)
            features = torch.zeros(len(rows), len(dictionary))
            features.scatter_(1, top.indices, top.values.relu())
            errors += (features @ dictionary.W_dec + dictionary.b_dec - rows).square().sum()
            firings += (features > 0).sum(0)
        return 1 - float(errors / (x - x.mean(0)).square().sum()), firings / len(x)

    def agree(ours, theirs):
        found = ours.variance_explained.mean, ours.frequency
        torch.testing.assert_close(found, theirs, atol=2e-3, rtol=0)

    run = partial(sae.score, dictionary, x)
    return Race("2,000 steps, 1,600 features", run, [Peer("loop", loop, agree)])


job("sae.match")(lambda scale: judged(sae.match, scale))
job("sae.cards")(lambda scale: judged(sae.cards, scale, features=8))
job("sae.evaluate")(lambda scale: judged(sae.evaluate, scale, episodes=4 * scale, **QUIET))


@job("sae.load")
def load(scale):
    folder = scratch("dictionary")
    x = torch.randn(256, 256)
    sae.train(x, features=1024 * scale, samples=1, batch_size=1, **QUIET).save_saelens(folder)
    return Race("1,024 features, in SAELens's format", lambda: sae.load(folder))
