"""Putting a clip together from what was decoded and from the original frames and sound that it keeps."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

import torch
from torch import Tensor

from h3q import spec
from h3q.media.footage import Footage
from h3q.media.resize import Size
from h3q.media.track import Interval, Track, splice
from h3q.sampling.windows import Span

ALWAYS: Interval = (-math.inf, math.inf)


@dataclass(frozen=True, eq=False)
class Assembly:
    """Where each frame and sample of an output comes from. Frames are counted on the latents' timeline."""

    span: Span  # of the latents
    written: range  # it starts below 0 if a video that is continued is longer than the overlap
    footage: Footage | None = None  # the output begins with its frames
    track: Track | None = None  # the original sound
    track_start: int = 0  # the frame at which that begins
    kept_audio: tuple[Interval, ...] = ()  # on the track's clock

    @staticmethod
    def of_latents(span: Span) -> "Assembly":
        """Return the assembly of a clip that is just its latents, decoded."""
        return Assembly(span, range(span.start, span.stop))

    @property
    def decoded_frames(self) -> range:
        """The frames of the output that come from the latents."""
        return self.written[self.footage.frames :] if self.footage else self.written

    @property
    def keeps_track(self) -> bool:
        """Whether any of the output's sound is the original's."""
        return self.track is not None and bool(self.kept_audio)

    @property
    def decodes_audio(self) -> bool:
        """Whether any of the output's sound comes from the latents."""
        return self.track is None or ALWAYS not in self.kept_audio

    @property
    def sample_rate(self) -> int:
        """The output's: that of any original sound that it keeps, but no less than that of any that is generated."""
        if self.track is None or not self.keeps_track:
            return spec.SAMPLE_RATE
        return max(self.track.rate, spec.SAMPLE_RATE) if self.decodes_audio else self.track.rate

    def video(self, canvas: Size, decoded: Iterator[Tensor]) -> Generator[Tensor, None, None]:
        """Yield the output's chunks of frames, given the decoder's, which are read only if they are needed."""
        if self.footage:
            with closing(self.footage.read(canvas, range(len(self.written) - len(self.decoded_frames)))) as frames:
                for frame in frames:
                    yield torch.from_numpy(frame)[None]
        wanted = self.decoded_frames
        position = self.span.start
        for chunk in decoded if wanted else ():
            part = chunk[max(0, wanted.start - position) : max(0, wanted.stop - position)]
            position += len(chunk)
            if len(part):
                yield part

    def audio(self, decoded: Tensor | None, frames: range) -> Track:
        """Return the sound of some frames, given the decoder's ``[2, samples]`` if ``decodes_audio``."""
        track_frame = frames.start - self.track_start
        original = self.track.during(track_frame, track_frame + len(frames)) if self.track else None
        if decoded is None:
            assert original is not None
            assert self.track is not None
            return original._replace(copy=self.track.copy) if frames == self.written else original

        first_decoded_frame = self.span.audio.start * spec.FPS / spec.AUDIO_LATENTS_PER_SECOND
        start = frames.start - first_decoded_frame
        generated = Track(decoded.clamp(-1, 1))
        if original is None or not self.keeps_track:
            return generated.during(start, start + len(frames))
        original = original.at_rate(self.sample_rate)
        first_sample = round(start * original.rate / spec.FPS)
        generated = generated.at_rate(original.rate).cut(first_sample, first_sample + original.samples.shape[1])
        elapsed = track_frame / spec.FPS
        return splice(generated, original, [(begin - elapsed, end - elapsed) for begin, end in self.kept_audio])
