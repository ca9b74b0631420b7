"""Rendering episodes, and showing two agents side by side from the same start."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
from PIL import Image, ImageDraw

from mechrl.core.actions import Act
from mechrl.core.agent import Agent
from mechrl.core.errors import DivergedError, NotApplicableError, require_memory, require_positive
from mechrl.core.files import PathLike, replacing
from mechrl.rollouts.branching import LocalPool, revisit
from mechrl.rollouts.environments import Env, EnvSource, env_name
from mechrl.rollouts.foraging import draw_foraging, is_foraging
from mechrl.rollouts.play import Player, Tick
from mechrl.rollouts.rollout import Rollout

CAPTION_HEIGHT, SMALLEST_WIDTH, GAP = 28, 140, 6
# Browsers slow down a GIF whose frames are any shorter than the first of these.
SHORTEST_MS, LONGEST_MS, LAST_FRAME_MS = 20, 400, 1500


class Shot(NamedTuple):
    """The environment before `step`, and the step itself. The closing shot has no step to show."""

    step: int
    picture: Image.Image
    earned: float
    tick: Tick | None
    game: Env
    ending: str = ""


def shots(
    agent: Agent,
    env: EnvSource,
    wanted: Callable[[int], bool],
    side: int,
    seed: int,
    episode: int,
    max_steps: int,
    act: Act | None = None,
) -> Iterator[Shot]:
    """Play one of `evaluate`'s episodes, and render the `wanted` steps and the end."""
    with _on_camera(agent, env) as pool:
        player, game = Player(agent, pool, seed, act), pool.first.unwrapped
        playing, earned, ending = player.start(episode), 0.0, ""
        while not ending:
            step, picture = playing.step, _render(game, side) if wanted(playing.step) else None
            try:
                tick = player.advance([playing])
            except DivergedError:
                ending = "diverged"
                break
            if picture is not None:
                yield Shot(step, picture, earned, tick, game)
            earned += float(tick.rewards[0])
            ending = "ended" if playing.ended else "cut" if playing.step == max_steps else ""
        yield Shot(playing.step, _render(game, side), earned, None, game, ending)


def pictures_of(agent: Agent, env: EnvSource, rows: Rollout, side: int = 320) -> list[Image.Image]:
    """The environment as it looked in each recorded row, at most `side` pixels wide and high.

    Episodes are played again with their recorded actions, and must give the recorded observations.
    """
    require_memory(len(rows) * 4 * side**2, "These pictures", "Take fewer rows.")
    with _on_camera(agent, env) as pool:
        visits = revisit(rows, pool, agent=agent)
        pictures = {(index, step): _render(game.unwrapped, side) for index, step, game in visits}
    return [pictures[key] for key in zip(rows.episode.tolist(), rows.step.tolist(), strict=True)]


@contextmanager
def _on_camera(agent: Agent, env: EnvSource) -> Iterator[LocalPool]:
    with LocalPool(agent, env, 1) as pool:
        game = pool.first.unwrapped
        if "rgb_array" not in game.metadata.get("render_modes", ()) and not is_foraging(game):
            raise NotApplicableError(f"{env_name(game)} does not render pictures.")
        pool.on_exit.callback(setattr, game, "render_mode", game.render_mode)
        game.render_mode = "rgb_array"
        yield pool


def _render(game: Env, side: int) -> Image.Image:
    if is_foraging(game):
        return draw_foraging(game, side)
    try:
        pixels: Any = game.render()
    except gym.error.DependencyNotInstalled as error:
        raise NotApplicableError(str(error)) from error
    picture = Image.fromarray(pixels)
    picture.thumbnail((side, side))
    return picture


@dataclass(frozen=True)
class Video:
    """A GIF that shows every `stride`-th step. For each agent: its return, steps and ending."""

    gif: bytes = field(repr=False)
    stride: int
    returns: list[float]
    steps: list[int]
    endings: list[str]

    @property
    def data_uri(self) -> str:
        """The `src` of an image that needs no other file."""
        return f"data:image/gif;base64,{base64.b64encode(self.gif).decode()}"

    def save(self, path: PathLike) -> None:
        if Path(path).suffix.lower() != ".gif":
            raise ValueError(f"A video is saved as a .gif, but the path is {path}.")
        with replacing(path) as temporary:
            temporary.write_bytes(self.gif)

    def _repr_html_(self) -> str:
        return f'<img src="{self.data_uri}" alt="Two agents from the same start">'


