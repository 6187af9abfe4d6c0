"""Reading what ``--continue``, ``--init-video`` and ``--control-video`` name, and laying out the clip's timeline."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from h3q import spec
from h3q.arithmetic import round_up
from h3q.config import ClipConfig, EditConfig
from h3q.errors import H3QError, printable
from h3q.media.conditions import choose_canvas
from h3q.media.footage import Footage
from h3q.media.masks import load_mask
from h3q.media.notices import Notices
from h3q.media.resize import Size, nearest_on_grid
from h3q.media.track import Interval, Track, silence
from h3q.pipeline.assembly import Assembly
from h3q.pipeline.latents import SavedRun, is_latents_file, load_finished_latents
from h3q.pipeline.soundtrack import load_soundtrack, notice_soundtrack_length, with_soundtrack
from h3q.pipeline.sources import Source, Sources
from h3q.pipeline.timeline import choose_frames, choose_windows
from h3q.sampling.windows import Span

log = logging.getLogger(__name__)

_AUDIO_PADDING_SECONDS = 1 / 120  # the most silence that h3q adds to fill a clip's last frame
_AUDIO_SHORTFALL_SECONDS = 0.25  # by which a recording's sound may stop before its picture without being meant to


class EarlierShot(NamedTuple):
    """The shot that another continues. Its latents don't exist yet."""

    canvas: Size
    span: Span


def load_sources(
    clip: ClipConfig, edit: EditConfig, earlier_shot: EarlierShot | None = None, *, container: str | None = None
) -> Sources:
    """Read what the options name, and lay out the clip's timeline.

    If the output's ``container`` is given, sound that is kept whole is copied into that as it is encoded.
    """
    control = Footage(Notices(edit.control_video)) if edit.control_video else None
    if earlier_shot:
        sources = _continuing(clip, edit, earlier_shot, "the shot before")
    elif edit.continue_from:
        lead = open_source(edit.continue_from)
        if control and not (clip.seconds or clip.video_frames):
            clip = replace(clip, video_frames=_window_to_reach(control.frames, lead, edit))
        sources = _continuing(clip, edit, lead, str(edit.continue_from))
    elif edit.init_video:
        keeps_sound = edit.mask and not (edit.audio_mask or edit.soundtrack)
        sources = _changing(clip, edit, open_source(edit.init_video), container if keeps_sound else None)
    else:
        if control and not (clip.seconds or clip.video_frames):
            clip = replace(clip, video_frames=min(control.frames, spec.MAX_FRAMES))
        frames = choose_frames(clip)
        sources = Sources(choose_windows(clip, edit, frames, continues=False), Assembly.of_latents(Span(0, frames)))
    if control:
        sources = _with_control(sources, control)
    if not edit.soundtrack:
        return sources

    track = load_soundtrack(edit.soundtrack, len(sources.assembly.written))
    notice_soundtrack_length(edit.soundtrack, track, len(sources.assembly.written))
    return with_soundtrack(sources, track, frames_before=0)


def _window_to_reach(frames: int, lead: Source, edit: EditConfig) -> int:
    """Return the length of the window that continues a clip to so many frames in all, and by at least one."""
    return spec.round_frames_up(edit.overlap or spec.DEFAULT_OVERLAP) + max(1, frames - _frames_of(lead))


def _frames_of(lead: Source | EarlierShot) -> int:
    return lead.frames if isinstance(lead, Footage) else lead.span.frames


def _with_control(sources: Sources, control: Footage) -> Sources:
    written = sources.assembly.written
    if sources.lead and control.frames <= sources.timeline.given_frames - written.start:
        raise H3QError(
            f"--control-video runs from the start of the output, and {control.path} ends within the clip that "
            "--continue gives. Give one for the whole output."
        )
    if spec.round_frames_up(control.frames) < len(written):
        held = "%s has %d frames and the clip %d, so its last frame is held"
        log.warning(held, printable(control.path), control.frames, len(written))
    return replace(sources, control=control)


def open_source(path: Path) -> Source:
    """Open a video or saved latents."""
    if path.is_file() and is_latents_file(path):
        saved = load_finished_latents(path)
        if saved.latents.non_finite_streams():
            raise H3QError(f"{path} holds NaN or infinity, which would spread. Give the clip's video instead.")
        return saved
    if path.suffix.lower() == ".png" and "%" in path.name and not path.exists():
        raise H3QError(f"{path} names a sequence of images, which h3q only writes. Give a video or saved latents.")
    return Footage(Notices(path))


def _own_canvas(source: Source | EarlierShot) -> Size:
    if not isinstance(source, Footage):
        return source.canvas
    width, height = source.size
    return choose_canvas(nearest_on_grid(width), nearest_on_grid(height), None)


def _check_canvas(clip: ClipConfig, source: Source | EarlierShot, reason: str) -> Size:
    """Return a source's canvas, and refuse a size option that says otherwise."""
    canvas = _own_canvas(source)
    own_size = source.size if isinstance(source, Footage) else canvas
    for flag, asked, side, own_side in zip(("-W", "-H"), (clip.width, clip.height), canvas, own_size, strict=True):
        if asked and asked != own_side and round_up(asked, spec.GRID) != side:
            raise H3QError(f"{flag} is {asked}, but {reason}, {canvas[0]}x{canvas[1]}. Leave out -W and -H.")
    return canvas


def _notice_fitting(footage: Footage, canvas: Size) -> None:
    footage.notice_cropping(canvas)
    if canvas != footage.size:
        log.warning("%s is resized from %.0fx%.0f to %dx%d", printable(footage.path), *footage.size, *canvas)


