"""Reading a picture as a viewer would see it."""

import logging
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from h3q.errors import H3QError, printable
from h3q.media.limits import check_shape

log = logging.getLogger(__name__)


def load_image(path: Path) -> Image.Image:
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as file,
        ):
            check_shape(path, *file.size)
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, too large or not a picture"
        raise H3QError(f"{path} can't be read: {cause}. Give a picture such as a PNG or JPEG.") from error
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these to 255 rather than scale them
        image = Image.fromarray(
            (np.asarray(image) * (255 if image.mode == "F" else 1 / 257)).round().clip(0, 255).astype(np.uint8)
        )
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getextrema()[0] != 255:
            log.warning("%s is partly transparent, so it is laid over white", printable(path))
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")
