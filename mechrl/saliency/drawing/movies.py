"""A movie of an episode, with the actor's and the critic's maps side by side."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from mechrl.core import tree
from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.errors import DivergedError, NotApplicableError, require_positive
from mechrl.core.files import PathLike, replacing
from mechrl.core.inputs import Inputs
from mechrl.core.layout import as_planes
from mechrl.rollouts.concepts import entry_names
from mechrl.rollouts.environments import EnvSource, plain_name
from mechrl.rollouts.video import Shot, shots
from mechrl.saliency.drawing.encoding import WRITERS
from mechrl.saliency.drawing.overlays import BACKDROP, LOWERS, RAISES, limits_of, paint, picture_of
from mechrl.saliency.drawing.screens import Region, locate
from mechrl.saliency.heads import actor_and_critic, usual_method
from mechrl.saliency.result import Saliency

STEPS_AT_ONCE = 256
CAPTION_HEIGHT, GAP, BAR_HEIGHT, BARS_WIDTH, MOST_BARS = 28, 4, 24, 180, 12


@dataclass(frozen=True)
class Movie:
    """A file that was written. `limits` has the size that gets the full colour, for each panel."""

    path: Path
    method: str
    steps: int
    limits: dict[str, float]


def movie(
    agent: Agent,
    path: PathLike,
    env: EnvSource = None,
    *,
    method: str | None = None,
    max_steps: int = 1000,
    seed: int = 0,
    episode: int = 0,
    act: Act | None = None,
    side: int = 320,
    fps: float = 15,
    options: Mapping[str, Any] | None = None,
) -> Movie:
    """Play one of `evaluate`'s episodes for at most `max_steps`, and write it as a .gif or an .mp4.

    Each panel has one scale for the whole episode. Frames wait for it in a temporary file, so memory
    does not grow with the movie. `options` go to the method, whose default is `usual_method`'s.
    """
    require_positive(max_steps=max_steps, side=side)
    write = WRITERS.get(Path(path).suffix.lower())
    if write is None:
        raise ValueError(f"A movie is saved as {' or '.join(WRITERS)}, but the path is {path}.")
    if episode < 0 or not 1 <= fps <= 50:
        raise ValueError(f"Need episode >= 0 and fps from 1 to 50, but got {episode} and {fps}.")
    env = agent.env if env is None else env
    play = partial(shots, agent, env, lambda _: True, side, seed, episode, max_steps, act)
    options = dict(options or {})
    if method == "object_masking" and "objects" not in options:
        raise NotApplicableError(
            "A movie does not follow the game's objects. Use another method, or draw "
            "overlay(object_masking(agent, rows).over(rows))."
        )
    for name in ("fill", "baseline"):
        if isinstance(options.get(name), str) and options[name] == "mean":
            options[name] = _mean_observation(play())
    with replacing(path) as temporary, tempfile.TemporaryFile(dir=temporary.parent) as spool:
        reel = _Reel(spool)
        played = play()
        for batch in iter(lambda: _next_steps(played), []):
            inputs = _inputs(batch)
            method = method or usual_method(agent, inputs)
            reel.add(batch, actor_and_critic(agent, inputs, method, **options))
            batch.clear()  # Or it would be held while the next is played.
        write(temporary, reel.frames(), fps)
    return Movie(Path(path), str(method), reel.steps, reel.limits)


def _mean_observation(played: Iterator[Shot]) -> tree.Tree:
    """Of the whole episode, since a mean of the steps in hand would change along the movie."""
    total, count = None, 0
    for batch in iter(lambda: _next_steps(played), []):
        sums = tree.map_leaves(lambda x: x.sum(0, dtype=torch.float64), _inputs(batch).obs)
        total = tree.map_leaves(torch.add, total, sums) if count else sums
        count += len(batch)
    return tree.map_leaves(lambda x: x / count, total)


def _next_steps(played: Iterator[Shot]) -> list[Shot]:
    batch = list(islice(played, STEPS_AT_ONCE))
    if batch and batch[-1].ending == "diverged":
        raise DivergedError(f"The agent's output is NaN or infinite at step {batch[-1].step}.")
    return [shot for shot in batch if shot.tick is not None]


def _inputs(batch: Sequence[Shot]) -> Inputs:
    steps = [shot.tick.inputs for shot in batch if shot.tick is not None]
    names = [each.name for each in fields(Inputs) if each.name != "episode"]
    return Inputs(*(tree.concatenate([getattr(step, name) for step in steps]) for name in names))


class _Reel:
    """Each step's screen and maps, kept in a file until the scales are known."""

    def __init__(self, spool: IO[bytes]) -> None:
        self.spool, self.steps = spool, 0
        self.peaks: dict[str, list[float]] = {}
        self.sizes = torch.zeros(())
        self.names: list[str] = []
        self.region: Region | None = None

    @property
    def limits(self) -> dict[str, float]:
        return {head: float(limits_of(torch.tensor(x)).max()) for head, x in self.peaks.items()}

    def add(self, batch: Sequence[Shot], heads: dict[str, Saliency]) -> None:
        actor, maps = heads["actor"], [each.maps() for each in heads.values()]
        name, axes = actor.part(), actor.axes()
        if name not in tree.named_leaves("obs", actor.obs):
            raise ValueError("A movie shows maps over the observation, so it takes no site=.")
        planes = as_planes(tree.named_leaves("obs", actor.obs)[name], axes)
        if axes is None:
            known = entry_names(actor.values, plain_name(batch[0].game)) if name == "obs" else {}
            self.names, self.sizes = (
                list(known) or actor.names(),
                self.sizes + maps[0].abs().sum(0)[0],
            )
        elif not self.steps:
            self.region = locate(planes, [shot.picture for shot in batch])
        for head, values in zip(heads, maps, strict=True):
            self.peaks.setdefault(head, []).extend(values.abs().amax((1, 2)).tolist())
        for row, shot in enumerate(batch):
            np.save(self.spool, np.asarray(shot.picture))
            np.save(self.spool, np.stack([each[row].float() for each in maps]))
            if axes and self.region is None:
                np.save(self.spool, planes[row].numpy())
        self.steps += len(batch)

    def frames(self) -> Iterator[Image.Image]:
        limits, blank = self.limits, None
        self.spool.seek(0)
        for step in range(self.steps):
            panels = self._panels(list(limits.values()))
            blank = blank or _captioned(panels, limits)
            frame, left = blank.copy(), 0
            for panel in panels:
                frame.paste(panel, (left, CAPTION_HEIGHT))
                left += panel.width + GAP
            _pen(frame).text((2, CAPTION_HEIGHT // 2), f"step {step}", fill="black")
            yield frame

    def _panels(self, limits: Sequence[float]) -> list[Image.Image]:
        screen = Image.fromarray(np.load(self.spool))
        heads = list(zip(torch.from_numpy(np.load(self.spool)), limits, strict=True))
        if self.region is not None:
            return [paint(values, screen, limit, self.region) for values, limit in heads]
        if self.names:
            shown = self.sizes.argsort(descending=True, stable=True)[:MOST_BARS].sort().values
            names = [self.names[entry] for entry in shown.tolist()]
            return [
                screen,
                *(_bars(values[0, shown] / (limit or 1), names) for values, limit in heads),
            ]
        seen = picture_of(torch.from_numpy(np.load(self.spool)))
        return [screen, *(paint(values, seen, limit) for values, limit in heads)]


def _captioned(panels: Sequence[Image.Image], limits: dict[str, float]) -> Image.Image:
    """An empty frame for these panels, of which the last are the heads'. Its sides are even."""
    width = sum(panel.width + GAP for panel in panels) - GAP
    height = max(panel.height for panel in panels) + CAPTION_HEIGHT
    frame, left = Image.new("RGB", (width + width % 2, height + height % 2), "white"), 2
    titles = [f"{head} (scale {limit:.2g})" for head, limit in limits.items()]
    for panel, title in zip(panels, ["environment", *titles][-len(panels) :], strict=True):
        _pen(frame).text((left, 1), title, fill="black")
        left += panel.width + GAP
    return frame


def _bars(shares: Tensor, names: Sequence[str]) -> Image.Image:
    panel = Image.new("RGB", (BARS_WIDTH, BAR_HEIGHT * len(names) + GAP), BACKDROP)
    pen, middle = _pen(panel), BARS_WIDTH // 2
    for line, (name, share) in enumerate(zip(names, shares.clamp(-1, 1).tolist(), strict=True)):
        top, (left, right) = line * BAR_HEIGHT, sorted((middle, middle + share * (middle - GAP)))
        pen.text((GAP, top + 1), name, fill="white")
        colour = RAISES if share > 0 else LOWERS
        pen.rectangle((left, top + BAR_HEIGHT // 2 + 3, right, top + BAR_HEIGHT - 1), colour)
    return panel


def _pen(picture: Image.Image) -> ImageDraw.ImageDraw:
    pen = ImageDraw.Draw(picture)
    pen.fontmode, pen.font = "1", _font()  # Smoothed text would use up a GIF's palette.
    return pen


_font = cache(ImageFont.load_default)