def side_by_side(
    original: Agent,
    steered: Agent,
    env: EnvSource = None,
    *,
    seed: int = 0,
    episode: int = 0,
    max_steps: int = 1000,
    names: tuple[str, str] = ("original", "steered"),
    act: Act | None = None,
    side: int = 320,
    max_frames: int = 250,
    max_bytes: int = 5_000_000,
) -> Video:
    """A GIF of two agents in the same episode of those that `compare` plays with this seed.

    Steps are skipped evenly to keep within `max_frames` and `max_bytes`, and no picture is larger than
    `side` pixels. An agent that finishes first, or diverges, holds its last picture.
    """
    require_positive(max_steps=max_steps, side=side, max_frames=max_frames, max_bytes=max_bytes)
    if max_frames < 2 or episode < 0:
        raise ValueError(f"Need max_frames >= 2 and episode >= 0, but got {max_frames}, {episode}.")
    held = min(max_frames, max_steps + 1) * side**2 * 10  # Two clips, and the GIF's own frames.
    require_memory(held, "The video", "Lower side= or max_frames=.")
    env = original.env if env is None else env
    clips = [_Clip(max_frames), _Clip(max_frames)]
    for clip, agent in zip(clips, (original, steered), strict=True):
        for shot in shots(agent, env, clip.wants, side, seed, episode, max_steps, act):
            clip.add(shot)
    ends, stride = [clip.end for clip in clips], max(clip.stride for clip in clips)
    while len(gif := _encode(clips, names, stride)) > max_bytes:
        if stride >= max(end.step for end in ends):
            raise ValueError(f"Two frames take over max_bytes={max_bytes:,}. Lower side=.")
        stride *= 2
    returns, steps = [end.earned for end in ends], [end.step for end in ends]
    return Video(gif, stride, returns, steps, [end.ending for end in ends])


def preview(original: Agent, steered: Agent, env: EnvSource = None, **options: Any) -> Video:
    """A `side_by_side` of at most 300 kB, to embed in a page by its `data_uri`."""
    small: dict[str, Any] = {"side": 210, "max_frames": 100, "max_steps": 200, "max_bytes": 300_000}
    return side_by_side(original, steered, env, **{**small, **options})


class _Clip:
    """Evenly spaced shots of an episode of unknown length: when full, it drops every other one."""

    end: Shot

    def __init__(self, most: int) -> None:
        self.most, self.stride = most, 1
        self.shots: dict[int, Shot] = {}

    def wants(self, step: int) -> bool:
        return step % self.stride == 0

    def add(self, shot: Shot) -> None:
        if shot.tick is None:
            self.end = shot
            return
        self.shots[shot.step] = shot._replace(tick=None)
        if len(self.shots) >= self.most:
            self.stride *= 2
            self.shots = {step: kept for step, kept in self.shots.items() if self.wants(step)}


def _encode(clips: Sequence[_Clip], names: Sequence[str], stride: int) -> bytes:
    last = max(clip.end.step for clip in clips)
    steps = [*range(0, last, stride), last]
    frames = (_compose([clip.shots.get(step, clip.end) for clip in clips], names) for step in steps)
    pace = 1000 * stride / (clips[0].end.game.metadata.get("render_fps") or 30)
    durations = [int(min(max(pace, SHORTEST_MS), LONGEST_MS))] * (len(steps) - 1) + [LAST_FRAME_MS]
    file = io.BytesIO()
    next(frames).save(file, "gif", save_all=True, append_images=frames, duration=durations, loop=0)
    return file.getvalue()


def _compose(pair: Sequence[Shot], names: Sequence[str]) -> Image.Image:
    width = max(SMALLEST_WIDTH, *(shot.picture.width for shot in pair)) + GAP
    height = max(shot.picture.height for shot in pair) + CAPTION_HEIGHT
    frame = Image.new("RGB", (width * len(pair) - GAP, height), "white")
    pen = ImageDraw.Draw(frame)
    pen.fontmode = "1"  # Smoothed text would use up the palette.
    for place, (shot, name) in enumerate(zip(pair, names, strict=True)):
        frame.paste(shot.picture, (place * width, CAPTION_HEIGHT))
        title = f"{name} ({shot.ending})" if shot.ending else name
        caption = f"{title}\nstep {shot.step}   return {shot.earned:.4g}"
        pen.text((place * width + 2, 0), caption, fill="black", spacing=2)
    return frame.quantize(method=Image.Quantize.FASTOCTREE)
