"""A TopK autoencoder's time to equal held-out error, beside sparsify and SAELens.

python -m benchmarks.sae race wide               # or hidden
python -m benchmarks.sae tune sparsify           # how the peers' settings were chosen
python -m benchmarks.sae memory

"hidden" is the bundled Pong agent's last layer (256 entries), and "wide" is the 512 most varied
units of its last feature map. There are 16 features for each entry, and k is 32.
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from sae_lens import SAETrainer, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from schedulefree import ScheduleFreeWrapper
from sparsify import SparseCoder, SparseCoderConfig
from sparsify.sign_sgd import SignSGD
from transformers import get_linear_schedule_with_warmup

import mechrl
from benchmarks.timing import describe_machine, timed

K, SAMPLES, STEPS, TESTED = 32, 204_800, 40_000, 4000
RECORDING = Path(tempfile.gettempdir()) / "mechrl-benchmark-pong"


def activations(name):
    """Episodes to train on and others to test on, centred and scaled for the peers' sake."""
    options = {"sites": ["hidden", "relu3"], "max_steps": 1000, "path": RECORDING}
    rollout = mechrl.record(mechrl.load("pong"), steps=STEPS, **options)
    x = rollout["hidden" if name == "hidden" else "relu3"].flatten(1)
    x = x[:, x.var(0).topk(min(x.shape[1], 512)).indices]
    x = x - x.mean(0)
    return (x / x.std()).split([STEPS - TESTED, TESTED])


def batches(x, size):
    generator = torch.Generator().manual_seed(0)
    while True:
        for rows in torch.randperm(len(x), generator=generator).split(size)[:-1]:
            yield x[rows]


def sparsify(x, features, lr, batch=1024, optimizer="adam", bf16=True, activation="topk"):
    """The loop of sparsify's Trainer, which itself takes only a language model."""

    sae = SparseCoder(
        x.shape[1], SparseCoderConfig(num_latents=features, k=K, activation=activation)
    )
    steps, schedule = SAMPLES // batch, None
    if optimizer == "adam":
        descent = torch.optim.Adam(sae.parameters(), lr, fused=True)
        schedule = get_linear_schedule_with_warmup(descent, steps // 20, steps)
    else:
        descent = ScheduleFreeWrapper(SignSGD(sae.parameters(), lr), momentum=0.95)
        descent.train()
    for _, rows in zip(range(steps), batches(x, batch), strict=False):
        sae.set_decoder_norm_to_unit_norm()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = sae(rows).fvu
        loss.backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        descent.step()
        descent.zero_grad()
        if schedule:
            schedule.step()
    if not schedule:
        descent.eval()
    return lambda rows: sae(rows).sae_out


def saelens(x, features, lr, batch=1024, bf16=True, **options):

    steps = SAMPLES // batch
    options = {"aux_loss_coefficient": 0.0} | options
    sae = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=x.shape[1], d_sae=features, k=K, **options))
    schedule = {"lr_end": 0.0, "lr_warm_up_steps": steps // 20, "lr_decay_steps": steps // 2}
    config = SAETrainerConfig(
        SAMPLES, batch, lr, autocast=bf16, n_batches_for_norm_estimate=8, **schedule
    )
    return SAETrainer(config, sae, batches(x, batch)).fit()


PEERS = {"sparsify": sparsify, "saelens": saelens}
TRIED = {
    "sparsify": [
        *({"lr": lr} for lr in (3e-3, 1e-2, 3e-2)),
        *({"lr": lr, "optimizer": "signum"} for lr in (3e-3, 1e-2)),
        {"lr": 1e-2, "bf16": False},
        {"lr": 1e-2, "activation": "groupmax"},
        *({"lr": lr, "batch": 256} for lr in (5e-3, 1e-2)),
    ],
    "saelens": [
        *({"lr": lr} for lr in (1e-3, 3e-3, 1e-2)),
        *({"lr": lr, "rescale_acts_by_decoder_norm": False} for lr in (3e-3, 1e-2, 2e-2)),
        {"lr": 3e-3, "bf16": False, "use_sparse_activations": True},
        {"lr": 3e-3, "normalize_activations": "covariance_whitening"},
        {"lr": 2e-3, "batch": 256},
    ],
}
# A small batch learns more from each sample, and pays for more of the optimiser's steps.
BEST = [
    ("sparsify", {"lr": 1e-2}),
    ("sparsify", {"lr": 5e-3, "batch": 256}),
    ("saelens", {"lr": 1e-2, "rescale_acts_by_decoder_norm": False}),
]


@torch.no_grad()
def unexplained(sae, x):
    return float((sae(x) - x).square().sum() / (x - x.mean(0)).square().sum())


def race(name="wide"):
    """Each peer trains once. mechrl trains afresh on more and more, until it is as good as all."""
    describe_machine()
    x, test = activations(name)
    features, train, goals = 16 * x.shape[1], mechrl.sae.train, []
    print(f"{x.shape[1]} -> {features}")
    for peer, options in BEST:
        torch.manual_seed(0)
        sae, seconds = timed(partial(PEERS[peer], x, features, **options))
        goals.append((peer, unexplained(sae, test), seconds))
        print(f"{peer} {options}: {goals[-1][1]:.4f} unexplained in {seconds:.1f} s", flush=True)
    samples = SAMPLES // 4
    while goals:
        sae, seconds = timed(partial(train, x, features=features, k=K, samples=samples))
        error = unexplained(sae, test)
        ratios = [f"{time / seconds:.1f}x {peer}" for peer, goal, time in goals if error <= goal]
        print(f"mechrl, {samples:,} samples: {error:.4f} in {seconds:.2f} s", *ratios, flush=True)
        goals, samples = [each for each in goals if error > each[1]], samples * 5 // 4


def tune(peer, features=2048):
    x, test = activations("wide")
    for options in TRIED[peer]:
        torch.manual_seed(0)
        start = time.process_time()
        sae = PEERS[peer](x, int(features), **options)
        print(f"{unexplained(sae, test):.4f} in {time.process_time() - start:.1f} s: {options}")


def memory():
    """Peak memory of a fresh process that trains from disk, at ten times the steps and samples."""
    child = (
        "import sys, mechrl; rollout = mechrl.open_rollout(sys.argv[1]);"
        "mechrl.sae.train(rollout, features=256, samples=len(rollout));"
        "print(*(x for x in open('/proc/self/status') if 'VmHWM' in x), end='')"
    )
    x = activations("hidden")[0]
    for steps in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            rows = torch.arange(steps)
            tiled = mechrl.Rollout.from_tensors({"x": x[rows % len(x)]}, episode=rows // 1000)
            mechrl.save_rollout(tiled, folder)
            print(f"{steps:,} steps of {x.shape[1]} entries", end=", ", flush=True)
            subprocess.run([sys.executable, "-c", child, folder], check=True)


if __name__ == "__main__":
    {"race": race, "tune": tune, "memory": memory}[sys.argv[1]](*sys.argv[2:])
