"""Pictures inside the page, within a number of bytes."""

import base64
import io
from collections.abc import Sequence

from PIL import Image

# A picture's header stays the same size, so the pixels must shrink by more than the excess.
MARGIN = 0.9


def data_uris(pictures: Sequence[Image.Image], most_bytes: int) -> list[str]:
    """Each as the `src` of an image. If together they are too long, all are scaled down alike."""
    scale, uris = 1.0, list(map(_data_uri, pictures))
    while (size := sum(map(len, uris))) > most_bytes and scale * max(pictures[0].size) > 1:
        scale *= MARGIN * (most_bytes / size) ** 0.5
        sizes = ([max(round(scale * side), 1) for side in each.size] for each in pictures)
        uris = [_data_uri(x.resize((w, h))) for x, (w, h) in zip(pictures, sizes, strict=True)]
    return uris


def _data_uri(picture: Image.Image) -> str:
    file = io.BytesIO()
    # A game's few flat colours are smaller, and sharper, without loss.
    is_flat = picture.getcolors(64) is not None
    picture.save(file, "webp", lossless=is_flat, quality=20 if is_flat else 80, method=1)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
