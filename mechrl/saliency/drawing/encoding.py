"""Writing frames to a movie file one at a time. Pillow's own `save` holds them all."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import GifImagePlugin, Image

GIF_TRAILER = b";"


def _write_gif(path: Path, frames: Iterator[Image.Image], fps: float) -> None:
    with path.open("wb") as file:
        for index, frame in enumerate(frames):
            indexed = frame.quantize(method=Image.Quantize.FASTOCTREE)
            if not index:
                file.writelines(GifImagePlugin.getheader(indexed, info={"loop": 0})[0])
            # Pillow keeps each chunk in a list that only the cycle collector would free.
            chunks = GifImagePlugin.getdata(indexed, duration=1000 / fps, include_color_table=True)
            file.writelines(chunks)
            chunks.clear()
        file.write(GIF_TRAILER)


def _write_mp4(path: Path, frames: Iterator[Image.Image], fps: float) -> None:
    import cv2

    def write(frame: Image.Image) -> None:
        writer.write(cv2.cvtColor(np.asarray(frame), cv2.COLOR_RGB2BGR))

    first = next(frames)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), fps, first.size)
    try:
        if not writer.isOpened():
            raise ValueError("This build of OpenCV cannot write an .mp4. Save a .gif.")
        with ThreadPoolExecutor(1) as encoder:  # It works while the next frame is drawn.
            last = encoder.submit(write, first)
            for frame in frames:
                last.result()
                last = encoder.submit(write, frame)
            last.result()
    finally:
        writer.release()


WRITERS: dict[str, Callable[[Path, Iterator[Image.Image], float], None]] = {
    ".gif": _write_gif,
    ".mp4": _write_mp4,
}
