"""The sizes at which the models see pictures and videos."""

from diffusers.modular_pipelines.minimax_h3.modular_pipeline import resolve_canvas_size

from h3q.spec import DEFAULT_HEIGHT, DEFAULT_WIDTH, GRID


def canvas_for(width: float, height: float) -> tuple[int, int]:
    rows, columns = resolve_canvas_size(width, height, GRID, DEFAULT_HEIGHT, DEFAULT_WIDTH * DEFAULT_HEIGHT)
    return columns, rows
