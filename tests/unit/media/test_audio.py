"""Audio keeps its place in time, whatever its format, gaps and offset from the video."""

from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from av.stream import Disposition

from h3q.errors import H3QError
from h3q.media.audio import load_audio
from h3q.media.video import load_video
from support import media_files as media
from support.media_files import RATE, quadrants, tone, write_audio, write_media, write_video

FRAMES = [quadrants()] * 6  # 3 s


def soundtrack(path):
    return load_video(path, lambda width, height: (64, 32)).audio


def stereo(*pieces):
    return torch.from_numpy(np.hstack(pieces) / 32768).float().expand(2, -1)


def silence(seconds):
    return tone(seconds, 0)


def pitch(audio, start, stop):
    spectrum = torch.fft.rfft(audio[0, round(start * RATE) : round(stop * RATE)]).abs()
    return spectrum.argmax().item() / (stop - start)


@pytest.mark.parametrize(("layout", "rate"), [("mono", 8000), ("stereo", 44100), ("5.1", 48000)])
def test_every_layout_and_rate(tmp_path, notices, layout, rate):
    path = write_media(tmp_path / "a.mkv", fps=2, layout=layout, rate=rate)
    for audio in (load_audio(path), soundtrack(path)):
        assert audio.shape == (2, 64000)
        assert torch.fft.rfft(audio).abs().argmax(1).tolist() == [880, 880]
        assert 0.23 < audio.abs().max() <= 1
    assert not notices()


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [
        ("a.m4a", "aac", 44100),
        ("a.mka", "aac", 44100),
        ("a.ts", "aac", 48000),
        ("a.mp3", "libmp3lame", 22050),
        ("a.webm", "libopus", 48000),
        ("a.ogg", "libopus", 48000),
        ("a.flac", "flac", 44100),
    ],
)
def test_rounded_timestamps_are_not_taken_for_gaps(tmp_path, notices, name, codec, rate):
    path = write_audio(tmp_path / name, [(0, tone(2, 440, rate))], codec, rate, "stereo")
    resampler = av.AudioResampler("fltp", "stereo", RATE)
    with av.open(path) as file:
        pieces = [piece.to_ndarray() for frame in [*file.decode(audio=0), None] for piece in resampler.resample(frame)]
    assert np.array_equal(load_audio(path), np.hstack(pieces))
    assert not notices()


def test_gaps_stay_as_silence(tmp_path):
    first, second, third = tone(0.2, 300), tone(1, 500), tone(1, 700)
    path = write_video(tmp_path / "a.mkv", FRAMES, audio=[(0, first), (0.6, second), (1.65, third)])
    expected = stereo(first, silence(0.4), second, silence(0.05), third)
    assert torch.equal(load_audio(path), expected)
    assert torch.equal(soundtrack(path), expected)


