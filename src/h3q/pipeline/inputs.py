"""Reading all the files of a call that are not models."""

from dataclasses import dataclass, replace

from h3q.config import FLEX_PRESET
from h3q.errors import H3QError
from h3q.media.condition import Condition
from h3q.media.conditions import Media, choose_canvas, load_media
from h3q.media.footage import Footage
from h3q.media.masks import PixelMask
from h3q.media.resize import reference_video_size
from h3q.option_types import GuideFile
from h3q.pipeline.call import Call
from h3q.pipeline.request import check_tokens
from h3q.pipeline.sources import Sources


@dataclass(frozen=True, eq=False)
class Inputs:
    """A call with its media read."""

    call: Call
    media: Media
    sources: Sources


def load_inputs(call: Call, sources: Sources) -> Inputs:
    """Read the keyframes, guides and references, and fit them to the timeline of the call's sources."""
    width, height = sources.canvas or _size_asked_for(call, sources)
    window_frames = sources.windows[0].frames
    written = sources.assembly.written
    files = call.media
    if files.end_img and written.stop != sources.frames and call.upscaling:
        files = replace(files, end_img=None, guides=(GuideFile(-1, files.end_img),))
    if files.end_img and written.stop != sources.frames:
        raise H3QError(
            f"--end-img would lie past the end of --init-video, whose {len(written)} frames are not 17k+5. "
            "Pin it with --guide -1:FILE instead."
        )
    for_flex = call.preset is FLEX_PRESET
    media = load_media(files, width, height, window_frames, call.ref_size, len(written), for_flex=for_flex)
    check_tokens(media.width, media.height, window_frames)
    if sources.control:
        sources.control.notice_cropping(media.canvas)
    if call.adapters.control_net and call.edit.mask:
        if not isinstance(sources.init, Footage):
            raise H3QError("--control-net inpaints from frames, but --init-video is latents. Give the clip's video.")
        sources = replace(sources, control_mask=PixelMask(call.edit.mask, media.canvas))
    guides = [_on_timeline(guide, sources) for guide in media.guides]
    return Inputs(call, replace(media, guides=guides), sources)


def _size_asked_for(call: Call, sources: Sources) -> tuple[int | None, int | None]:
    """Return the width and height that were given. Without a keyframe, a control video supplies those that weren't."""
    width, height = call.clip.width, call.clip.height
    if not sources.control or call.media.init_img or call.media.end_img:
        return width, height
    if width or height:
        return choose_canvas(width, height, sources.control.size)
    return reference_video_size(*sources.control.size, "match")


def _on_timeline(guide: Condition, sources: Sources) -> Condition:
    """Return a guide with its frame counted on the timeline rather than in the output."""
    first_written = sources.assembly.written.start
    start = first_written + guide.start_frame
    if start < sources.timeline.given_frames:
        first_new = sources.timeline.given_frames - first_written
        raise H3QError(
            f"--guide is at frame {guide.start_frame}, inside the clip that --continue gives. Frames count from the "
            f"start of the output, so give one from {first_new}, or a negative one."
        )
    return replace(guide, start_frame=start) if first_written else guide
