"""Copying a video's audio packets into an output."""

import av
import numpy as np
import pytest
import torch

from h3q.media.audio import load_track
from h3q.media.clip_formats import FORMATS
from h3q.media.footage import Footage
from h3q.media.notices import Notices
from h3q.media.write import writing_video
from support.clips import audio_packets, moving_bar
from support.media_files import add_video, encode_audio, encode_video, tone

RATE = 48000
FRAMES = moving_bar(12)


def source(path, codec, layout="stereo", pieces=((0, 0.5),), first_frame=0):
    """Write half a second of video. Each piece of its sound is a start and a length, in seconds."""
    with av.open(str(path), "w") as file:
        video = add_video(file, FRAMES, "libx264", "yuv420p", rate=24)
        audio = file.add_stream(codec, rate=RATE, layout=layout)
        file.mux(encode_video(video, FRAMES, range(first_frame, first_frame + len(FRAMES))))
        file.mux(encode_audio(audio, [(start, tone(seconds, 440, RATE)) for start, seconds in pieces]))
    return path


def written(clip, suffix):
    clip_format = FORMATS[suffix]
    track = Footage(Notices(clip)).load_track(clip_format.container)
    with writing_video(output := clip.with_name(f"out{suffix}"), 64, 32, track, "", clip_format) as write:
        write(torch.from_numpy(FRAMES))
    return output


def audio_of(path):
    with av.open(str(path)) as clip:
        assert next(clip.decode(video=0)).time == 0
        context = clip.streams.audio[0].codec_context
        return context.codec.canonical_name, context.layout.nb_channels


def assert_same(copied, original, shift=0.0):
    assert [data for _, data in copied] == [data for _, data in original]
    assert np.allclose([time + shift for time, _ in copied], [time for time, _ in original], atol=0.002)


@pytest.mark.parametrize(
    ("name", "codec", "layout", "suffix"),
    [
        ("a.mp4", "aac", "5.1", ".mp4"),
        ("a.mp4", "aac", "mono", ".mkv"),
        ("a.mp4", "ac3", "5.1", ".mov"),
        ("a.mkv", "flac", "mono", ".mp4"),
        ("a.mkv", "libopus", "stereo", ".webm"),
    ],
)
def test_the_packets_and_their_times_are_kept(tmp_path, caplog, name, codec, layout, suffix):
    clip = source(tmp_path / name, codec, layout)
    output = written(clip, suffix)
    assert audio_of(output) == audio_of(clip)
    assert_same(audio_packets(output), [packet for packet in audio_packets(clip) if packet[0] < 0.5])
    assert "surround" not in caplog.text


def test_sound_outside_the_frames_is_left_out(tmp_path):
    clip = source(tmp_path / "a.mkv", "aac", pieces=[(0, 2)], first_frame=12)
    packet_seconds = 1024 / RATE
    during = [packet for packet in audio_packets(clip) if 0.4 - packet_seconds < packet[0] < 1]
    assert_same(audio_packets(written(clip, ".mkv")), during, shift=0.5)


def test_a_copys_lead_in_does_not_delay_it_as_a_soundtrack(tmp_path):
    clip = source(tmp_path / "a.mkv", "flac", pieces=[(0, 2)], first_frame=11)
    start = round(11 / 24, 3)  # Matroska keeps milliseconds
    expected = load_track(clip, 2, None).during(24 * start, 24 * start + 6).samples
    heard = load_track(written(clip, ".mkv"), 2, None).during(0, 6).samples
    assert torch.allclose(heard, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("codec", "pieces", "suffix", "own_codec"),
    [
        ("aac", [(0, 0.5)], ".webm", "opus"),
        ("ac3", [(0, 0.5)], ".mp4", "aac"),
        ("pcm_s16le", [(0, 0.5)], ".mp4", "aac"),
        ("pcm_s16le", [(0, 0.1), (0.3, 0.2)], ".mkv", "flac"),
    ],
)
def test_sound_that_cannot_be_copied_is_encoded_in_stereo(tmp_path, caplog, codec, pieces, suffix, own_codec):
    assert audio_of(written(source(tmp_path / "a.mkv", codec, "5.1", pieces), suffix)) == (own_codec, 2)
    assert "surround sound, which is mixed down" in caplog.text
