"""Finding components on disk: ComfyUI's folders, the choice among their files, and model folders."""

import json
import os
import random
import shutil

import gguf
import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from h3q.checkpoint.kinds import AUDIO, TEXT, TRANSFORMER, VIDEO
from h3q.checkpoint.published_curves import PUBLISHED_CURVES
from h3q.config import ModelConfig
from h3q.errors import H3QError
from h3q.loading import candidates, comfy_folder
from h3q.loading.comfy_folder import open_comfy_folder
from h3q.loading.components import check_task, open_transformer
from h3q.loading.paths import EVERYTHING, TOKENIZER, locate_components
from support.checkpoint_files import convert_to_gguf
from support.files import edited
from support.kitchen import is_block_weight
from support.mock_hub import serving_hub

WEIGHTS = "diffusion_pytorch_model.safetensors"
needs_links = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """An empty hub cache, and no ComfyUI Desktop settings but a test's own."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(comfy_folder, "_desktop_configs", lambda: [tmp_path / "extra_models_config.yaml"])


@pytest.fixture
def models(tmp_path):
    folder = tmp_path / "portable" / "ComfyUI" / "models"
    for name in ("diffusion_models", "text_encoders", "vae"):
        (folder / name).mkdir(parents=True)
    return folder


def put(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)
    return target


def locate(kind=TRANSFORMER, task="t2va", **options):
    return locate_components(ModelConfig(**options), (kind,), task)


def chosen(kind=TRANSFORMER, task="t2va", **options):
    return locate(kind, task, **options).paths[kind]


# Where ComfyUI looks


def test_any_of_the_three_folders_of_a_portable_build_will_do(models):
    assert {open_comfy_folder(folder).models for folder in (models, *models.parents[:2])} == {models}


@needs_links
def test_links_are_followed_through_loops_and_dead_ends(models, int8_file, tmp_path):
    put(int8_file, tmp_path / "disk" / "h3.safetensors")
    folder = models / "diffusion_models"
    (folder / "linked").symlink_to(tmp_path / "disk")
    (tmp_path / "disk" / "back").symlink_to(folder)
    (folder / "self").symlink_to(folder / "self")
    (folder / "dead_h3.safetensors").symlink_to(tmp_path / "nothing")
    os.mkfifo(folder / "pipe.safetensors")
    assert chosen(comfy_models=models) == folder / "linked" / "h3.safetensors"


@needs_links
def test_a_linked_models_folder_keeps_its_installation(models, tmp_path):
    (tmp_path / "app" / "comfy" / "text_encoders" / "qwen25_tokenizer").mkdir(parents=True)
    (tmp_path / "app" / "models").symlink_to(models)
    found = locate(TOKENIZER, comfy_models=tmp_path / "app" / "models")
    assert (found.paths[TOKENIZER].name, found.downloads) == ("qwen25_tokenizer", {})


def test_the_search_is_bounded(models, monkeypatch):
    monkeypatch.setattr(comfy_folder, "MAX_ENTRIES", 3)
    for index in range(5):
        (models / "vae" / str(index)).mkdir()
        (models / "vae" / str(index) / "a.safetensors").touch()
    comfy = open_comfy_folder(models)
    assert comfy.weight_files(VIDEO) == []
    assert "weren't searched" in comfy.notes[0]


def test_extra_paths_are_resolved_as_comfyui_does(models, tmp_path, monkeypatch):
    root = models.parent
    expected = [tmp_path / "disk" / "a", tmp_path / "disk" / "b", tmp_path / "portable" / "c", root / "d"]
    for folder in (*expected, tmp_path / "disk" / "styles", models / "embeddings"):
        folder.mkdir(parents=True)
    monkeypatch.setenv("H3Q_TEST_DISK", str(tmp_path / "disk"))
    (root / "extra_model_paths.yaml").write_text(
        "one:\n  base_path: $H3Q_TEST_DISK\n  is_default: true\n  embeddings: styles\n"
        "  diffusion_models: |\n    a\n    b/\n    absent\n"
        "empty:\n"
        "two:\n  base_path: ..\n  unet: c\n"
        "three:\n  unet: d\n"
    )
    assert open_comfy_folder(models).folders(TRANSFORMER) == [models / "diffusion_models", *expected]
    found = locate(TOKENIZER, comfy_models=models)
    assert found.embedding_folders == [models / "embeddings", tmp_path / "disk" / "styles"]


def test_no_extra_paths_file_stops_the_search(models):
    pieces = [
        "a:",
        "\n",
        "  ",
        "vae:",
        "base_path:",
        " [",
        "]",
        "{",
        "- ",
        "1",
        "~x",
        "\0",
        "*y",
        "!!python/x",
        '"\\0"',
    ]
    generator = random.Random(0)
    for _ in range(200):
        (models.parent / "extra_model_paths.yaml").write_text("".join(generator.choices(pieces, k=10)))
        assert open_comfy_folder(models).folders(VIDEO)[0] == models / "vae"
    (models.parent / "extra_model_paths.yaml").write_text("a: [")
    assert "is ignored" in open_comfy_folder(models).notes[0]


def test_the_desktop_apps_paths_count_only_for_its_own_installation(models, tmp_path):
    code = tmp_path / "resources" / "ComfyUI"
    for folder in (tmp_path / "disk", code / "comfy/text_encoders/qwen25_tokenizer", tmp_path / "other" / "vae"):
        folder.mkdir(parents=True)
    sections = {
        "comfyui_desktop": {"base_path": str(models.parent), "vae": str(tmp_path / "disk")},
        "desktop_extensions": {"custom_nodes": str(code / "custom_nodes")},
    }
    (tmp_path / "extra_models_config.yaml").write_text(json.dumps(sections))
    comfy = open_comfy_folder(models)
    assert comfy.folders(VIDEO) == [models / "vae", tmp_path / "disk"]
    assert comfy.tokenizer().is_relative_to(code)
    assert open_comfy_folder(tmp_path / "other").folders(VIDEO) == [tmp_path / "other" / "vae"]


# Which file is taken


def test_transformers_are_ranked(models, native_file, quantized, omniref):
    best_first = {
        "minimax_h3_fl2va_pruned_fp8_scaled": quantized("fp8"),
        "z_fl2va": quantized("int8"),
        "y_fl2va": native_file,
        "x_fl2va": quantized("fp8"),
        "w_fl2va": quantized("nvfp4"),
        "v_fl2va_few_steps": omniref,
        "u_of_unknown_task": quantized("int8"),
    }
    paths = [put(source, models / "unet" / f"{name}.safetensors") for name, source in best_first.items()]
    put(quantized("int8"), models / "unet" / "a_ref2va.safetensors")
    for path in paths:
        assert chosen(comfy_models=models) == path
        path.unlink()


def test_floats_and_q8_come_before_q4(models, native_file):
    q4 = convert_to_gguf(native_file, models / "unet.gguf", gguf.GGMLQuantizationType.Q4_0, is_block_weight)
    q8 = convert_to_gguf(native_file, models / "another.gguf", gguf.GGMLQuantizationType.Q8_0, is_block_weight)
    ranked = candidates.find_candidates([q4, q8, native_file], TRANSFORMER)
    assert [(candidate.path, candidate.problem) for candidate in ranked] == [
        (native_file, None),
        (q8, None),
        (q4, None),
    ]


def test_the_most_exact_text_encoder_is_taken_and_never_a_plain_qwen(models, model_folder):
    tensors = load_file(model_folder / "text_encoder" / "model.safetensors")
    folder = models / "text_encoders"
    save_file(tensors, folder / "a.safetensors")
    save_file({name: tensor.float() for name, tensor in tensors.items()}, folder / "b.safetensors")
    language = {name: tensor for name, tensor in tensors.items() if "visual" not in name}
    save_file(language, folder / "qwen3_32b.safetensors")
    ranked = candidates.find_candidates(sorted(folder.iterdir()), TEXT)
    assert [candidate.path.name for candidate in ranked] == ["b.safetensors", "a.safetensors"]


def test_a_text_encoder_without_vision_serves_only_text(models, model_folder):
    tensors = load_file(model_folder / "text_encoder" / "model.safetensors")
    blind = models / "text_encoders" / "qwen3vl.safetensors"
    save_file({name: tensor for name, tensor in tensors.items() if "visual" not in name}, blind)
    assert chosen(TEXT, comfy_models=models, model=model_folder) == blind
    found = locate(TEXT, "fl2va", comfy_models=models, model=model_folder)
    assert found.paths[TEXT] == model_folder / "text_encoder"
    assert "vision tower" in found.notes[0]


def test_an_all_in_one_checkpoint_gives_every_component(models, model_folder, int8_file):
    files = {
        "model.diffusion_model.": int8_file,
        "text_encoders.qwen3vl_32b.transformer.": model_folder / "text_encoder" / "model.safetensors",
        "vae.": model_folder / "vae" / WEIGHTS,
        "audio_vae.": model_folder / "audio_vae" / WEIGHTS,
    }
    whole = models / "checkpoints" / "h3.safetensors"
    whole.parent.mkdir()
    save_file({prefix + name: t for prefix, file in files.items() for name, t in load_file(file).items()}, whole)
    found = locate_components(ModelConfig(model_folder, comfy_models=models), (TRANSFORMER, TEXT, VIDEO, AUDIO), "t2va")
    assert set(found.paths.values()) == {whole}, found.notes


def test_the_image_vae_is_never_taken_and_a_tie_is_reported(models, model_folder):
    source = model_folder / "vae" / WEIGHTS
    put(source, models / "vae" / "minimax_h3_t1_image_vae_step1597.safetensors")
    assert chosen(VIDEO, comfy_models=models, model=model_folder) == model_folder / "vae"
    first = put(source, models / "vae" / "x.safetensors")
    second = put(source, models / "vae" / "y.safetensors")
    found = locate(VIDEO, comfy_models=models, model=model_folder)
    assert found.paths[VIDEO] == first
    assert f"ties with {second}" in found.notes[-1]
    known = put(source, models / "vae" / "z" / "minimax_h3_video_vae_fp16.safetensors")
    assert chosen(VIDEO, comfy_models=models, model=model_folder) == known


@pytest.mark.parametrize("fault", ["missing", "cut off", "hole"])
def test_a_faulty_file_is_passed_over_with_its_reason(models, int8_file, fault):
    bad = put(int8_file, models / "unet" / "a.safetensors")
    good = put(int8_file, models / "unet" / "b.safetensors")
    data = bytearray(bad.read_bytes())
    if fault == "missing":
        edited(int8_file, bad, lambda tensors: tensors.pop("blocks.1.norm1.weight"))
    elif fault == "cut off":
        bad.write_bytes(data[:-1000])
    else:
        data[-300_001:-200_001] = bytes(100_000)
        bad.write_bytes(data)
    found = locate(comfy_models=models)
    assert found.paths[TRANSFORMER] == good
    assert str(bad) in found.notes[0]
    assert fault in found.notes[0]
    shutil.copy(int8_file, bad)
    assert chosen(comfy_models=models) == bad


def test_a_transformer_that_doesnt_fit_the_text_encoder_is_passed_over(models, model_folder, int8_file):
    def widen(tensors):
        tensors["condition_proj.weight"] = tensors["condition_proj.weight"].repeat(1, 2)

    edited(int8_file, models / "diffusion_models" / "a_fl2va.safetensors", widen)
    good = put(int8_file, models / "diffusion_models" / "b.safetensors")
    config = ModelConfig(model_folder, llm=model_folder / "text_encoder", comfy_models=models)
    found = locate_components(config, (TRANSFORMER, TEXT), "t2va")
    assert found.paths[TRANSFORMER] == good
    assert "doesn't fit the text encoder" in found.notes[0]


def test_other_models_are_neither_parsed_nor_mentioned_and_nothing_is_read_twice(models, int8_file, monkeypatch):
    folder = models / "diffusion_models"
    for index in range(50):
        save_file({"double_blocks.0.weight": torch.zeros(2)}, folder / f"flux{index}.safetensors")
    (folder / "page.safetensors").write_text("<html>")
    (folder / "junk.gguf").write_bytes(b"GGUF" + b"\xff" * 99)
    good = put(int8_file, folder / "h3.safetensors")
    parsed = []
    read_file = candidates.read_file
    monkeypatch.setattr(candidates, "read_file", lambda path: parsed.append(path.name) or read_file(path))
    for _ in range(2):
        assert locate(comfy_models=models).notes == [f"transformer: {good}"]
    assert parsed == ["h3.safetensors", "junk.gguf", "page.safetensors"]


# FL2VA and Ref2VA


def with_published_curve(source, target, variant):
    """Write a pruned copy whose table has a published curve's column sizes, on orthogonal cosines."""

    def prune(tensors):
        sizes = torch.tensor([*PUBLISHED_CURVES[variant].column_rms, 1e-4, 6e-5])
        angles = torch.pi * (torch.arange(1025)[:, None] + 0.5) * torch.arange(1, 9) / 1025
        kept = {name: tensor for name, tensor in tensors.items() if not name.startswith("time_embedder")}
        narrow = {name: tensor[:, :8] for name, tensor in kept.items() if name.endswith("adaln_proj.linear.weight")}
        return kept | narrow | {"adaln_t_table": 2**0.5 * angles.cos() * sizes}

    return edited(source, target, prune)


