"""Shot lists."""

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import h3q
from h3q.pipeline.shot_list import read_shot_list
from support.clips import frames_of, samples_of
from support.media_files import tone, write_audio
from support.runs import same_latents, stop_after

TOP = "width = 64\nheight = 32\nsteps = 2\nvideo-frames = 22\noverlap = 5\n"
FOX = '[[shot]]\nprompt = "A fox."\n'
RUNS = '[[shot]]\nprompt = "It runs."\ncontinue = true\n'
HEN = '[[shot]]\nprompt = "A hen."\nseed = 7\nseconds = 0.2\n'


@pytest.fixture(scope="module")
def pipeline(model_folder):
    return h3q.Pipeline(model_folder, progress=False)


def run(pipeline, output, text, **options):
    """Return the names of the shots that were denoised, the clips that were written, and all the events."""
    shots = output.with_name("shots.toml")
    shots.write_text(text)
    events = list(pipeline.stream(None, output, shots=shots, **options))
    denoised = dict.fromkeys(event.output.stem for event in events if isinstance(event, h3q.StepDone))
    return list(denoised), [event.clip for event in events if isinstance(event, h3q.Finished)], events


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".webm", ".mov"])
def test_the_piece_is_its_shots_frame_for_frame_under_the_soundtrack(pipeline, tmp_path, suffix):
    song = write_audio(tmp_path / "song.wav", [(0, tone(3, 440, 48000))], rate=48000)
    output = tmp_path / f"a{suffix}"
    _, clips, events = run(pipeline, output, TOP + FOX + RUNS + HEN, soundtrack=song, steps=1)
    assert events[-1] == h3q.Joined(output, tuple(clip.path for clip in clips))
    shots = [frames_of(clip.path) for clip in clips]
    assert list(map(len, shots)) == [22, 17, 5]
    assert np.array_equal(frames_of(output), np.concatenate(shots))
    with av.open(output) as piece:
        assert [round(frame.time * 24) for frame in piece.decode(video=0)] == list(range(44))
    if suffix in (".mkv", ".mov"):
        assert np.array_equal(samples_of(output)[0], tone(44 / 24, 440, 48000))
        assert np.array_equal(samples_of(clips[2].path)[0], tone(44 / 24, 440, 48000)[39 * 2000 :])


@pytest.mark.slow
def test_a_shot_is_the_clip_that_generate_makes(pipeline, tmp_path):
    _, (fox, runs), _ = run(pipeline, tmp_path / "a.wav", TOP + FOX + RUNS)
    options = {"width": 64, "height": 32, "steps": 2, "video_frames": 22, "keep_latents": True}
    assert same_latents(fox, pipeline.generate("A fox.", tmp_path / "b.wav", **options))
    earlier = tmp_path / "b.latents.safetensors"
    both = pipeline.generate("It runs.", tmp_path / "c.wav", continue_from=earlier, overlap=5, **options)
    assert torch.equal(runs.latents.video, both.latents.video[:, :, 5:])
    assert torch.equal(runs.latents.audio, both.latents.audio[:, :, 28:])
    assert len(samples_of(tmp_path / "a.wav")[0]) == len(samples_of(both.path)[0])


@pytest.mark.slow
def test_only_what_changed_is_made_again(pipeline, tmp_path):
    output = tmp_path / "a.wav"
    assert run(pipeline, output, TOP + FOX + RUNS + HEN)[0] == ["a-shot1", "a-shot2", "a-shot3"]
    written = output.stat().st_mtime_ns
    assert run(pipeline, output, TOP + FOX + RUNS + HEN)[:2] == ([], [])
    assert output.stat().st_mtime_ns == written

    assert run(pipeline, output, TOP + FOX + RUNS + HEN.replace("7", "8"))[0] == ["a-shot3"]
    assert run(pipeline, output, TOP + FOX + "seed = 1\n" + RUNS + HEN.replace("7", "8"))[0] == ["a-shot1", "a-shot2"]
    denoised, clips, _ = run(pipeline, output, TOP + HEN.replace("7", "8") + FOX + "seed = 1\n" + RUNS)
    assert (denoised, len(clips)) == ([], 3)
    assert len(list((tmp_path / "a.shots").iterdir())) == 3


