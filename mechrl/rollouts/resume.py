"""Picking up a recording on disk where it stopped."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from mechrl.rollouts.elsewhere import nearly_equal
from mechrl.rollouts.play import Episode, Player, Tick
from mechrl.rollouts.storage import ROW, open_rollout, read_manifest

# Enough to notice another agent, edit, game or label, and a small part of a long episode.
STEPS_CHECKED = 256


class Earlier:
    """What an earlier run left in a folder.

    Environments cannot be saved in general, so an unfinished episode is played again from its seed
    with the stored actions. That also shows whether this run is the same as the earlier one.
    """

    def __init__(
        self,
        folder: Path,
        settings: Mapping[str, Any],
        player: Player,
        columns: Callable[[Tick], Mapping[str, Tensor]],
    ) -> None:
        self._folder, self._player, self._columns = folder, player, columns
        if ROW in read_manifest(folder)["order"]:
            raise self._differs("it is a copy or a replay")
        self._stored = stored = open_rollout(folder, surplus=True)
        for name, value in json.loads(json.dumps(settings)).items():
            if stored.settings.get(name) != value:
                raise self._differs(
                    f"{name} was {stored.settings.get(name)!r}, and is now {value!r}"
                )
        ids, lengths = stored.episode.unique_consecutive(return_counts=True)
        ends = lengths.cumsum(0)
        over = (stored.terminated | stored.truncated)[ends - 1] | (
            lengths == (settings["max_steps"] or 0)
        )
        self.steps, self.episodes = len(stored), int(ids[-1]) + 1
        self.finished = dict(zip(ids[over].tolist(), lengths[over].tolist(), strict=True))
        spans = map(range, (ends - lengths)[~over].tolist(), ends[~over].tolist())
        self._unfinished = dict(zip(ids[~over].tolist(), spans, strict=True))
        first = player.start(0)
        self._replay(first, range(min(int(lengths[0]), STEPS_CHECKED)))
        player.stop(first)

    def catch_up(self, episode: Episode) -> None:
        """Bring a newly started episode to the step at which the earlier run left it."""
        if episode.index in self._unfinished:
            self._replay(episode, self._unfinished.pop(episode.index))

    def _replay(self, episode: Episode, rows: range) -> None:
        stored = self._stored[rows.start : rows.stop]
        for action in stored.actions:
            if episode.ended:
                raise self._differs(f"episode {episode.index} now ends at step {episode.step}")
            tick = self._player.advance([episode], forced=action)
        now, then = self._columns(tick), stored[-1]
        for name in now.keys() ^ then.columns.keys():
            raise self._differs(f"only one of them has {name}")
        for name, column in now.items():
            if not nearly_equal(column, then.read(name)):
                raise self._differs(
                    f"{name} differs at step {len(rows) - 1} of episode {episode.index}"
                )

    def _differs(self, how: str) -> ValueError:
        return ValueError(
            f"{self._folder} holds a recording that this call would not have made: {how}. "
            "Choose another path; the folder is unchanged."
        )
