"""Which keyframes and references a request may have."""

import pytest

import h3q
from h3q.media import read as media
from support.helpers import write_media


def test_limits_and_bad_files(tmp_path):
    short, long = write_media(tmp_path / "short.mkv", 1), write_media(tmp_path / "long.mkv", 8, 2)
    (junk := tmp_path / "junk.png").write_text("<html>")
    for message, arguments in {
        "at most 9": (None, None, [junk] * 10, [], []),
        "at most 12": (None, None, [junk] * 9, [junk] * 3, [junk]),
        "only beside": (None, None, [], [], [long]),
        "one kind or the other": (junk, None, [junk], [], []),
        r"short\.mkv runs 1\.0 s": (None, None, [], [short], []),
        r"16\.0 s in all": (None, None, [], [long, long], []),
        r"junk\.png can't be read": (junk, None, [], [], []),
        r"gone\.mp4 can't be read": (None, None, [], [tmp_path / "gone.mp4"], []),
    }.items():
        with pytest.raises(h3q.H3QError, match=message):
            media.load_media(*arguments)
