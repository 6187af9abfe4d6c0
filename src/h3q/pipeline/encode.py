"""The first stages: prompts through the text encoder, and the conditions through the VAEs."""

from collections.abc import Hashable, Sequence

import torch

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
    context = tuple(condition.digest for condition in media.conditions), _files_key(models.text_encoder)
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
    """Return the latents of each keyframe, guide and reference."""
    conditions = media.in_sequence_order
    if not conditions:
        return []
    key = media.digests, _files_key(models.video_vae), _files_key(models.audio_vae)
    known = cache.conditions.get(key)
    if known:
        return known

    videos = [torch.from_numpy(each.frames[: each.encoded_frames]) for each in conditions if each.frames is not None]
    audios = [each.audio for each in conditions if each.audio is not None]

    def encode(progress: ProgressCounter) -> list[EncodedCondition]:
        video_latents = iter(video_encoder.encode_videos(models.video_vae, videos, stages.device, progress.advance))
        audio_latents = iter(audio_vae.encode_audio(models.audio_vae, audios, stages.device))
        return [
            EncodedCondition(
                each.role,
                video=None if each.frames is None else next(video_latents),
                audio=None if each.audio is None else next(audio_latents)[:, :, : each.most_audio_latents],
                start_frame=each.start_frame,
            )
            for each in conditions
        ]

    encoded = yield from stages.run_counted(CONDITIONING, sum(len(video) for video in videos), encode)
    cache.conditions.put(key, encoded)
    return encoded


def _files_key(component: Component) -> Hashable:
    """Return a key that changes whenever one of a component's files does."""
    return tuple(snapshot(component.files).items())
