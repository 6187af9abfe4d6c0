"""Windows and ``--continue``. ``meaning/`` checks what they show."""

import numpy as np
import pytest
import torch
from PIL import Image

import h3q
from h3q.config import ClipConfig, EditConfig
from h3q.option_types import WINDOW
from h3q.pipeline import denoise
from h3q.pipeline.timeline import choose_windows
from support.clips import frames_of, moving_bar, samples_of, write_clip
from support.media_files import tone, write_video
from support.runs import count_calls, same_latents, steps_and_clip, stop_after

SIZE = {"width": 64, "height": 32, "steps": 2}
LONG = SIZE | {"video_frames": 73, "window": 39}  # three windows


@pytest.fixture(scope="module")
def pipeline(model_folder):
    return h3q.Pipeline(model_folder, progress=False)


@pytest.fixture(scope="module")
def long_clip(pipeline, tmp_path_factory):
    return pipeline.generate("A fox.", tmp_path_factory.mktemp("long") / "a.mkv", **LONG)


def test_only_a_clip_past_15_s_gets_windows_by_default():
    def window(frames, seconds=None, **options):
        return choose_windows(ClipConfig(seconds=seconds), EditConfig(**options), frames, continues=False).window

    assert [window(362), window(379), window(7213)] == [None, 209, 277]
    assert [window(396, window=384), window(124, window=39)] == [None, 39]
    assert [window(736, 30, window=30), window(2980, 124, window=124)] == [None, 124]
    assert [WINDOW.check("window", value) for value in (39, "124", "30s", 5, "2.5")] == [39, 124, 720, 120, 60]


def test_a_long_clip_is_whole_and_leaves_no_other_file(long_clip):
    assert len(frames_of(long_clip.path)) == 73
    assert len(samples_of(long_clip.path)[0]) == round(73 / 24 * 32000)
    assert list(long_clip.path.parent.iterdir()) == [long_clip.path]


@pytest.mark.slow
def test_windows_are_a_chain_of_continuations(pipeline, long_clip, tmp_path):
    options = SIZE | {"video_frames": 39, "keep_latents": True}
    pipeline.generate("A fox.", tmp_path / "0.wav", **options)
    for i in (1, 2):
        earlier = tmp_path / f"{i - 1}.latents.safetensors"
        clip = pipeline.generate("A fox.", tmp_path / f"{i}.wav", continue_from=earlier, **options)
    assert same_latents(clip, long_clip)
    assert np.array_equal(samples_of(clip.path)[0], samples_of(long_clip.path)[0])


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 2, 3, 4, 6])
def test_a_long_clip_resumes_at_any_step_of_any_window(pipeline, long_clip, tmp_path, step):
    stop_after(step, pipeline.stream("A fox.", tmp_path / "a.wav", **LONG))
    if step == 4:  # as if it had died between the window's two files
        older = tmp_path / "older"
        older.mkdir()
        stop_after(2, pipeline.stream("A fox.", older / "a.wav", **LONG))
        (older / "a.windows.safetensors").replace(tmp_path / "a.windows.safetensors")
    steps, clip = steps_and_clip(pipeline.stream("A fox.", tmp_path / "a.wav", resume=True, **LONG))
    assert steps == list(range(step + 1, 7))
    assert same_latents(clip, long_clip)


def test_unfinished_windows_are_neither_decoded_nor_resumed_without_the_rest(pipeline, model_folder, tmp_path):
    stop_after(4, pipeline.stream("A fox.", tmp_path / "a.wav", **LONG))
    with pytest.raises(h3q.H3QError, match="at frame 56 of 73"):
        h3q.decode(tmp_path / "a.latents.safetensors", tmp_path / "b.wav", model=model_folder)
    (tmp_path / "a.windows.safetensors").unlink()
    with pytest.raises(h3q.H3QError, match=r"a\.windows\.safetensors.* is missing"):
        pipeline.generate("A fox.", tmp_path / "a.wav", resume=True, **LONG)