@pytest.mark.slow
def test_an_interrupted_list_goes_on_to_the_same_piece_and_loads_each_model_once(model_folder, pipeline, tmp_path):
    (tmp_path / "whole").mkdir()
    lean = h3q.Pipeline(model_folder, keep_loaded=False, progress=False)
    _, _, events = run(lean, tmp_path / "whole" / "a.wav", TOP + FOX + RUNS)
    stages = [event.stage for event in events if isinstance(event, h3q.StageStarted)]
    assert stages == ["text encoder", "loading", "denoising", "decoding", "denoising", "decoding", "joining"]

    (tmp_path / "shots.toml").write_text(TOP + FOX + RUNS)
    stream = pipeline.stream(None, tmp_path / "a.wav", shots=tmp_path / "shots.toml")
    next(event for event in stream if isinstance(event, h3q.Finished))
    stop_after(1, stream)
    _, _, events = run(pipeline, tmp_path / "a.wav", TOP + FOX + RUNS)
    assert [event.step for event in events if isinstance(event, h3q.StepDone)] == [2]
    assert np.array_equal(samples_of(tmp_path / "a.wav")[0], samples_of(tmp_path / "whole" / "a.wav")[0])


def test_drawn_seeds_are_kept(pipeline, tmp_path):
    text = TOP + "seed = -1\n" + FOX + FOX
    _, (one, other), _ = run(pipeline, tmp_path / "a.wav", text, steps=1)
    assert one.request.seed != other.request.seed
    assert run(pipeline, tmp_path / "a.wav", text, steps=1)[:2] == ([], [])

    seeds = (tmp_path / "a.shots" / "seeds.json").read_text()
    [planned] = run(pipeline, tmp_path / "a.wav", text + FOX, steps=1, dry_run=True)[2]
    assert [note for note in planned.notes if "finished" in note] == [
        f"{clip.path} is finished already" for clip in (one, other)
    ]
    assert (tmp_path / "a.shots" / "seeds.json").read_text() == seeds


def test_a_piece_in_another_format_keeps_its_latents(pipeline, tmp_path):
    run(pipeline, tmp_path / "a.wav", TOP + HEN)
    run(pipeline, tmp_path / "a.flac", TOP + HEN, steps=1)
    assert run(pipeline, tmp_path / "a.wav", TOP + HEN)[:2] == ([], [])


def test_a_shot_that_was_cut_short_is_not_joined(pipeline, tmp_path):
    run(pipeline, tmp_path / "a.mov", TOP + FOX + HEN, steps=1)
    shot = tmp_path / "a-shot1.mov"
    with av.open(shot) as whole, av.open(tmp_path / "cut.mov", "w") as cut:
        cut.metadata.update(whole.metadata)
        track = cut.add_stream_from_template(whole.streams.video[0])
        for packet in list(whole.demux(video=0))[:10]:
            packet.stream = track
            cut.mux(packet)
    (tmp_path / "cut.mov").replace(shot)
    with pytest.raises(h3q.H3QError, match=r"a-shot1\.mov has 10 frames, but its shot has 22"):
        run(pipeline, tmp_path / "a.mov", TOP + FOX + HEN, steps=1)
    denoised, [clip], _ = run(pipeline, tmp_path / "a.mov", TOP + FOX + HEN, steps=1, force=True)
    assert (denoised, len(frames_of(clip.path))) == ([], 22)


