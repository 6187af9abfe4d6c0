"""What a shot list keeps between runs, in ``NAME.shots/``: each shot's latents, and the seeds that were drawn.

Latents are named by a hash of their settings, so they are found again wherever their shot moves in the list.
"""

import json
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from h3q.checkpoint.io.json_file import read_json
from h3q.config import RANDOM_SEED
from h3q.digests import DIGITS, short_digest
from h3q.errors import H3QError
from h3q.media.clip_formats import FORMATS
from h3q.outputs import atomic_write
from h3q.pipeline.arguments import Piece
from h3q.pipeline.jobs import draw_seed
from h3q.pipeline.latents import SUFFIX, WINDOWS_SUFFIX, load_latents
from h3q.pipeline.record import read_clip_settings

_LATENTS = re.compile(rf"([0-9a-f]{{{DIGITS}}})({re.escape(SUFFIX)}|{re.escape(WINDOWS_SUFFIX)})")


def folder_of(piece: Piece) -> Path:
    """Return the folder, which outputs that differ only in their suffix share."""
    return piece.path.with_suffix(".shots")


def choose_seeds(piece: Piece) -> list[int]:
    """Return each shot's seed. One that is -1 is drawn once, and is then kept for as long as its prompt is."""
    path = folder_of(piece) / "seeds.json"
    drawn = {}
    with suppress(H3QError):
        drawn = read_json(path)
    before = dict(drawn)
    seeds = []
    repeats: Counter[str] = Counter()
    for call in piece.shots:
        [prompt], [seed] = call.prompts, call.clip.seed
        if seed == RANDOM_SEED:
            repeats[prompt] += 1
            key = short_digest(f"{repeats[prompt]} {prompt}")
            if type(drawn.get(key)) is not int or not 0 <= drawn[key] < 2**64:
                drawn[key] = draw_seed(seed)
            seed = drawn[key]
        seeds.append(seed)
    if drawn != before and not piece.shots[0].output.dry_run:
        with atomic_write(path, force=True) as partial:
            partial.write_text(json.dumps(drawn))
    return seeds


def remove_unused_latents(piece: Piece, list_id: str, shot_ids: Collection[str]) -> None:
    """Remove the latents that this list made for shots that neither it nor a piece in another format now has."""
    used = set(shot_ids)
    for suffix in FORMATS:
        with suppress(H3QError, KeyError, TypeError):
            used |= {shot["id"] for shot in read_clip_settings(piece.path.with_suffix(suffix))["shots"]}
    for path in folder_of(piece).iterdir():
        match = _LATENTS.fullmatch(path.name)
        if match and match[1] not in used:
            with suppress(H3QError):
                if load_latents(path).settings.get("shot_list") == list_id:
                    path.unlink()
