"""Choosing the attention, from the node's inputs, the model's training and the other nodes in the workflow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from h3q.checkpoint.recipe import Vsa
from h3q.comfyui.neighbours import Job, Neighbour
from h3q.config import ShortcutConfig
from h3q.errors import H3QError
from h3q.models.dit.execution import ExecutionConfig, with_shortcuts

AUTO = "auto"
AS_TRAINED = "as trained"


@dataclass(frozen=True)
class Request:
    """The node's inputs, and what is known of the model."""

    attention: str
    budget: float
    sol_tau: float = 1.0
    trained: Vsa | None = None  # if the file says that the model was trained for VSA
    has_gates: bool = False  # ComfyUI loaded its ``to_gate_compress`` layers
    as_int8: bool = False  # packed layers become rotated INT8 as they are used


class Choice(NamedTuple):
    """How the blocks run."""

    execution: ExecutionConfig | None  # None leaves them all to ComfyUI
    notes: list[str]
    neighbour_picks_blocks: bool = False  # a block is sparse when that node says so, not on h3q's own schedule
    dense_blocks_are_exact: bool = False  # even though the sparse ones are in 8 bits


def choose(request: Request, neighbours: Sequence[Neighbour] = ()) -> Choice:
    """Return how to run the blocks in place of these other nodes' patches."""
    if request.attention == AUTO:
        for neighbour in neighbours:
            if neighbour.job in (Job.UNKNOWN, Job.OTHER_SPARSE):
                return Choice(None, [unmatched_note(neighbour)])
        choice = _follow_workflow(request, neighbours)
    else:
        choice = Choice(_as_asked(request), [])

    execution = choice.execution
    assert execution is not None
    if request.trained and execution.router == "vsa" and not request.has_gates:
        raise H3QError("this ComfyUI left out the model's to_gate_compress layers, which VSA needs. Update ComfyUI.")
    notes = [f"Running {execution.describe()}."]
    notes += [f"Taking over {neighbour.job.value} from {neighbour.name}." for neighbour in neighbours]
    notes += _warnings(request, execution, neighbours)
    return choice._replace(notes=list(dict.fromkeys(notes)))


def unmatched_note(neighbour: Neighbour) -> str:
    """Return the note on another node's attention for which h3q has no equivalent."""
    return (
        f"ComfyUI runs the blocks that use the {neighbour.job.value} of {neighbour.name}, which h3q has no match for. "
        f"To replace it, choose an attention other than {AUTO}."
    )


def _as_asked(request: Request) -> ExecutionConfig:
    if request.attention == AS_TRAINED and request.has_gates and not request.trained:
        raise H3QError(
            "h3q can't tell how this FastH3 model was trained. Load it with Load Diffusion Model, under a name with "
            f"4step or 8step in it, or choose {AUTO} attention."
        )
    kind = None if request.attention == AS_TRAINED else request.attention
    return _execution(request, ShortcutConfig(kind, sol_tau=request.sol_tau))


def _follow_workflow(request: Request, neighbours: Sequence[Neighbour]) -> Choice:
    """Return h3q's form of the attention that the workflow asks for. Other nodes' sparse kernels are 8-bit ones."""
    sparse = [neighbour for neighbour in neighbours if neighbour.job in (Job.SOL, Job.VSA)]
    has_8_bit_backend = any(neighbour.job is Job.INT8 for neighbour in neighbours)
    if request.trained or not sparse:
        kind = "int8" if sparse or has_8_bit_backend else None
        return Choice(_execution(request, ShortcutConfig(kind)), [])

    leader = sparse[0]
    if leader.job is Job.VSA:
        shortcuts = ShortcutConfig("vsa-int8", sparsity=leader.sparsity)
    else:
        shortcuts = ShortcutConfig("sol-int8", sol_tau=request.sol_tau if leader.tau is None else leader.tau)
    return Choice(_execution(request, shortcuts), [], leader.picks_blocks, dense_blocks_are_exact=not has_8_bit_backend)


def _execution(request: Request, shortcuts: ShortcutConfig) -> ExecutionConfig:
    return with_shortcuts(ExecutionConfig(request.budget), shortcuts, request.trained)


def _warnings(request: Request, execution: ExecutionConfig, neighbours: Sequence[Neighbour]) -> list[str]:
    """Return the notes on a choice that suits neither the model nor the workflow."""
    warnings = []
    is_vsa_model = request.has_gates or request.trained is not None
    if is_vsa_model and execution.router != "vsa":
        warnings.append("This model was trained for VSA, and its gates aren't applied without it. Choose vsa.")
    if execution.router == "vsa" and not is_vsa_model:
        warnings.append("This model wasn't trained for VSA, so expect damage. sol is meant for such models.")

    jobs = {neighbour.job for neighbour in neighbours}
    lost_sparsity = execution.router is None and jobs & {Job.SOL, Job.VSA, Job.OTHER_SPARSE}
    lost_8_bits = not execution.int8 and Job.INT8 in jobs
    if lost_sparsity or lost_8_bits:
        warnings.append(f"That may be slower than the attention that it replaces. {AUTO} follows the workflow.")
    return warnings