def test_shots_with_their_own_tracks_meet_without_a_click_or_a_gap(pipeline, tmp_path):
    write_audio(tmp_path / "hum.wav", [(0, np.full(32000, 8000, np.int16))])
    write_audio(tmp_path / "mud.wav", [(0, np.full(32000, -8000, np.int16))])
    own = "soundtrack = '{}.wav'\n".format
    run(pipeline, tmp_path / "a.wav", TOP + FOX + own("hum") + RUNS + own("hum") + HEN + own("mud"), steps=1)
    samples = samples_of(tmp_path / "a.wav")[0].astype(int)
    join, cut = (frames * 32000 // 24 for frames in (22, 39))
    assert np.abs(np.diff(samples[cut - 500 : cut + 500])).max() < 100
    assert np.count_nonzero(samples[join - 1400 : join] == 0) < 20
    assert (samples[join + 700 : cut - 200] == 8000).all()


@pytest.mark.parametrize("name", ["a.wav", "a-shot1.wav"])
def test_someone_elses_file_is_not_replaced(pipeline, tmp_path, name):
    (tmp_path / name).write_text("Mine.")
    for dry_run in (False, True):
        with pytest.raises(h3q.H3QError, match=f"{name} already exists"):
            run(pipeline, tmp_path / "a.wav", TOP + FOX, dry_run=dry_run)


def test_another_lists_piece_is_not_replaced(pipeline, tmp_path):
    run(pipeline, tmp_path / "a.wav", TOP + HEN)
    (tmp_path / "other.toml").write_text(TOP + FOX)
    with pytest.raises(h3q.H3QError, match=r"a\.wav already exists"):
        pipeline.generate(None, tmp_path / "a.wav", shots=tmp_path / "other.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TOP, "lists no shots"),
        (TOP + FOX + "[[shot]]\nseed = 1", "shot 2: it has no prompt"),
        (TOP + FOX + HEN + "sed = 1", r"shot 2: .* no option sed\. Did you mean seed"),
        (TOP + FOX + HEN + "model = 'x'", "shot 2: .* no option model"),
        (TOP + FOX + HEN + "init-img = 'absent.png'", r"shot 2: .*absent\.png"),
        (TOP + FOX + HEN + 'init-img = "clips\\new.png"', "shot 2: .* 'single' quotes"),
        (TOP + FOX + HEN + "lora = 'absent.safetensors:0.5'", r"shot 2: .*absent\.safetensors"),
        (TOP + FOX + HEN + "width = 128", "shot 2: it is 128x32, and shot 1 is 64x32"),
        (TOP + FOX + HEN + "attention = 'fast'", "shot 2: .*attention"),
        (TOP + RUNS, "shot 1: there is no shot before it"),
        ("mask = 'a.png'\n" + FOX, "--mask is for one shot"),
        ("[[shot]]\nprompt = “A fox.”", "not valid TOML.*line 2"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: value[-24:],
)
def test_every_shot_is_checked_before_any_work(pipeline, tmp_path, text, message):
    with pytest.raises(h3q.H3QError, match=message):
        run(pipeline, tmp_path / "a.wav", text)
    assert [path.name for path in tmp_path.iterdir()] == ["shots.toml"]


def test_a_list_from_notepad_names_files_beside_it(tmp_path):
    (tmp_path / "fox.txt").write_text("A fox.\n")
    text = "[[shot]]\r\nprompt-file = 'fox.txt'\r\nlora = ['a.safetensors:0.5']\r\nguide = '-1:end.png'\r\n"
    (tmp_path / "a.toml").write_bytes(text.encode("utf-8-sig"))
    [shot] = read_shot_list(tmp_path / "a.toml").shots
    loras = ((tmp_path / "a.safetensors", 0.5, None),)
    assert shot == {"prompt": "A fox.", "loras": loras, "guides": ((-1, tmp_path / "end.png"),)}


KEYS = st.sampled_from(["prompt", "prompt-file", "continue", "seed", "lora", "guide", "sigmas", "window", "audio-mask"])
VALUES = st.sampled_from(
    ["1", "-1", "1e400", "nan", "true", "''", "'a:b'", "[]", "[[]]", "[1, 'a']", "{}", "1979-05-27"]
)


@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_list_is_read_or_refused_in_one_line(tmp_path_factory, entries):
    path = tmp_path_factory.getbasetemp() / "any.toml"
    path.write_text("[[shot]]\n" + "".join(f"{key} = {value}\n" for key, value in entries.items()))
    try:
        [shot] = read_shot_list(path).shots
    except h3q.H3QError as error:
        assert str(error).startswith(f"{path}, shot 1: ")
    else:
        assert len(shot) == len(entries)
