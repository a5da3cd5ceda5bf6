"""Dry runs, so that a benchmark does not first fail on a rented GPU."""

import json
from dataclasses import replace

from benchmarks import draft_steps, expert_cache, products, scripted_agent, synth_gguf
from ringlet.config import EngineConfig
from tests.support.serving import HELLO, serving


def test_products_cycle_through_separate_copies(cpu_backend, monkeypatch):
    monkeypatch.setattr(products, "CYCLED_BYTES", 100_000)
    store = cpu_backend.new_store()
    matrices = products.resident_copies(cpu_backend, store, "Q4_0", 1024, 64)
    rounding, launches = products.bind(cpu_backend, store, matrices, 1)
    assert len(launches) == len(set(matrices)) == 3
    assert products.seconds(cpu_backend, rounding, launches) > 0


def test_each_product_has_its_own_launch_on_a_gpu(kernel_backend, monkeypatch):
    monkeypatch.setattr(products, "CYCLED_BYTES", 100_000)
    store = kernel_backend.new_store()
    matrices = products.resident_copies(kernel_backend, store, "Q4_0", 1024, 64)
    _, launches = products.bind(kernel_backend, store, matrices, 1)
    assert [launch.name for launch in launches] == ["packed_gemv"] * 3


def test_draft_steps_take_as_many_drafts_as_they_say(tmp_path, capsys):
    shape = replace(synth_gguf.SHAPES["qwen35-tiny"], mtp=True)
    synth_gguf.write(path := tmp_path / "mtp.gguf", shape, "Q2_0", 256, seed=0)
    for kind in "lookup", "mtp":
        draft_steps.main([str(path), "--drafts", "2,9", "--steps", "2", "--spec-type", kind])
        assert [line.split("|")[2] for line in capsys.readouterr().out.splitlines()[2:]] == [
            " 0 ",
            " 2 ",
            " 9 ",
        ]


def test_the_expert_cache_learns_a_skewed_router(tmp_path, cpu_backend, monkeypatch):
    """The CPU's kernels stand in for the GPU's, and no weights are swapped."""
    monkeypatch.setattr(expert_cache, "ROUNDS", 3)
    monkeypatch.setattr(expert_cache, "open_backend", lambda config: cpu_backend)
    info = cpu_backend.info._replace(is_accelerator=True, offloads_experts=True)
    for name, value in ("info", info), ("host", lambda self: self), ("replace_rows", lambda *_: None):
        monkeypatch.setattr(type(cpu_backend), name, value)
    shape = synth_gguf.Shape("qwen35moe", 1, 64, 64, 1, 1, 64, 260, 1, 2, 32, experts=128, used=2)
    synth_gguf.write(path := tmp_path / "moe.gguf", shape, "F16", 0, 0)
    bench = expert_cache.load(path, EngineConfig(n_cpu_moe=1, moe_cache_mib=1, spec_type="none"), skew=5)
    first, _, last = (int(line.partition("%")[0].split()[-1]) for line in expert_cache.rounds(bench))
    assert first < 50 < last


def test_the_scripted_agent_makes_its_call_and_confirms_only_the_right_result(tmp_path):
    scripted_agent.write(path := tmp_path / "agent.gguf", "read", {"path": "/a b.txt"}, "word7")
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    tools = [
        {"type": "function", "function": {"name": name, "parameters": parameters}}
        for name in ("read", "write")
    ]
    with serving(path, context=1024) as served:

        def answer(*messages):
            reply = served.post(
                "/v1/chat/completions", messages=[*HELLO, *messages], tools=tools, max_tokens=40
            )
            return reply.json()["choices"][0]["message"]

        (call,) = (asking := answer())["tool_calls"]
        assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
            "read",
            {"path": "/a b.txt"},
        )
        for result, confirms in ("1: word7", True), ("No such file.", False):
            said = answer(asking, {"role": "tool", "tool_call_id": call["id"], "content": result})["content"]
            assert (said == scripted_agent.CONFIRMATION) == confirms
