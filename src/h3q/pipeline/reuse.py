"""``--from``: recording the options and files of a call, and checking that a later call has the same files."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from h3q.config import AdapterConfig, EditConfig, MediaConfig, ModelConfig
from h3q.errors import H3QError, listing, printable
from h3q.options import named_files
from h3q.pipeline.call import Call
from h3q.pipeline.fingerprints import fingerprint, snapshot
from h3q.pipeline.opening import Models
from h3q.pipeline.record import CALL_OPTIONS, ClipRecord, UsedFile

log = logging.getLogger(__name__)

_MODEL_FLAGS = ("--diffusion-model", "--llm", "--upscaler")
_SETUP = {"versions": "version", "kernels": "device or kernel path", "dtype": "dtype", "transformer": "--quantize"}
_MOST_NAMED = 20


def record_of(call: Call, models: Sequence[Models], model_config: ModelConfig) -> dict[str, Any]:
    """Return the entries of a clip's settings that let it be made again. ``models`` are those of each pass."""
    given = vars(call.clip) | vars(call.sampling) | vars(call.media) | vars(call.edit) | vars(call.shortcuts)
    given["crf"] = call.output.crf
    for own in filter(None, (call.image, call.upscaling)):
        given |= vars(own)
    options = {name: given[name] for name in (*CALL_OPTIONS, "scale") if given.get(name) not in (None, ())}
    options["quantize"] = model_config.quantize or "none"
    if model_config.qkv_order:
        options["qkv_order"] = model_config.qkv_order
    files = [*_model_files(models), *_files_of([call.adapters, call.media, call.edit])]
    return {"command": call.command, "options": options, "files": files}


def _files_of(configs: Sequence[Any]) -> list[UsedFile]:
    files = named_files(*configs)
    return [UsedFile(file.flag, file.argument, _fingerprint_of(file.path)) for file in files]


def _fingerprint_of(path: Path) -> str:
    """Return the fingerprint of a file or folder."""
    path.stat()  # a missing file is named as missing, rather than as another than the clip's
    return fingerprint(sorted(snapshot([path])))


def _model_files(models: Sequence[Models]) -> list[UsedFile]:
    """Return the transformers, the text encoder and any upscaler, unless they are still to be downloaded."""
    used = [
        UsedFile(flag, part.path.name, fingerprint(part.files))
        for each in models
        for flag, part in zip(_MODEL_FLAGS, (each.base, each.text_encoder, each.upscaler), strict=True)
        if part and part.files
    ]
    return list(dict.fromkeys(used))


def check_names_no_file(clip: Path, prompt: str) -> None:
    """Refuse a clip's prompt if it would make h3q read a file."""
    if "embedding:" in prompt:
        raise H3QError(f"the prompt of {clip} names an embedding file. Check it, and give it with -p.")


def check_same_files(record: ClipRecord, adapters: AdapterConfig, media: MediaConfig, edit: EditConfig) -> None:
    """Refuse to go on until every LoRA and media file of a clip is among those that a call names."""
    given = _files_of([adapters, media, edit])
    missing = _missing([file for file in record.files if file.flag not in _MODEL_FLAGS], given)
    # A LoRA that is given with no strength would run at 1, which is seldom meant.
    plain = {_fingerprint_of(lora.path) for lora in adapters.loras if lora.strength is None}
    missing += [file for file in record.files if file.fingerprint in plain and ":" in file.argument]
    if missing:
        models = listing([str(file) for file in record.files if file.flag in _MODEL_FLAGS], _MOST_NAMED)
        raise H3QError(
            f"{record.path} was made with {listing(list(map(str, missing)), _MOST_NAMED)}. "
            f"Give the same files beside --from. Its models were {models}."
        )
    for file in record.files:
        frames = {each.argument.partition(":")[0] for each in given if each.fingerprint == file.fingerprint}
        if file.flag == "--guide" and file.argument.partition(":")[0] not in frames:
            log.warning("%s was made with %s, at another frame", printable(record.path), printable(file))


def check_same_models(record: ClipRecord, models: Sequence[Models]) -> None:
    """Refuse a transformer, text encoder or upscaler other than a clip's."""
    found = _model_files(models)
    flags = [file.flag for file in found]
    missing = _missing([file for file in record.files if file.flag in flags], found)
    if missing:
        names = listing(list(map(str, missing)), _MOST_NAMED)
        raise H3QError(f"{record.path} was made with another checkpoint: {names}. Give that beside --from.")


def _missing(wanted: Sequence[UsedFile], given: Sequence[UsedFile]) -> list[UsedFile]:
    """Return the files that aren't given to the same option, under any name."""
    available = Counter((file.flag, file.fingerprint) for file in given)
    missing = []
    for file in wanted:
        available[file.flag, file.fingerprint] -= 1
        if available[file.flag, file.fingerprint] < 0:
            missing.append(file)
    return missing


def notice_other_setup(record: ClipRecord, settings: dict[str, Any]) -> None:
    """Say so if something that ``--from`` can't set will change the clip."""
    for name, words in _SETUP.items():
        if record.settings.get(name) != settings[name]:
            log.warning("%s was made with another %s, so this clip will differ", printable(record.path), words)
            return
