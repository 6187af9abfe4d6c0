"""Writing a still image with a comment inside it. ``comment`` reads that back."""

import io
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from h3q.config import DEFAULT_IMAGE_QUALITY
from h3q.errors import H3QError

IMAGE_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}

_JPEG_COMMENT_BYTES = 65_000  # one segment's worth. A longer comment takes several
_JPEG_COMMENT_MARKER = b"\xff\xfe"


def check_image_name(path: Path, quality: int | None) -> None:
    """Refuse an output that isn't named as an image, and a quality for a format that has none."""
    kind = IMAGE_FORMATS.get(path.suffix.lower())
    if kind is None:
        raise H3QError(f"{path} doesn't end in the suffix of an image. Use one of {', '.join(IMAGE_FORMATS)}.")
    if kind == "PNG" and quality is not None:
        raise H3QError(f"--quality is for .jpg and .webp, but -o is {path}. Leave it out.")


def encode_image(image: Image.Image, suffix: str, comment: str, quality: int | None) -> bytes:
    """Return the contents of an image's file. The comment must be ASCII."""
    kind = IMAGE_FORMATS[suffix.lower()]
    if kind == "PNG":
        from h3q.media.png import encode_png  # which imports NumPy, as `h3q --help` must not

        return encode_png(image, {"Comment": comment})
    settings: dict[str, Any] = {"quality": quality or DEFAULT_IMAGE_QUALITY}
    if kind == "WEBP":
        settings["exif"] = Image.Exif()
        settings["exif"][ExifTags.Base.ImageDescription] = comment
    else:
        settings["subsampling"] = "4:4:4"
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return _with_jpeg_comment(file.getvalue(), comment.encode()) if kind == "JPEG" else file.getvalue()


def _with_jpeg_comment(jpeg: bytes, comment: bytes) -> bytes:
    """Insert a comment after the JFIF header. Pillow would refuse one that needs several segments."""
    end_of_header = 4 + int.from_bytes(jpeg[4:6])
    parts = [comment[start : start + _JPEG_COMMENT_BYTES] for start in range(0, len(comment), _JPEG_COMMENT_BYTES)]
    segments = b"".join(_JPEG_COMMENT_MARKER + (len(part) + 2).to_bytes(2) + part for part in parts)
    return jpeg[:end_of_header] + segments + jpeg[end_of_header:]
