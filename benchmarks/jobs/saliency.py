"""Saliency maps beside Captum, or beside a loop that batches its masks."""

import warnings
from functools import partial

import torch
from torch.nn import functional

import mechrl
from benchmarks.job import Peer, Race, job, scratch
from benchmarks.jobs._maps import (
    FORMATS,
    SHAPE,
    Logits,
    assert_near,
    first_logit,
    pictures,
    pong,
    same_maps,
    same_values,
)
from benchmarks.networks import atari_cnn
from mechrl import saliency

ROWS = 32


def captum(net, frames, attribute, settings, agree=same_values, most=None):
    """A setting is the frames in one call, the copies of them in one pass, and the memory format."""
    from captum import attr

    warnings.filterwarnings("ignore", module="captum")

    def run(model, some, size, copies):
        return torch.cat([attribute(attr, model, x, copies).detach() for x in some.split(size)])

    peers = []
    for size, copies, form in settings:
        some = frames[: most and max(most, size)]
        call = partial(run, Logits(net, form), some, size, copies)
        peers.append(Peer("Captum", call, agree, len(some) / len(frames)))
    return peers


def in_both_formats(size, copies=1):
    return [(size, copies, form) for form in FORMATS]


def atari(scale):
    net, frames = atari_cnn(), pong(64)[1].obs.repeat(scale, 1, 1, 1) / 255
    return mechrl.wrap(net, example=frames[:2]), net, frames


def explaining(method, agent, frames, **options):
    return partial(method, agent, frames, target=first_logit, **options)


@job("saliency.occlusion", target=5)
def occlusion(scale):
    agent, net, frames = atari(scale)

    def theirs(attr, model, x, copies):
        window = (4, 4, 4)
        return attr.Occlusion(model).attribute(x, window, window, 0, 0, None, copies)

    peers = captum(net, frames, theirs, [*in_both_formats(4, 8), *in_both_formats(4, 16)], most=4)
    ours = explaining(saliency.occlusion, agent, frames, window=4, stride=4, fill=0.0)
    return Race("64 frames, 4x4 windows", ours, peers)


@job("saliency.integrated_gradients", "Atari CNN", target=3)
def integrated_gradients(scale, make=atari, described="64 frames, 50 steps"):
    agent, net, frames = make(scale)

    def theirs(attr, model, x, copies):
        options = {"method": "riemann_middle", "internal_batch_size": copies * len(x)}
        return attr.IntegratedGradients(model).attribute(x, target=0, **options)

    peers = captum(net, frames, theirs, [*in_both_formats(1, 50), *in_both_formats(4, 25)], most=4)
    return Race(
        described, explaining(saliency.integrated_gradients, agent, frames, steps=50), peers
    )


@job("saliency.integrated_gradients", "another CNN")
def integrated_gradients_elsewhere(scale):
    return integrated_gradients(scale, lambda scale: pictures(8 * scale), "8 frames, 50 steps")


@job("saliency.smoothgrad")
def smoothgrad(scale):
    agent, net, frames = pictures(8 * scale)

    def theirs(attr, model, x, copies):
        options = {"nt_samples": 50, "nt_samples_batch_size": copies, "stdevs": 0.1}
        return attr.NoiseTunnel(attr.Saliency(model)).attribute(x, target=0, abs=False, **options)

    peers = captum(net, frames, theirs, in_both_formats(1, 50), agree=None, most=4)
    return Race(
        "8 frames, 50 samples", explaining(saliency.smoothgrad, agent, frames, std=0.1), peers
    )


def captums_gradient(attr, model, x, _):
    return attr.Saliency(model).attribute(x, 0, abs=False)


def captums_input_x_gradient(attr, model, x, _):
    return attr.InputXGradient(model).attribute(x, 0)


def captums_grad_cam(attr, model, x, _):
    coarse = attr.LayerGradCam(model, model.net.body.act2).attribute(x, 0)
    return attr.LayerAttribution.interpolate(coarse, SHAPE[1:], "bilinear").expand_as(x)


