"""The standard Atari pipeline in one wrapper, for speed."""

from typing import Any

import cv2
import gymnasium as gym
import numpy as np

from mechrl.rollouts.environments import Env, env_name, is_atari, make_env

SIZE, STACK, SKIP, MOST_NOOPS = 84, 4, 4, 30
# Shrinking 210 rows to 84 turns each band of 5 rows into 2, without regard to its neighbours.
BANDS, HEIGHT, WIDTH = 42, 210, 160


def make_atari(env_id: str, *, pad_with_first: bool = False) -> Env:
    """Four stacked 84x84 grey frames, with one decision in four, whole games and true rewards.

    The frames are those of Gymnasium's `AtariPreprocessing` under `FrameStackObservation`, padded
    with zeros or with the first frame, and sticky actions are the id's own.
    """
    game: Any = make_env(env_id, repeat_action_probability=0.0).unwrapped
    sticky = gym.spec(game.spec.id).kwargs.get("repeat_action_probability", 0.25)
    return AtariFrames(game, sticky, pad_with_first)


def set_game_mode(env: Env, mode: int | None = None, difficulty: int | None = None) -> None:
    """Move an Atari game's switches, for all episodes from its next reset on."""
    game: Any = env.unwrapped
    if not is_atari(env):
        raise ValueError(f"Only Atari games have modes, and {env_name(env)} is not one.")
    for what, wanted, offered in (
        ("mode", mode, game.ale.getAvailableModes()),
        ("difficulty", difficulty, game.ale.getAvailableDifficulties()),
    ):
        if wanted is not None and wanted not in offered:
            raise ValueError(f"{env_name(env)} has no {what} {wanted!r}, only {offered}.")
        if wanted is not None:
            setattr(game, f"_game_{what}", wanted)
    game.load_game()
    if env.has_wrapper_attr("note_start"):
        env.get_wrapper_attr("note_start")()


class AtariFrames(gym.Wrapper[Any, Any, Any, Any]):
    """Drives the emulator directly, and draws sticky actions itself.

    Seeding the emulator's own generator means loading the ROM again, which takes as long as 200 steps.
    """

    stack_size = STACK

    def __init__(self, game: Any, sticky: float, pad_with_first: bool) -> None:
        super().__init__(game)
        self.observation_space = gym.spaces.Box(0, 255, (STACK, SIZE, SIZE), np.uint8)
        self._ale, self._sticky, self._pad_with_first = game.ale, sticky, pad_with_first
        if tuple(self._ale.getScreenDims()) != (HEIGHT, WIDTH):
            raise ValueError(f"{game.spec.id} has another screen size. Use Gymnasium's wrappers.")
        self._actions = [action.value for action in game._action_set]
        self.note_start()
        self._screens = np.zeros((2, HEIGHT, WIDTH), np.uint8)
        self._shown = np.zeros((BANDS, HEIGHT * WIDTH // BANDS), np.uint8)
        self._frame = np.zeros((BANDS, SIZE * SIZE // BANDS), np.uint8)
        self._stack = np.zeros((STACK, SIZE, SIZE), np.uint8)
        self._held = 0

    def note_start(self) -> None:
        """Begin each episode as the emulator now begins a game."""
        self._ale.reset_game()
        self._start = self._ale.cloneState(include_rng=True)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self._ale.restoreState(self._start)
        self._held = 0
        for _ in range(self.np_random.integers(1, MOST_NOOPS + 1)):
            self._ale.act(0)
        self._ale.getScreenGrayscale(self._screens[0])
        self._screens[1] = 0
        first = self._shrink()
        self._stack = np.stack([first * self._pad_with_first] * (STACK - 1) + [first])
        return self._stack, {"lives": self._ale.lives()}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        ale, reward = self._ale, 0
        for frame, draw in enumerate(self.np_random.random(SKIP).tolist()):
            if draw >= self._sticky:
                self._held = self._actions[action]
            reward += ale.act(self._held)
            if ale.game_over():
                break
            if frame >= SKIP - 2:
                ale.getScreenGrayscale(self._screens[SKIP - 1 - frame])
        self._stack = np.concatenate([self._stack[1:], self._shrink()[None]])
        ended = ale.game_over(with_truncation=False), ale.game_truncated()
        return self._stack, float(reward), *ended, {"lives": ale.lives()}

    def _shrink(self) -> np.ndarray:
        """The brighter of the last two screens at 84x84. Only the bands that changed are redone."""
        last, before = self._screens
        screen = np.maximum(last, before, out=last).reshape(BANDS, -1)
        changed = np.flatnonzero((screen != self._shown).any(1))
        if len(changed):
            self._shown[changed] = bands = screen[changed]
            size = (SIZE, len(changed) * SIZE // BANDS)
            small = cv2.resize(bands.reshape(-1, WIDTH), size, interpolation=cv2.INTER_AREA)
            self._frame[changed] = small.reshape(len(changed), -1)
        return self._frame.reshape(SIZE, SIZE)
