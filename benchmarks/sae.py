"""How the peers' settings for training an autoencoder were chosen, and the memory that mechrl takes.

python -m benchmarks.sae tune sparsify [features]   # or saelens
python -m benchmarks.sae memory
"""

import subprocess
import sys
import tempfile
import time

import torch
from sae_lens import SAETrainer, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig

import mechrl
from benchmarks.jobs.sae import K, batches, pong_activations, sparsify, unexplained

SAMPLES = 204_800


def saelens(x, features, samples, lr, batch=1024, bf16=True, **options):
    steps = samples // batch
    options = {"aux_loss_coefficient": 0.0} | options
    sae = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=x.shape[1], d_sae=features, k=K, **options))
    schedule = {"lr_end": 0.0, "lr_warm_up_steps": steps // 20, "lr_decay_steps": steps // 2}
    config = SAETrainerConfig(
        samples, batch, lr, autocast=bf16, n_batches_for_norm_estimate=8, **schedule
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


def tune(peer, features=2048):
    x, test = pong_activations()
    for options in TRIED[peer]:
        torch.manual_seed(0)
        start = time.process_time()
        sae = PEERS[peer](x, int(features), SAMPLES, **options)
        print(f"{unexplained(sae, test):.4f} in {time.process_time() - start:.1f} s: {options}")


def memory():
    """Peak memory of a fresh process that trains from disk, at ten times the steps and samples."""
    child = (
        "import sys, mechrl; rollout = mechrl.open_rollout(sys.argv[1]);"
        "mechrl.sae.train(rollout, features=256, samples=len(rollout));"
        "print(*(x for x in open('/proc/self/status') if 'VmHWM' in x), end='')"
    )
    x = pong_activations()[0][:, :256]
    for steps in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            rows = torch.arange(steps)
            tiled = mechrl.Rollout.from_tensors({"x": x[rows % len(x)]}, episode=rows // 1000)
            mechrl.save_rollout(tiled, folder)
            print(f"{steps:,} steps of {x.shape[1]} entries", end=", ", flush=True)
            subprocess.run([sys.executable, "-c", child, folder], check=True)


if __name__ == "__main__":
    {"tune": tune, "memory": memory}[sys.argv[1]](*sys.argv[2:])
