"""Dry runs, so that a benchmark does not first fail on a rented GPU."""

import json
from dataclasses import replace

from benchmarks import draft_steps, products, scripted_agent, synth_gguf
from tests.support.serving import HELLO, serving


def test_products_cycle_through_separate_copies(cpu_backend, monkeypatch):
    monkeypatch.setattr(products, "CYCLED_BYTES", 100_000)
    store = cpu_backend.new_store()
    matrices = products.resident_copies(cpu_backend, store, "Q4_0", 1024, 64)
    rounding, launches = products.bind(cpu_backend, store, matrices, 1)
    assert len(launches) == len(set(matrices)) == 3
    assert products.seconds(cpu_backend, rounding, launches) > 0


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
