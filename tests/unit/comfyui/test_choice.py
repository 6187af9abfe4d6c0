"""Which attention the node runs, when it steps aside, and what it says."""

import logging
import sys
from types import SimpleNamespace

import pytest
import torch

from h3q.checkpoint.recipe import Vsa
from h3q.comfyui import speed
from h3q.comfyui.choice import AS_TRAINED, AUTO, Request, choose
from h3q.comfyui.neighbours import Job, Neighbour
from h3q.comfyui.notes import Notes
from h3q.errors import H3QError
from h3q.kernels.backend import Backend
from h3q.models.dit.execution import ExecutionConfig

CHUNKS = Neighbour("a chunking node", Job.CHUNKS)
PYTORCH = Neighbour("PyTorch", Job.EXACT)
SAGE = Neighbour("Sage", Job.INT8)
SOL = Neighbour("a sparse node", Job.SOL, tau=1.3, picks_blocks=True)
VSA = Neighbour("a sparse node", Job.VSA, sparsity=0.9, picks_blocks=True)
UNKNOWN = Neighbour("a guidance node", Job.UNKNOWN)
V2 = {"trained": Vsa(64, 0.8, 0.8), "has_gates": True}
DEVICE = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("attention", "model", "neighbours", "expected"),
    [
        (AUTO, {}, [], "exact"),
        (AUTO, {}, [PYTORCH, CHUNKS], "exact"),
        (AUTO, {}, [SAGE], "int8"),
        (AUTO, {}, [SOL, SAGE], "sol-int8"),
        (AUTO, V2, [], "vsa"),
        (AUTO, V2, [SAGE], "vsa-int8"),
        (AUTO, V2, [SOL], "vsa-int8"),
        (AUTO, {"has_gates": True}, [VSA], "vsa-int8"),
        (AUTO, {"has_gates": True}, [], "exact"),
        (AS_TRAINED, {}, [SAGE], "exact"),
        (AS_TRAINED, V2, [VSA], "vsa"),
        ("exact", {}, [SOL, UNKNOWN], "exact"),
    ],
)
def test_the_attention(attention, model, neighbours, expected):
    choice = choose(Request(attention, 0.5, **model), neighbours)
    assert choice.execution.attention == expected
    assert choice.execution.attn_chunk_budget == 0.5
    for neighbour in neighbours:
        assert f"Taking over {neighbour.job.value} from {neighbour.name}." in choice.notes


def test_a_sparse_node_sets_the_threshold_and_the_dense_blocks():
    choice = choose(Request(AUTO, 2, sol_tau=0.5), [SOL])
    assert choice.execution.sol_tau == 1.3
    assert choice.neighbour_picks_blocks
    assert choice.dense_blocks_are_exact
    assert not choose(Request(AUTO, 2), [SOL, SAGE]).dense_blocks_are_exact


def test_the_trained_sparsity_wins_over_a_sparse_nodes():
    choice = choose(Request(AUTO, 2, **V2), [VSA])
    assert choice.execution.vsa.sparsity == 0.8
    assert not choice.neighbour_picks_blocks
    assert choose(Request(AUTO, 2, has_gates=True), [VSA._replace(sparsity=0.7)]).execution.vsa.sparsity == 0.7


def test_unknown_attention_is_never_dropped_by_default():
    choice = choose(Request(AUTO, 2), [SOL, UNKNOWN])
    assert choice.execution is None
    assert "a guidance node" in choice.notes[0]


@pytest.mark.parametrize(
    ("request_", "neighbours", "words"),
    [
        (Request("exact", 2), [SAGE], "may be slower"),
        (Request("int8", 2), [SOL], "may be slower"),
        (Request("exact", 2, **V2), [], "gates aren't applied"),
        (Request(AUTO, 2, has_gates=True), [], "gates aren't applied"),
        (Request("vsa", 2), [], "expect damage"),
    ],
)
def test_an_ill_suited_choice_gets_a_note(request_, neighbours, words):
    assert words in choose(request_, neighbours).notes[-1]


def test_vsa_is_refused_without_the_gates_or_the_recipe():
    with pytest.raises(H3QError, match="Update ComfyUI"):
        choose(Request(AUTO, 2, trained=Vsa()))
    with pytest.raises(H3QError, match="can't tell how"):
        choose(Request(AS_TRAINED, 2, has_gates=True))


def test_without_triton_the_note_has_the_cause_and_the_remedy(monkeypatch):
    slow = Backend("the slow path: Triton can't be imported", remedy='Run: pip install "triton-windows>=3.6,<3.7"')
    monkeypatch.setattr(speed, "backend_for", lambda device: slow)
    monkeypatch.delenv("H3Q_KERNELS", raising=False)
    note = speed.slow_path_note(DEVICE)
    assert slow.description in note
    assert slow.remedy in note
    monkeypatch.setenv("H3Q_KERNELS", "torch")
    assert speed.slow_path_note(DEVICE) is None


def test_a_failed_attention_kernel_matters_only_where_it_is_used(monkeypatch):
    monkeypatch.delenv("H3Q_KERNELS", raising=False)
    monkeypatch.setattr(speed, "backend_for", lambda device: Backend("Triton", triton=True))
    monkeypatch.setattr(speed, "kernel_for", lambda operation, device: None if "int8" in operation else "plain")
    assert speed.slow_path_note(DEVICE, ExecutionConfig(attention="sol")) is None
    assert "int8_attention" in speed.slow_path_note(DEVICE, ExecutionConfig(attention="int8"))


def test_notes_are_logged_and_sent_once(monkeypatch, caplog):
    sent = []
    server = SimpleNamespace(client_id="browser", send_sync=lambda event, message, client: sent.append(message))
    monkeypatch.setitem(sys.modules, "server", SimpleNamespace(PromptServer=SimpleNamespace(instance=server)))
    with caplog.at_level(logging.WARNING):
        notes = Notes("7", ["fixed"])
        notes.show(["a\x1bb"])
        notes.show(["a\x1bb"])
    assert caplog.messages == ["h3q: fixed", r"h3q: a\x1bb"]
    assert [(message["node"], message["output"]["text"]) for message in sent] == [("7", ["fixed", r"a\x1bb"])]
