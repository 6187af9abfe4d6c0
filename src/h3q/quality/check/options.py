"""Which of ``generate``'s options ``check`` takes. The command line reads this without importing PyTorch."""

from h3q import config
from h3q.options import option_names

DEFAULT_PROMPT = (
    "A red fox trots through a snowy birch forest at dawn while the camera follows it. "
    "Snow crunches under its paws, and a crow calls in the distance."
)

CHECK_OPTIONS = (
    *(name for name in option_names(config.ModelConfig, config.MemoryConfig) if name != "upscaler"),
    "loras",
    "unpruned",
    "width",
    "height",
    "seconds",
    "video_frames",
    "steps",
    "sol_tau",
    "cache",
    "force",
    "progress",
)
