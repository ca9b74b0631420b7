"""Saliency against Captum at its best batch size, and a blur movie against a pass per mask.

python -m benchmarks.saliency captum [FRAMES]
python -m benchmarks.saliency movie [STEPS]
"""

import resource
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from scipy.ndimage import gaussian_filter

import mechrl
from benchmarks.networks import atari_cnn
from benchmarks.timing import describe_machine, timed
from mechrl import saliency

# Captum's best batch size is found on this many frames.
TUNING_FRAMES = 4
BASELINE_FRAMES = 20


def first_logit(output):
    return output.logits[:, 0]


def pong_frames(count):
    rollout = mechrl.record(mechrl.load("pong"), steps=30 + count, max_steps=30 + count, sites=[])
    return rollout.obs[30:]


def jobs(net):
    """By name: ours, Captum's for some frames and an inner batch size, and its settings to try.

    A setting is the frames in one call, and the copies of them in one pass.
    """
    from captum import attr

    agent = mechrl.wrap(net, example=torch.zeros(1, 4, 84, 84))
    objects = {
        f"{y},{x}": (y, x, y + 21, x + 21) for y in range(0, 84, 21) for x in range(0, 84, 21)
    }
    groups = torch.arange(16).view(1, 1, 4, 4).repeat_interleave(21, 2).repeat_interleave(21, 3)
    whole = [(frames, 1) for frames in (8, 16, 32, 64)]

    def ours(method, **options):
        return lambda x: method(agent, x, target=first_logit, **options).values

    def grad_cam(x, _):
        coarse = attr.LayerGradCam(net, net.relu3).attribute(x, 0)
        return attr.LayerAttribution.interpolate(coarse, (84, 84), "bilinear").expand_as(x)

    def smoothgrad(x, copies):
        options = {"nt_samples": 50, "nt_samples_batch_size": copies, "stdevs": 0.1}
        return attr.NoiseTunnel(attr.Saliency(net)).attribute(x, target=0, abs=False, **options)

    return {
        "occlusion": (
            ours(saliency.occlusion, window=4, stride=4, fill=0.0),
            lambda x, copies: attr.Occlusion(net).attribute(
                x, (4, 4, 4), (4, 4, 4), target=0, perturbations_per_eval=copies
            ),
            [(4, 8), (4, 16), (16, 4), (32, 1)],
        ),
        "integrated gradients": (
            ours(saliency.integrated_gradients, steps=50),
            lambda x, copies: attr.IntegratedGradients(net).attribute(
                x, target=0, method="riemann_middle", internal_batch_size=copies * len(x)
            ),
            [(1, 25), (1, 50), (4, 5), (4, 10), (4, 25)],
        ),
        "smoothgrad": (ours(saliency.smoothgrad, std=0.1), smoothgrad, [(1, 25), (1, 50), (4, 25)]),
        "object masking": (
            ours(saliency.object_masking, objects=objects, fill=0.0),
            lambda x, copies: attr.FeatureAblation(net).attribute(
                x, target=0, feature_mask=groups, perturbations_per_eval=copies
            ),
            [*whole, (8, 4), (16, 4)],
        ),
        "gradient": (
            ours(saliency.gradient),
            lambda x, _: attr.Saliency(net).attribute(x, 0, abs=False),
            whole,
        ),
        "input x gradient": (
            ours(saliency.input_x_gradient),
            lambda x, _: attr.InputXGradient(net).attribute(x, 0),
            whole,
        ),
        "grad-cam": (ours(saliency.grad_cam, signed=True, stretch=True), grad_cam, whole),
    }


def against_captum(count=64, *names):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    frames = pong_frames(int(count)) / 255
    print(
        f"{'job':22}{'cold ms':>9}{'ms':>9}{'Captum':>9}{'ratio':>7}{'error':>9}  Captum's setting"
    )
    for name, (ours, theirs, settings) in jobs(atari_cnn()).items():
        if names and name not in names:
            continue

        def run(x, setting, theirs=theirs):
            return torch.cat([theirs(some, setting[1]).detach() for some in x.split(setting[0])])

        def cost(setting, run=run, tries=1 if name == "occlusion" else 2):
            some = frames[: max(setting[0], TUNING_FRAMES)]
            return timed(lambda: run(some, setting), tries)[1] / len(some)

        cold = timed(lambda ours=ours: ours(frames))[1]
        repeats = 7 if cold < 0.1 else 2
        found, seconds = timed(lambda ours=ours: ours(frames), repeats)
        best = min(settings, key=cost)
        expected, peer = timed(lambda run=run, best=best: run(frames, best), repeats)
        # SmoothGrad's draws differ.
        error = (
            "-" if name == "smoothgrad" else f"{(found - expected).norm() / expected.norm():.0e}"
        )
        times = "".join(f"{1e3 * each:9.1f}" for each in (cold, seconds, peer))
        print(f"{name:22}{times}{peer / seconds:7.1f}{error:>9}  {best}", flush=True)


@torch.no_grad()
def pass_per_mask(net, frames, masks):
    """Greydanus's loop, with the masks made in advance and each frame blurred only once."""
    scores = torch.zeros(len(frames), len(masks), 2)
    for row, frame in enumerate(frames.float().split(1)):
        change = torch.from_numpy(gaussian_filter(frame.numpy(), (0, 0, 3, 3))) - frame
        outputs = [torch.cat(net(torch.addcmul(frame, mask, change)), 1) for mask in masks]
        moved = (torch.cat(outputs) - torch.cat(net(frame), 1)).square() / 2
        scores[row] = torch.stack([moved[:, :-1].sum(1), moved[:, -1]], 1)
    return scores


def papers_masks():
    ys, xs = torch.meshgrid(torch.arange(84), torch.arange(84), indexing="ij")
    centres = [(y, x) for y in range(0, 84, 5) for x in range(0, 84, 5)]
    dots = [((ys - y) ** 2 + (xs - x) ** 2 <= 1).float() for y, x in centres]
    return [
        torch.from_numpy(x / x.max()) for x in (gaussian_filter(dot.numpy(), 5) for dot in dots)
    ]


def blur_movie(steps=1000):
    agent, steps = mechrl.load("pong"), int(steps)
    frames, masks = pong_frames(steps), papers_masks()
    with tempfile.TemporaryDirectory() as folder:
        for count in (steps // 4, steps):
            path = Path(folder) / "pong.mp4"
            made, whole = timed(lambda: saliency.movie(agent, path, steps=count))  # noqa: B023
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"movie of {made.steps} steps: {whole:.2f} s, peak memory {peak:.0f} MB")
    heads, maps = timed(lambda: saliency.actor_and_critic(agent, frames))
    expected, loop = timed(lambda: pass_per_mask(agent.module, frames[:BASELINE_FRAMES], masks), 2)
    loop *= steps / BASELINE_FRAMES
    found = torch.stack(
        [x.maps()[:BASELINE_FRAMES, ::5, ::5].flatten(1) for x in heads.values()], 2
    )
    errors = (found - expected).norm(dim=(0, 1)) / expected.norm(dim=(0, 1))
    print(
        f"a pass per mask, scaled from {BASELINE_FRAMES} frames and with no drawing: {loop:.1f} s"
    )
    print(f"the maps alone: {maps:.2f} s, {loop / maps:.1f}x, error {errors.max():.0e}")
    print(f"the whole movie, played, drawn and encoded: {loop / whole:.1f}x")


if __name__ == "__main__":
    describe_machine()
    {"captum": against_captum, "movie": blur_movie}[sys.argv[1]](*sys.argv[2:])
