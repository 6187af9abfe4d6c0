"""The first stages: prompts through the text encoder, and keyframes and references through the VAEs."""

from collections.abc import Hashable, Sequence

import torch

from h3q import spec
from h3q.checkpoint.layouts.text_encoder import LAYERS
from h3q.media.conditions import Media
from h3q.models import audio_vae, text_encoder, video_encoder
from h3q.models.component import Component
from h3q.models.text_input import PromptTokens, build_text_input
from h3q.pipeline.fingerprints import snapshot
from h3q.pipeline.model_cache import ModelCache, Models
from h3q.pipeline.plan import CONDITIONING, TEXT_ENCODER, Keep, Plan
from h3q.pipeline.stage import Events, ProgressCounter, StageRunner
from h3q.sampling.packing import EncodedCondition, TextEmbedding


def encode_prompts(
    stages: StageRunner, cache: ModelCache, models: Models, plan: Plan, prompts: Sequence[PromptTokens], media: Media
) -> Events[dict[str, TextEmbedding]]:
    """Return each prompt's embedding by its digest, encoding only those that the cache lacks."""
    context = media.digests, _files_key(models.text_encoder)
    embeddings = {}
    missing = {}
    for tokens in prompts:
        known = cache.prompts.get((tokens.digest, context))
        if known:
            embeddings[tokens.digest] = known
        else:
            missing[tokens.digest] = tokens

    def encode(progress: ProgressCounter) -> None:
        for digest, tokens in missing.items():
            layers = cache.text_layers(models.text_encoder, plan.text_layers, lambda: progress.advance(0))
            text = build_text_input(tokens, media.conditions, models.tokenizer)
            embeddings[digest] = text_encoder.encode_text(models.text_encoder, layers, text, progress.advance)
            cache.prompts.put((digest, context), embeddings[digest])
        if plan.keep is not Keep.EVERYTHING:
            cache.drop_text_encoder()

    yield from stages.run_counted(TEXT_ENCODER, LAYERS * len(missing), encode)
    return embeddings


def encode_conditions(
    stages: StageRunner, cache: ModelCache, models: Models, media: Media
) -> Events[list[EncodedCondition]]:
    """Return the latents of each keyframe and reference."""
    if not media.conditions:
        return []
    key = media.digests, _files_key(models.video_vae), _files_key(models.audio_vae)
    known = cache.conditions.get(key)
    if known:
        return known

    videos = []
    for condition in media.conditions:
        if condition.frames is not None:
            count = 1 if condition.is_image else spec.encoded_frames(len(condition.frames))
            videos.append(torch.from_numpy(condition.frames[:count]))
    audios = [condition.audio for condition in media.conditions if condition.audio is not None]

    def encode(progress: ProgressCounter) -> list[EncodedCondition]:
        video_latents = iter(video_encoder.encode_videos(models.video_vae, videos, stages.device, progress.advance))
        audio_latents = iter(audio_vae.encode_audio(models.audio_vae, audios, stages.device))
        return [
            EncodedCondition(
                condition.role,
                video=None if condition.frames is None else next(video_latents),
                audio=None if condition.audio is None else next(audio_latents),
            )
            for condition in media.conditions
        ]

    encoded = yield from stages.run_counted(CONDITIONING, sum(len(video) for video in videos), encode)
    cache.conditions.put(key, encoded)
    return encoded


def _files_key(component: Component) -> Hashable:
    """Return a key that changes whenever one of a component's files does."""
    return tuple(snapshot(component.files).items())
