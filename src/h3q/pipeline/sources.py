"""The existing video and sound that a clip continues or changes, and their places on its timeline."""

from dataclasses import dataclass

from torch import Tensor

from h3q.digests import short_digest
from h3q.media.footage import Footage
from h3q.media.masks import PixelMask
from h3q.media.resize import Size
from h3q.pipeline.assembly import Assembly
from h3q.pipeline.latents import SavedRun
from h3q.sampling.windows import Span, Timeline

Source = Footage | SavedRun


@dataclass(frozen=True, eq=False)
class Sources:
    """What exists of a clip before it is generated, and its length. A plain clip has only the length."""

    timeline: Timeline
    assembly: Assembly
    canvas: Size | None = None  # if a source decides it
    lead: Source | None = None  # what --continue gave
    init: Source | None = None  # what --init-video gave
    video_mask: Tensor | None = None  # over the latents, or 0 everywhere
    has_soundtrack: bool = False
    control: Footage | None = None  # what --control-video gave. Its frames are the output's
    control_mask: PixelMask | None = None  # if a ControlNet inpaints ``init``
    small_canvas: Size | None = None  # of a clip that is upscaled: ``init``, or else a first pass

    @property
    def frames(self) -> int:
        """The end of the timeline."""
        return self.assembly.span.stop

    @property
    def windows(self) -> list[Span]:
        return self.timeline.windows(self.frames)

    @property
    def generated(self) -> Span:
        """The frames that the windows cover."""
        return Span(self.windows[0].start, self.frames)

    @property
    def locks_audio(self) -> bool:
        """Whether the transformer is held to the assembly's ``kept_audio``."""
        return self.has_soundtrack or self.video_mask is not None

    @property
    def encodes_video(self) -> bool:
        return self.encoded_frames > 0

    @property
    def encoded_frames(self) -> int:
        """How many frames the video VAE encodes, in all."""
        passes = sum([isinstance(self.init, Footage), bool(self.control), bool(self.control_mask)])
        lead = self.timeline.overlap if isinstance(self.lead, Footage) else 0
        return lead + passes * self.generated.frames

    @property
    def encodes_audio(self) -> bool:
        return self.assembly.track is not None or self.small_canvas is not None  # which may need silence

    def digests(self) -> list[str]:
        """Return a description of each source that changes whenever its effect does."""
        assembly = self.assembly
        digests = [source.digest for source in (self.lead, self.init) if source]
        if self.control:
            digests.append(f"control {self.control.digest}")
        if self.control_mask:
            digests.append(f"control mask {self.control_mask.digest}")
        if self.video_mask is not None:
            digests.append(_digest(self.video_mask))
        if assembly.track:
            start = min(assembly.written.start, assembly.span.start) - assembly.track_start
            used = assembly.track.during(start, self.frames + 1 - assembly.track_start)
            digests.append(f"{_digest(used.samples)} at {used.rate} Hz from frame {start}")
        if digests:
            digests.append(f"{assembly.written}, keeping {assembly.kept_audio}")
        return digests


def _digest(values: Tensor) -> str:
    return short_digest(values.contiguous().numpy().data)