def one_pass(method, theirs, count, options, scale):
    agent, net, frames = pictures(count * scale)
    peers = captum(net, frames, theirs, in_both_formats(64))
    return Race(
        f"{count} frame{'s' * (count > 1)}", explaining(method, agent, frames, **options), peers
    )


for method, theirs, counts, options in [
    (saliency.gradient, captums_gradient, (64, 1), {}),
    (saliency.input_x_gradient, captums_input_x_gradient, (64,), {}),
    (saliency.grad_cam, captums_grad_cam, (64, 1), {"signed": True, "stretch": True}),
]:
    for count in counts:
        register = job(f"saliency.{method.__name__}", "one frame" * (count == 1))
        register(partial(one_pass, method, theirs, count, options))


def stretched(coarse):
    return functional.interpolate(coarse, SHAPE[1:], mode="bilinear")


@job("saliency.grad_cam_plus_plus")
def grad_cam_plus_plus(scale):
    agent, net, frames = pictures(64 * scale)
    model = Logits(net)

    def by_hand(x):
        kept = []
        with model.net.body.act2.register_forward_hook(lambda _, __, maps: kept.append(maps)):
            rising = torch.autograd.grad(model(x)[:, 0].sum(), kept)[0].relu()
        maps = kept[0].detach()
        weights = (rising / (2 + maps.sum((2, 3), keepdim=True) * rising)).sum((2, 3), keepdim=True)
        return stretched((weights * maps).sum(1, keepdim=True).relu())[:, 0]

    ours = explaining(saliency.grad_cam_plus_plus, agent, frames, stretch=True)
    loop = Peer("hooks", lambda: torch.cat(list(map(by_hand, frames.split(64)))), same_maps)
    return Race("64 frames", ours, [loop])


def frame_by_frame(by_hand, frames, agree=None, most=4):
    run = torch.no_grad()(lambda: torch.stack([by_hand(x) for x in frames[:most].split(1)]))
    return [Peer("loop", run, agree, most / len(frames))]


@job("saliency.score_cam")
def score_cam(scale):
    agent, net, frames = pictures(16 * scale)
    model = Logits(net)

    def by_hand(frame):
        maps = net.body[:5](frame).transpose(0, 1)
        low, high = maps.amin((2, 3), keepdim=True), maps.amax((2, 3), keepdim=True)
        gains = (model(frame * stretched((maps - low) / (high - low))) - model(0 * frame))[:, 0]
        return stretched((gains.view(-1, 1, 1, 1) * maps).sum(0, keepdim=True))[0, 0]

    ours = explaining(saliency.score_cam, agent, frames, fill=0.0, signed=True, stretch=True)
    return Race("16 frames, 40 channels", ours, frame_by_frame(by_hand, frames, same_maps))


@job("saliency.object_masking")
def object_masking(scale):
    agent, net, frames = pictures(ROWS * scale)
    corners = [(y, x) for y in range(0, 60, 15) for x in range(0, 80, 20)]
    objects = {f"{y},{x}": (y, x, y + 15, x + 20) for y, x in corners}
    groups = torch.arange(16).view(1, 1, 4, 4).repeat_interleave(15, 2).repeat_interleave(20, 3)

    def theirs(attr, model, x, _):
        return attr.FeatureAblation(model).attribute(x, target=0, feature_mask=groups)

    ours = explaining(saliency.object_masking, agent, frames, objects=objects, fill=0.0)
    peers = captum(net, frames, theirs, in_both_formats(ROWS), most=ROWS)
    return Race(f"{ROWS} frames, 16 objects", ours, peers)


def papers_masks(height, width):
    """Those of Greydanus et al."""
    from scipy.ndimage import gaussian_filter

    ys, xs = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    centres = [(y, x) for y in range(0, height, 5) for x in range(0, width, 5)]
    dots = [((ys - y) ** 2 + (xs - x) ** 2 <= 1).float().numpy() for y, x in centres]
    masks = torch.stack([torch.from_numpy(gaussian_filter(dot, 5)) for dot in dots])[:, None]
    return masks / masks.amax((2, 3), keepdim=True)