def test_a_published_time_curve_outranks_a_misleading_name(models, int8_file, caplog):
    fl2va = with_published_curve(int8_file, models / "diffusion_models" / "h3_ref2va.safetensors", "fl2va")
    ref2va = with_published_curve(int8_file, models / "diffusion_models" / "h3_fl2va.safetensors", "ref2va")
    assert chosen(comfy_models=models) == fl2va
    assert chosen(task="ref2va", comfy_models=models) == ref2va
    config = ModelConfig(diffusion_model=fl2va)
    found = locate_components(config, (TRANSFORMER,), "ref2va")
    assert found.paths[TRANSFORMER] == fl2va
    check_task(open_transformer(found, config), "ref2va")
    assert "looks like FL2VA weights, but this request needs Ref2VA" in caplog.text


def test_weights_for_the_other_task_are_the_last_resort(models, model_folder, int8_file, tmp_path, monkeypatch):
    wrong = put(int8_file, models / "diffusion_models" / "FL2VA" / "h3.safetensors")
    assert chosen(task="ref2va", comfy_models=models, model=model_folder) == model_folder / "transformer_ref"
    with serving_hub(tmp_path / "cache", monkeypatch):
        found = locate(task="ref2va", comfy_models=models)
    assert found.downloads == {TRANSFORMER: 20_970_379_616}
    assert any("--diffusion-model would run it" in note for note in found.notes)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert chosen(task="ref2va", comfy_models=models) == wrong


