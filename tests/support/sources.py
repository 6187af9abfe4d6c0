"""Where the tests' data and outside programs are."""

import os
import sys
from pathlib import Path

DATA = Path(__file__).parents[1] / "data"
COMFY_ROOT = os.environ.get("H3Q_COMFY_ROOT")
COMFY_PYTHON = os.environ.get("H3Q_COMFY_PYTHON", sys.executable)