def _continuing(clip: ClipConfig, edit: EditConfig, lead: Source | EarlierShot, name: str) -> Sources:
    """Lay out a clip whose first window starts ``overlap`` frames before the end of another."""
    canvas = _check_canvas(clip, lead, f"--continue keeps the size of {name}")
    new_frames = choose_frames(clip)
    timeline = choose_windows(clip, edit, new_frames, continues=True)
    overlap = timeline.overlap
    if isinstance(lead, SavedRun) and lead.shown_frames.stop != lead.span.stop:
        raise H3QError(f"{name} runs on past the end of its clip, to 17k+5 frames. Give --continue the clip itself.")
    lead_frames = _frames_of(lead)
    if lead_frames < overlap:
        remedy = "Give a smaller --overlap" if lead_frames >= spec.LEAD_FRAMES else "Give an image with --init-img"
        raise H3QError(f"--continue needs the {overlap} frames of --overlap, but {name} has {lead_frames}. {remedy}.")

    if isinstance(lead, Footage):  # only its last frames become latents, and the timeline starts with those
        _notice_fitting(lead, canvas)
        given = overlap
        written = range(overlap - lead_frames, new_frames)
        track = lead.load_track() or silence()
        kept_audio = ((-math.inf, _end_of_sound(track, lead_frames, overlap)),)
        timeline = replace(timeline, earlier_frames=lead_frames - overlap)
        assembly = Assembly(Span(0, new_frames), written, lead, track, written.start, kept_audio)
    else:
        given = lead.span.stop
        stop = given - overlap + new_frames
        if isinstance(lead, EarlierShot):
            assembly = Assembly(Span(given - overlap, stop), range(given, stop))
        else:
            assembly = Assembly.of_latents(Span(lead.span.start, stop))
    if max(assembly.span.stop, len(assembly.written)) > spec.MAX_FRAMES:
        raise H3QError(f"{name} and the new part run over 300 s, the limit. Give a shorter length, or trim the clip.")
    timeline = replace(timeline, given_frames=given, first_frame=assembly.span.start)
    return Sources(timeline, assembly, canvas, lead=None if isinstance(lead, EarlierShot) else lead)


def _end_of_sound(track: Track, frames: int, overlap: int) -> float:
    """Return the second at which generated sound takes over from a video's, before any gap at its end."""
    seconds = frames / spec.FPS
    stops_early = 0 < seconds - track.seconds <= min(_AUDIO_SHORTFALL_SECONDS, overlap / spec.FPS / 2)
    return (track.seconds if stops_early else seconds) - _AUDIO_PADDING_SECONDS


def _changing(clip: ClipConfig, edit: EditConfig, init: Source, copy_into: str | None) -> Sources:
    """Lay out a clip that starts from another. It is made on H3's grid, and then cut to the other's length."""
    if isinstance(init, Footage):
        canvas = choose_canvas(clip.width, clip.height, init.size) if clip.width or clip.height else _own_canvas(init)
        _notice_fitting(init, canvas)
    else:
        canvas = _check_canvas(clip, init, "--init-video's latents keep their size")
    return starting_from(clip, edit, init, canvas, copy_into)


def starting_from(clip: ClipConfig, edit: EditConfig, init: Source, canvas: Size, copy_into: str | None) -> Sources:
    """Lay out a clip with the length and sound of another on a canvas, with any masks.

    ``copy_into`` is the output's container, if the sound is kept as it is.
    """
    own_frames = init.frames if isinstance(init, Footage) else len(init.shown_frames)
    if own_frames == 1:
        raise H3QError(f"{init.path} is a still image, not a video. To start a clip from it, give it as --init-img.")
    frames = spec.round_frames_up(min(own_frames, spec.MAX_FRAMES))
    if clip.seconds or clip.video_frames:
        asked = choose_frames(clip)
        if asked > frames:
            flag = "--seconds" if clip.seconds else "--video-frames"
            raise H3QError(
                f"{flag} asks for {asked} frames, but --init-video has {own_frames}. Leave it out, or use --continue."
            )
        frames = asked

    written = range(min(frames, own_frames))
    assembly = Assembly(Span(0, frames), written)
    if isinstance(init, Footage):
        keeps_every_frame = edit.has_mask and not edit.mask
        track = init.load_track(copy_into if len(written) == own_frames else None) or silence()
        assembly = replace(assembly, footage=init if keeps_every_frame else None, track=track)
    sources = Sources(choose_windows(clip, edit, frames, continues=False), assembly, canvas, init=init)
    if not edit.has_mask:
        return sources
    assembly = replace(assembly, kept_audio=_outside(edit.audio_mask, len(written) / spec.FPS))
    mask = load_mask(edit.mask, canvas, len(written), frames)
    return replace(sources, assembly=assembly, video_mask=mask)


def _outside(repainted: tuple[Interval, ...], seconds: float) -> tuple[Interval, ...]:
    """Return the intervals that lie outside some others, in a clip of so many seconds."""
    kept = []
    position = -math.inf
    for start, stop in sorted(repainted):
        if start >= seconds:
            raise H3QError(
                f"--audio-mask starts at {start:g} s, but --init-video ends at {seconds:.2f}. Start earlier."
            )
        if start > max(position, 0):
            kept.append((position, start))
        position = max(position, stop)
    if position < seconds:
        kept.append((position, math.inf))
    return tuple(kept)