def test_an_overlap_is_cut_so_that_what_follows_keeps_its_place(tmp_path, notices):
    first, second = tone(1, 300), tone(1.5, 500)
    with av.open(tmp_path / "a.mkv", "w") as file:
        track = file.add_stream("pcm_s16le", rate=RATE, layout="mono")
        for start, samples in [(0, first), (0.75, second)]:  # one packet each, since a muxer wants times in order
            packet = av.Packet(samples.tobytes())
            packet.stream = track
            packet.time_base = Fraction(1, RATE)
            packet.pts = packet.dts = round(start * RATE)
            file.mux(packet)
    assert torch.equal(load_audio(tmp_path / "a.mkv"), stereo(first, second[RATE // 4 :]))
    assert ["overlaps" in notice for notice in notices()] == [True]


@pytest.mark.parametrize("suffix", ["mkv", "mov"])
def test_audio_that_starts_after_the_video_keeps_its_delay(tmp_path, suffix):
    samples = tone(2, 500)
    path = write_video(
        tmp_path / f"a.{suffix}", FRAMES, "libx264", "yuv420p", timestamps=range(2, 8), audio=[(1.5, samples)]
    )
    assert torch.equal(load_audio(path), stereo(silence(0.5), samples))
    assert torch.equal(soundtrack(path), stereo(silence(0.5), samples))


def test_audio_outside_the_video_is_cut_only_from_a_soundtrack(tmp_path, notices):
    before, during, after = tone(2, 300), tone(3, 500), tone(1, 700)
    audio = [(0, np.hstack([before, during, after]))]
    path = write_video(tmp_path / "a.mkv", FRAMES, timestamps=range(4, 10), audio=audio)
    assert torch.equal(load_audio(path), stereo(before, during, after))
    assert not notices()
    assert torch.equal(soundtrack(path), stereo(during))
    early, late = notices()
    assert "before its first frame" in early
    assert "after its last frame" in late


def test_a_change_of_rate_and_layout_part_of_the_way_through(tmp_path):
    first = write_audio(tmp_path / "1.ts", [(0, tone(1.2, 300, 48000))], "mp2", 48000, "mono")
    second = write_audio(tmp_path / "2.ts", [(0, tone(1.2, 900, 44100))], "mp2", 44100, "stereo")
    (tmp_path / "a.ts").write_bytes(first.read_bytes() + second.read_bytes())
    audio = load_audio(tmp_path / "a.ts")
    assert audio.shape[1] / RATE == pytest.approx(2.4, abs=0.06)
    assert pitch(audio, 0, 1) == 300
    assert pitch(audio, 1.25, 2.25) == 900


def test_cover_art_is_not_video(tmp_path, notices):
    samples = tone(2, 500)
    with av.open(tmp_path / "a.flac", "w") as file:
        track = file.add_stream("flac", rate=RATE, layout="mono")
        cover = media.add_video(file, FRAMES, "png", "rgb24")
        cover.disposition = Disposition.attached_pic.value
        file.mux(media.encode_video(cover, FRAMES[:1]))
        file.mux(media.encode_audio(track, [(0, samples)]))
    assert torch.equal(load_audio(tmp_path / "a.flac"), stereo(samples))
    assert not notices()
    with pytest.raises(H3QError, match="Give it as --ref-audio"):
        soundtrack(tmp_path / "a.flac")


def write_two_tracks(path, first_codec, default):
    with av.open(path, "w") as file:
        tracks = [file.add_stream(codec, rate=RATE, layout="mono") for codec in (first_codec, "pcm_s16le")]
        tracks[default].disposition = Disposition.default.value
        for track, hertz in zip(tracks, (300, 500), strict=True):
            file.mux(media.encode_audio(track, [(0, tone(2, hertz))]))
    return path


def test_the_default_of_several_tracks_is_used(tmp_path, notices):
    assert torch.equal(load_audio(write_two_tracks(tmp_path / "a.mkv", "flac", default=1)), stereo(tone(2, 500)))
    assert ["2 audio tracks, and only number 2" in notice for notice in notices()] == [True]


def test_a_track_with_no_decoder_is_passed_over(tmp_path):
    """iPhones record spatial audio, which FFmpeg can't decode, beside a stereo track."""
    path = write_two_tracks(tmp_path / "a.mkv", "flac", default=0)
    path.write_bytes(path.read_bytes().replace(b"A_FLAC", b"A_NONE"))
    assert torch.equal(load_audio(path), stereo(tone(2, 500)))


def test_tags_that_are_not_utf_8(tmp_path):
    path = write_audio(tmp_path / "a.wav", [(0, tone(2, 500))])
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"\xe9t\xe9 "))
    assert torch.equal(load_audio(path), stereo(tone(2, 500)))


def test_refusals(tmp_path):
    for path, cause in [
        (write_audio(tmp_path / "short.wav", [(0, tone(1, 500))]), "2 s or more"),
        (write_audio(tmp_path / "long.wav", [(0, tone(20, 500))]), "Trim it"),
        (write_audio(tmp_path / "gap.mka", [(0, tone(1, 500)), (36000, tone(1, 500))]), "Trim it"),
        (write_video(tmp_path / "late.mkv", FRAMES, audio=[(36000, tone(2, 500))]), "Trim it"),
        (write_video(tmp_path / "silent.mkv", FRAMES), "has no sound"),
        (tmp_path / "absent.wav", "can't be read"),
    ]:
        with pytest.raises(H3QError, match=cause):
            load_audio(path)


def test_tags_that_are_not_utf8_do_no_harm(tmp_path):
    path = write_audio(tmp_path / "a.mka", [(0, tone(2, 440))])
    expected = load_audio(path)
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"\xff\xe9a\xe9"))
    assert torch.equal(load_audio(path), expected)
