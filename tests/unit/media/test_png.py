"""The PNG writer, read back by Pillow and by zlib."""

import io
import zlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from h3q.media.png import encode_png


@given(
    st.sampled_from([1, 2, 63, 64, 65, 128, 200]), st.integers(1, 40), st.sampled_from([1, 2, 256]), st.text('a{"\n')
)
def test_any_image_and_text_read_back_the_same(height, width, levels, text):
    pixels = np.random.default_rng(width).integers(256 - levels, 256, (height, width, 3), dtype=np.uint8)[:, ::-1]
    contents = encode_png(pixels, {"Comment": text, "Software": "h3q"})
    Image.open(io.BytesIO(contents)).verify()  # each chunk's checksum
    image = Image.open(io.BytesIO(contents))
    assert (image.mode, image.info) == ("RGB", {"Comment": text, "Software": "h3q"})
    assert np.array_equal(image, pixels)
    stream = contents[contents.index(b"IDAT") + 4 : contents.rindex(b"IEND") - 8]
    assert len(zlib.decompress(stream)) == height * (1 + 3 * width)  # Pillow doesn't check the stream's end
