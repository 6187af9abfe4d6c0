"""The passes of a call. There is one, except with ``--upscale``, where a second refines the first at a larger size."""

from dataclasses import replace

from h3q import spec
from h3q.arithmetic import round_up
from h3q.checkpoint.lora import release_of
from h3q.checkpoint.releases import REGENERATE
from h3q.config import DEFAULT_SCALE, ClipConfig, EditConfig, MediaConfig, SamplingConfig, UpscaleConfig
from h3q.media.condition import notice_distortion
from h3q.media.conditions import choose_canvas
from h3q.media.footage import Footage
from h3q.media.image_conditions import load_image_media
from h3q.media.resize import Size
from h3q.models.upscaler import check_sizes
from h3q.option_types import LoraFile
from h3q.pipeline.assembly import ALWAYS, Assembly
from h3q.pipeline.call import Call
from h3q.pipeline.inputs import Inputs, load_inputs
from h3q.pipeline.load_sources import load_sources, open_source, starting_from
from h3q.pipeline.sources import Sources
from h3q.sampling.windows import Span, Timeline


def load_passes(call: Call) -> list[Inputs]:
    """Read a call's media for each of its passes."""
    if call.image:
        return [Inputs(call, load_image_media(call.image), Sources(Timeline(), Assembly.of_latents(Span(0, 1))))]
    container = call.clip_format.container
    if call.upscaling:
        return [load_inputs(call, _load_clip_to_upscale(call.edit, call.upscaling, container))]
    inputs = load_inputs(call, load_sources(call.clip, call.edit, container=container))
    if not call.edit.upscale:
        return [inputs]

    regenerate = tuple(filter(_is_regenerate, call.adapters.loras))
    first = replace(inputs, call=without_regenerate(call))
    return [first, _refining_pass(first, regenerate)]


def without_regenerate(call: Call) -> Call:
    """Return a call without Regenerate's LoRA, which is only for the second pass."""
    others = tuple(lora for lora in call.adapters.loras if not _is_regenerate(lora))
    return replace(call, adapters=replace(call.adapters, loras=others))


def _is_regenerate(lora: LoraFile) -> bool:
    release = release_of(lora.path)
    return release is not None and release.name == REGENERATE


def _refining_pass(first: Inputs, regenerate: tuple[LoraFile, ...]) -> Inputs:
    """Return the second pass. Regenerate's LoRA runs alone and from text, as it was trained."""
    call = first.call
    options = UpscaleConfig(scale=call.edit.upscale, strength=call.edit.upscale_strength)
    refining = replace(
        call,
        adapters=replace(call.adapters, loras=regenerate or call.adapters.loras, control_net=None),
        sampling=SamplingConfig() if regenerate else replace(call.sampling, steps=None, sigmas=None),
        media=MediaConfig() if regenerate else replace(call.media, guides=()),
        shortcuts=replace(call.shortcuts, cache=None),
        edit=EditConfig(),
        upscaling=options,
    )
    same_timeline = Sources(first.sources.timeline, first.sources.assembly)
    return load_inputs(refining, _upscaled(same_timeline, first.media.canvas, first.media.canvas, options))


def _load_clip_to_upscale(edit: EditConfig, options: UpscaleConfig, container: str) -> Sources:
    """Read ``init_video``, and lay out a larger clip with the same length and sound."""
    assert edit.init_video is not None
    init = open_source(edit.init_video)
    size = init.size if isinstance(init, Footage) else init.canvas
    # Only the VAE and the upscaler see it at this size, and they need whole latents but not whole tokens.
    width, height = (max(spec.GRID, round_up(round(side), spec.PIXELS_PER_LATENT)) for side in size)
    sources = starting_from(ClipConfig(), edit, init, (width, height), container)
    sources = _upscaled(sources, size, (width, height), options)
    assert sources.canvas is not None
    remedy = "; give only one of -W and -H to keep its shape" if options.width and options.height else ""
    notice_distortion(init.path, size, sources.canvas, "stretched", remedy)
    kept_audio = (ALWAYS,) if isinstance(init, Footage) else ()
    return replace(sources, assembly=replace(sources.assembly, kept_audio=kept_audio))


def _upscaled(sources: Sources, size: tuple[float, float], small_canvas: Size, options: UpscaleConfig) -> Sources:
    """Return the sources of a clip at a larger size. It is shown at ``size``; its latents cover ``small_canvas``."""
    if options.width or options.height:
        canvas = choose_canvas(options.width, options.height, size)
    else:
        scale = options.scale or DEFAULT_SCALE
        width = min(round(size[0] * scale), spec.MAX_UPSCALE * small_canvas[0])
        height = min(round(size[1] * scale), spec.MAX_UPSCALE * small_canvas[1])
        canvas = choose_canvas(width, height, None)
    check_sizes(*small_canvas[::-1], *canvas[::-1])
    return replace(sources, canvas=canvas, small_canvas=small_canvas)
