"""Which of ``generate``'s options the clip suite takes. The command line reads this without importing PyTorch."""

from h3q import config
from h3q.options import option_names

CLIP_SUITE = "clip"
_SHARED = (
    config.ModelConfig,
    config.MemoryConfig,
    config.AdapterConfig,
    config.ShortcutConfig,
    config.SamplingConfig,
    config.MediaConfig,
)
_LEFT_OUT = ("device", "upscaler", "control_net")  # bench has its own --device, and no option that uses the other two
CLIP_OPTIONS = (
    *(name for name in option_names(*_SHARED) if name not in _LEFT_OUT),
    "width",
    "height",
    "seconds",
    "video_frames",
    "progress",
)