def test_a_named_model_folder_gives_the_weights_for_the_task(model_folder, caplog):
    assert chosen(task="ref2va", diffusion_model=model_folder) == model_folder / "transformer_ref"
    config = ModelConfig(diffusion_model=model_folder / "transformer")
    found = locate_components(config, (TRANSFORMER,), "ref2va")
    check_task(open_transformer(found, config), "ref2va")
    assert "needs Ref2VA" in caplog.text


# Model folders


def test_minimax_layout_is_read_from_either_folder_or_their_parent(tmp_path):
    names = ["transformer/model.safetensors", "text_encoder/model.safetensors", "audio_vae/model.safetensors"]
    names += ["video_vae/source/model.safetensors", "tokenizer/tokenizer.json", "tokenizer/tokenizer_config.json"]
    files = [tmp_path / folder / name for folder in ("FL2VA", "Ref2VA") for name in names]
    files += [tmp_path / name / "config.json" for name in ("transformer", "transformer_ref", "vae")]  # no weights
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    for model in (tmp_path, tmp_path / "FL2VA", tmp_path / "Ref2VA"):
        for task, folder in (("t2va", "FL2VA"), ("ref2va", "Ref2VA")):
            found = locate_components(ModelConfig(model), EVERYTHING, task)
            assert found.paths[TRANSFORMER] == tmp_path / folder / "transformer"
            assert found.paths[VIDEO].name == "video_vae"
            assert found.paths[AUDIO] == found.settings[AUDIO]
    shutil.rmtree(tmp_path / "Ref2VA")
    assert chosen(task="ref2va", model=tmp_path / "FL2VA") == tmp_path / "FL2VA" / "transformer"