def under_spots(model, masks, frame):
    """The logits on a frame, and with each spot blurred."""
    from scipy.ndimage import gaussian_filter

    change = torch.from_numpy(gaussian_filter(frame.numpy(), (0, 0, 3, 3))) - frame
    spotted = [model(torch.addcmul(frame, some, change)) for some in masks.split(64)]
    return model(frame), torch.cat(spotted)


def moved(before, after):
    return (after - before).square().sum(1) / 2


def specific_and_relevant(before, after):
    others = torch.arange(before.shape[1]) != before.argmax()
    drop = (before.softmax(1) - after.softmax(1))[:, before.argmax()].relu()
    was, now = (x[:, others].log_softmax(1) for x in (before, after))
    relevance = 1 / (1 + (now.exp() * (now - was)).sum(1))
    return 2 * relevance * drop / (relevance + drop)


def at_the_spots(ours, theirs):
    assert_near(ours.maps()[:, ::5, ::5].flatten(1), theirs, 1e-2)


def spots(method, score, scale):
    agent, net, frames = pictures(8 * scale)
    run = partial(under_spots, Logits(net), papers_masks(*SHAPE[1:]))
    peers = frame_by_frame(lambda frame: score(*run(frame)), frames, at_the_spots)
    return Race("8 frames, 192 spots", partial(method, agent, frames, radius=5), peers)


job("saliency.blur")(partial(spots, saliency.blur, moved))
job("saliency.sarfa")(partial(spots, saliency.sarfa, specific_and_relevant))


def pongs_loop(agent, frames):
    run = partial(under_spots, Logits(agent.module), papers_masks(84, 84))
    return partial(frame_by_frame, lambda frame: moved(*run(frame)), frames.float())


@job("saliency.actor_and_critic")
def actor_and_critic(scale):
    agent, rows = pong(64)
    frames = rows.obs[:16].repeat(scale, 1, 1, 1)
    peers = pongs_loop(agent, frames)(lambda ours, theirs: at_the_spots(ours["actor"], theirs))
    return Race("16 Pong frames", partial(saliency.actor_and_critic, agent, frames), peers)


@job("saliency.movie")
def movie(scale):
    """The loop only makes the actor's maps, and neither plays nor draws."""
    agent, rows = pong(64)
    ours = partial(saliency.movie, agent, scratch("pong.mp4"), max_steps=40 * scale)
    return Race("40 Pong steps", ours, pongs_loop(agent, rows.obs[:40].repeat(scale, 1, 1, 1))())


@job("saliency.overlay")
def overlay(scale):
    agent, _, frames = pictures(ROWS * scale)
    return Race(f"{ROWS} frames", partial(saliency.overlay, saliency.gradient(agent, frames)))


@job("saliency.rise")
def rise(scale):
    agent, net, frames = pictures(4 * scale)
    model, masks = Logits(net), stretched(torch.rand(250, 1, 8, 8).round())

    def by_hand(frame):
        scores = torch.cat([model(frame * some)[:, 0] for some in masks.split(64)])
        return scores @ masks.flatten(1)

    ours = explaining(saliency.rise, agent, frames, masks=250, fill=0.0)
    return Race("4 frames, 250 masks", ours, frame_by_frame(by_hand, frames))


@job("saliency.minimal_mask")
def minimal_mask(scale):
    agent, net, frames = pictures(4 * scale)
    model = Logits(net).requires_grad_(False)
    torch.optim.Adam([torch.zeros(1)])  # The first takes seconds to import what it needs.

    def loop():
        start, end = model(frames)[:, 0], model(0 * frames)[:, 0]
        mask = torch.full((len(frames), 1, 21, 21), 0.5, requires_grad=True)
        optimiser = torch.optim.Adam([mask], 0.1)
        for _ in range(25):
            missed = 1 - (model(frames * (1 - stretched(mask)))[:, 0] - start) / (end - start)
            rough = sum(mask.diff(dim=axis).square().sum() for axis in (2, 3))
            optimiser.zero_grad()
            (missed.relu().square().sum() + (mask.sum() + rough) / 21**2).backward()
            optimiser.step()
            mask.data.clamp_(0, 1)

    ours = explaining(saliency.minimal_mask, agent, frames, steps=25, fill=0.0)
    return Race("4 frames, 25 updates", ours, [Peer("loop", loop)])