def test_keyframes_and_guides_go_to_their_own_windows(pipeline, tmp_path, monkeypatch):
    Image.fromarray(moving_bar(1)[0]).save(image := tmp_path / "a.png")
    packings = count_calls(monkeypatch, denoise, "pack")
    options = LONG | {"steps": 1, "init_img": image, "end_img": image, "guides": (45, image)}
    pipeline.generate("A fox.", tmp_path / "a.wav", **options)
    placed = [[(each.role, each.start_frame) for each in conditions] for _, conditions, _ in packings]
    assert placed == [[("first", 0)], [("guide", 0), ("guide", 28)], [("last", 0), ("guide", 0), ("guide", 11)]]
    first, middle, last = (len(tags) for tags, _, _ in packings)
    assert first == last > middle  # the text encoder sees only a window's own keyframe


@pytest.mark.slow
def test_a_video_of_any_length_is_written_again_whole_before_the_new_part(pipeline, tmp_path, monkeypatch):
    source = write_clip(tmp_path / "a.mkv", 30)
    packings = count_calls(monkeypatch, denoise, "pack")
    pipeline.generate("A fox.", tmp_path / "out" / "%02d.png", continue_from=source, video_frames=39, steps=1)
    frames = np.stack([Image.open(path) for path in sorted((tmp_path / "out").glob("*.png"))])
    assert len(frames) == 30 + 39 - 22
    assert np.array_equal(frames[:30], moving_bar(30))

    samples, rate = samples_of(tmp_path / "out" / "audio.wav")
    before_the_fade = round((30 / 24 - 0.03) * rate)
    assert len(samples) == round(47 / 24 * rate)
    assert np.array_equal(samples[:before_the_fade], tone(30 / 24, 440)[:before_the_fade])

    [guide] = packings[0][1]
    tail = write_video(tmp_path / "tail.mkv", moving_bar(30)[8:], rate=24)
    pipeline.generate("A fox.", tmp_path / "b.wav", guides=(0, tail), video_frames=39, **SIZE)
    assert torch.equal(guide.video, packings[1][1][0].video)
    assert guide.audio.shape[2] == 36


def test_sound_that_stops_early_is_continued_from_where_it_stops(pipeline, tmp_path, monkeypatch):
    source = write_video(tmp_path / "a.mkv", moving_bar(30), rate=24, audio=[(0, tone(27 / 24, 440))])
    packings = count_calls(monkeypatch, denoise, "pack")
    clip = pipeline.generate("A fox.", tmp_path / "b.wav", continue_from=source, video_frames=39, steps=1)
    assert packings[0][1][0].audio.shape[2] == 31  # of the overlap's 19 frames that have sound
    assert samples_of(clip.path)[0][27 * 32000 // 24 : 29 * 32000 // 24].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"video_frames": 22}, "--overlap, so --continue would add nothing"),
        ({"overlap": 39, "video_frames": 56}, r"--continue needs the 39 frames of --overlap, but .*a\.mkv has 30"),
        ({"width": 128}, "-W is 128, but --continue keeps"),
        ({"guides": (29, "a.png")}, "--guide is at frame 29, inside the clip that --continue gives"),
        ({"init_img": "a.png"}, "--init-img and --continue"),
        ({"init_video": "a.mkv"}, "--init-video .* --continue"),
        ({"mask": "a.png"}, "--mask .* --continue"),
        ({"window": 22, "video_frames": 56}, "--window is 22 frames, and --overlap 22"),
        ({"seconds": 300, "overlap": 5}, "over 300 s"),
        ({"continue_from": "absent.mp4"}, "absent.mp4"),
    ],
)
def test_what_cannot_be_continued_is_refused_at_once(pipeline, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "a.mkv", 30)
    Image.new("RGB", (64, 32)).save("a.png")
    with pytest.raises(h3q.H3QError, match=message):
        next(pipeline.stream("A fox.", "b.mp4", **{"continue_from": "a.mkv"} | options))


def test_the_clip_that_is_continued_is_never_replaced(pipeline, tmp_path):
    source = write_clip(tmp_path / "a.mkv", 30)
    with pytest.raises(h3q.H3QError, match="is one of the inputs"):
        pipeline.generate("A fox.", source, continue_from=source, force=True)