def test_a_copy_of_comfy_orgs_repository_is_a_model_folder(models, int8_file):
    file = put(int8_file, models / "diffusion_models" / "minimax_h3_fl2va_pruned_int8_convrot.safetensors")
    found = locate_components(ModelConfig(models), (TRANSFORMER, TOKENIZER), "t2va")
    assert (found.paths[TRANSFORMER], list(found.downloads)) == (file, [TOKENIZER])
    (models / "vae" / "minimax_h3_video_vae_fp16.safetensors").write_text("<html>")
    with pytest.raises(H3QError, match=r"has no usable video VAE.*HTML page"):
        locate(VIDEO, model=models)


def test_the_reason_for_passing_over_survives_a_model_folder_without_weights(models, tmp_path):
    (tmp_path / "model" / "audio_vae").mkdir(parents=True)
    (models / "vae" / "h3_audio.safetensors").write_text("<html>")
    with pytest.raises(H3QError, match=r"h3_audio\.safetensors is an HTML page"):
        locate(AUDIO, comfy_models=models, model=tmp_path / "model")


@pytest.mark.parametrize("options", [{"model": "~nosuchuser/h3"}, {"model": "no/such/h3"}, {"comfy_models": "absent"}])
def test_a_wrong_path_gets_one_line(options):
    with pytest.raises(H3QError, match=r"exist|not a folder"):
        locate(**options)
