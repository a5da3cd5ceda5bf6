"""What `ringlet serve` makes of a launch line. tests/server runs the server itself."""

import os
import socket
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers
from typer.main import get_command

from ringlet.cli import serve_router
from ringlet.cli.app import build_app, run_app
from ringlet.cli.ignored_flags import GROUPS
from ringlet.cli.llama_variables import translate
from ringlet.text.default_template import template_source
from ringlet.text.template import render
from tests.support.serving import HELLO

OWN_FLAGS = get_command(build_app()).commands["serve"].own_flags


def resolve(words, **variables):
    line, _ = translate(words, {f"LLAMA_ARG_{name}": value for name, value in variables.items()}, OWN_FLAGS)
    return line.arguments, line.ignored


@pytest.mark.parametrize(
    ("line", "ours", "ignored"),
    [
        ("--lora a --lora-scaled b 0.5 --lora-scaled c:2 m", "--lora=a --lora=b:0.5 --lora=c:2 m", ""),
        ("-md s --draft-max 4 --spec-type a,b", "--model-draft=s --spec-draft-n-max=4 --spec-type=a", ""),
        ("-cpent -1 --spec-draft-type-k q8_0 -no-ag m", "m", "-cpent --spec-draft-type-k -no-ag"),
        ("-mg 0 -m a.gguf", "--model=a.gguf", "-mg"),
        ("-mg 1 -ts 0,0,1 -ts 1,1", "--main-gpu=1 --main-gpu=2", "-ts"),
        ("--rope-freq-scale 0.25 --yarn-beta-fast 32 --rope-freq-base 0", "--rope-scale=4.0", ""),
        ("--grammar -x --no-webui -r -y", "--grammar=-x --no-ui --stop=-y", ""),
        ("-fa m.gguf -fa on --flash-attn=off", "m.gguf", "-fa -fa --flash-attn"),
        ("--ctx-size 0 -ngl all -n -1 --top_k 5", "--gpu-layers=9999 --top-k=5", ""),
        ("-dev Vulkan1 -dev MTL0 -dev Metal", "--device=webgpu:1 --device=webgpu:0 --device=metal", ""),
        ("-dev CUDA1 -dev cuda:0 --api-key -mg", "--device=cuda:1 --device=cuda:0 --api-key=-mg", ""),
        (
            "--control-vector-layer-range 1 2 my_model=1.gguf",
            "my_model=1.gguf",
            "--control-vector-layer-range",
        ),
    ],
)
def test_llama_servers_flags_are_resolved(line, ours, ignored):
    assert resolve(line.split()) == (ours.split(), ignored.split())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([""], "Name one model"),
        (["a", "-m", "b"], "Name one model"),
        (["a", "-mx"], "no flag -mx"),
        (["a", "-c"], "-c needs a value"),
        (["a", "--ssl-key-file", "k"], "no TLS"),
        (["a", "--yarn-beta-fast", "8"], "--yarn-beta-fast cannot be used"),
        (["a", "--chat-template", "vicuna"], "--chat-template cannot be 'vicuna'"),
        (["a", "--logit-bias", "cat"], "--logit-bias cannot be"),
        (["a", "--grammar", "g", "-j", "{}"], "only one of"),
        (["a", "--api-prefix", "/{x}"], "--api-prefix cannot be"),
        (["a", "--api-key", ""], "key is empty"),
        (["a", "--chat-template-kwargs", "[]"], "JSON object"),
        (["a", "--top-p", "7"], "top_p cannot be"),
    ],
)
def test_a_bad_line_is_refused_before_loading(ringlet, words, cause):
    assert cause in ringlet("serve", *words).complaint


@pytest.fixture
def launch(ringlet, monkeypatch):
    """What a launch line would hand to the model and the server."""

    def run(*words):
        seen = SimpleNamespace()

        def in_process(load, config):
            seen.load, seen.template, seen.config = load.keywords, load.keywords["template"], config
            return nullcontext(SimpleNamespace(name="a"))

        def make_server(backend, access, **routes):
            seen.keys, seen.routes = access.keys, routes
            return SimpleNamespace(run=lambda sockets: None)

        monkeypatch.setattr("ringlet.server.engine_client.in_process", in_process)
        monkeypatch.setattr("ringlet.server.launcher.make_server", make_server)
        seen.err = ringlet("serve", "a", "--port", 0, *words).err
        return seen

    return run


def test_keys_add_up_and_a_file_gives_one_on_each_line(launch, tmp_path, monkeypatch):
    (file := tmp_path / "keys").write_bytes(
        b"\xef\xbb\xbfalpha\r\n# the team\r\n#revoked\r\n\r\ntwo words\r\n"
    )
    monkeypatch.setenv("LLAMA_API_KEY", "e f,g")
    seen = launch("--api-key", "a,b", "--api-key", "c", "--api-key-file", file)
    assert (seen.keys, launch().keys) == (["a", "b", "c", "alpha", "two words"], ["e f", "g"])


def test_a_template_file_is_the_same_however_it_was_saved(launch, tmp_path):
    (file := tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert launch("--chat-template-file", file).template == "a\nb"


@pytest.mark.parametrize(
    ("flag", "data", "cause"),
    [
        ("--api-key-file", b"# none yet\n", "key is empty"),
        ("--api-key-file", "key".encode("utf-16"), "not UTF-8"),
        ("--chat-template-file", "text".encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_unusable_file_is_refused(ringlet, tmp_path, flag, data, cause):
    (file := tmp_path / "file").write_bytes(data)
    assert cause in ringlet("serve", "a", flag, file).complaint


def test_the_flags_that_shape_replies_reach_the_server(launch):
    seen = launch("--reasoning-format", "none", "--no-prefill-assistant")
    assert (seen.config.reasoning_format, seen.config.prefill_assistant) == ("none", False)
    assert "no effect" not in seen.err


@pytest.mark.parametrize(("flag", "status"), [("--context=1000000000", 75), ("--device=abacus", 1)])
def test_only_a_lack_of_memory_has_the_status_for_which_the_router_evicts(
    scripted_file, monkeypatch, flag, status
):
    monkeypatch.setattr(
        "sys.argv", ["ringlet", "serve", str(scripted_file), "--port=0", "--device=cpu", flag]
    )
    with pytest.raises(SystemExit) as ending:
        run_app(memory_error_status=75)
    assert ending.value.code == status


def test_a_taken_port_is_named_before_loading(ringlet):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Change --host or --port" in ringlet("serve", "a", "--port", taken.getsockname()[1]).complaint


@pytest.mark.parametrize(("key", "warns"), [([], True), (["--api-key", "k"], False)])
def test_listening_beyond_loopback_without_a_key_warns(ringlet, monkeypatch, key, warns):
    monkeypatch.setattr("ringlet.server.launcher.bind_socket", lambda *_: socket.socket())  # never bound
    assert ("Warning: anyone" in ringlet("serve", "missing.gguf", "--host", "0.0.0.0", *key).err) == warns


def test_no_flag_is_both_ours_and_ignored():
    names = [name for group in GROUPS for name in f"{group.switches} {group.value_flags}".split()]
    assert len(names) == len(set(names)) and not OWN_FLAGS.keys() & names


def test_a_flag_that_users_may_miss_is_explained(launch):
    assert "-sm --rpc: One device runs the model; use --split" in launch("-sm", "row", "--rpc", "x").err


@pytest.mark.parametrize(
    ("variables", "line", "ours", "ignored"),
    [
        (
            {"CTX_SIZE": "64", "N_PARALLEL": "2", "THINK": "none"},
            "",
            "--context=64 --parallel=2 --reasoning-format=none",
            "",
        ),
        ({"CTX_SIZE": "64", "N_GPU_LAYERS": "3"}, "-c 0 -ngl 1", "--gpu-layers=1", ""),
        ({"HF_REPO": "a/b", "PORT": ""}, "m --alias x", "m --alias=x", ""),
        ({"MODEL": "m", "CHAT_TEMPLATE_FILE": "f"}, "--chat-template t", "--model=m --chat-template=t", ""),
        ({"CACHE_PROMPT": "0", "OFFLINE": "true", "JINJA": "1"}, "", "--no-cache-prompt --offline", ""),
        ({"NO_WEBUI": "", "UI": "1"}, "", "--ui --no-ui", ""),
        ({"FLASH_ATTN": "on", "NEW": "1", "CPU_MOE": "0"}, "", "", "CPU_MOE FLASH_ATTN NEW"),
    ],
)
def test_variables_stand_for_flags_and_the_line_overrides_them(variables, line, ours, ignored):
    assert resolve(line.split(), **variables) == (ours.split(), [f"LLAMA_ARG_{x}" for x in ignored.split()])


def test_older_variables_are_read_too():
    line, _ = translate([], {"LLAMA_OFFLINE": "1", "LLAMA_CHAT_TEMPLATE_KWARGS": "{}"}, OWN_FLAGS)
    assert line.arguments == ["--chat-template-kwargs={}", "--offline"]


def test_a_compose_files_variables_reach_the_server(launch, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "ringlet.server.launcher.bind_socket", lambda *_: socket.create_server(("127.0.0.1", 0))
    )
    (file := tmp_path / "my keys").write_text("secret\n")
    for name, value in {"API_KEY_FILE": str(file), "CTX_SIZE": "512", "HOST": "0.0.0.0"}.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    seen = launch("--api-key", "other")
    assert (seen.keys, seen.load["config"].context) == (["other", "secret"], 512)
    assert "Warning: LLAMA_ARG_HOST opens this server" in seen.err


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("API_KEY_FILE", "", "key is empty"),
        ("SSL_KEY_FILE", "key.pem", "LLAMA_ARG_SSL_KEY_FILE cannot be used"),
        ("OFFLINE", "maybe", "LLAMA_ARG_OFFLINE cannot be 'maybe'"),
    ],
)
def test_a_bad_variable_stops_the_start(ringlet, monkeypatch, name, value, cause):
    monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    assert cause in ringlet("serve", "a").complaint


def test_defaults_for_requests_reach_the_server(launch, tmp_path):
    words = (
        "-l 7+1.5 --logit-bias 2-inf --ignore-eos -r a\\nb --api-prefix llm/ --no-webui --skip-chat-parsing"
    )
    seen = launch(*words.split(), "--grammar", 'root ::= "a"', "--sse-ping-interval", "3")
    config, options = seen.config, seen.config.options
    assert (options["logit_bias"], options["ignore_eos"], options["stop"]) == (
        {7: 1.5, 2: -1e6},
        True,
        ["a\nb"],
    )
    assert (config.constraint, config.parse_replies, config.ping_seconds) == (
        {"grammar": 'root ::= "a"'},
        False,
        3,
    )
    assert seen.routes == {"prefix": "/llm", "page": False} and "no effect" not in seen.err
    (file := tmp_path / "schema.json").write_bytes(b'\xef\xbb\xbf{"const": 1}\r\n')
    for flag in ["-jf", file], ["-j", '{"const": 1}']:
        assert launch(*flag).config.constraint["response_format"]["schema"] == {"const": 1}


def test_the_further_samplers_flags_reach_the_server(launch):
    words = """--sampler-seq dxat --typical-p 0.9 --top-nsigma 2 --dynatemp-exp 3 --mirostat-ent 4
    --mirostat-lr 5 --dry-sequence-breaker \\n --dry-sequence-breaker ; --dry-penalty-last-n -1 --temp 0.5"""
    seen = launch(*words.split())
    assert seen.config.options.items() >= {
        "samplers": ["dry", "xtc", "temperature"], "typical_p": 0.9, "top_n_sigma": 2, "dynatemp_exponent": 3,
        "mirostat_tau": 4, "mirostat_eta": 5, "dry_sequence_breakers": ["\n", ";"], "dry_penalty_last_n": -1,
        "temperature": 0.5,
    }.items()  # fmt: skip
    assert "no sampler 'a'" in seen.err and "no effect" not in seen.err
    assert launch("--dry-sequence-breaker", "none").config.options["dry_sequence_breakers"] == []


def test_the_models_flags_reach_the_loader(launch, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    words = """--override-kv a=int:1 --override-kv b=str:x --rope-scaling yarn --rope-scale 4
    --yarn-orig-ctx 8192 --hf-token hf_test --offline --lora x --lora-init-without-apply
    --chat-template {{messages}}"""
    seen = launch(*words.split())
    config = seen.load["config"]
    assert config.override_kv == {"a": 1, "b": "x"}
    assert (config.rope_scaling, config.rope_scale, config.yarn_orig_ctx) == ("yarn", 4, 8192)
    assert (seen.load["lora"], seen.template) == ({"x": 0}, "{{messages}}")
    assert constants.HF_HUB_OFFLINE and build_hf_headers()["authorization"] == "Bearer hf_test"


@pytest.mark.parametrize(("gpus", "device"), [(2, "cuda:1"), (1, "auto")])
def test_the_main_gpu_is_taken_if_it_exists(launch, monkeypatch, gpus, device):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    seen = launch("-mg", "1")
    assert (seen.load["config"].device, "no effect" in seen.err) == (device, device == "auto")


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("chatml", "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"),
        ("gemma", "<start_of_turn>user\nHello<end_of_turn>\n<start_of_turn>model\n"),
    ],
)
def test_a_template_may_be_named(name, prompt):
    assert render(template_source(name), {"messages": HELLO, "add_generation_prompt": True}) == prompt


@pytest.mark.parametrize(
    ("device", "has_adapter", "expected"),
    [("vulkan:1", False, True), ("auto", True, True), ("auto", False, False), ("cpu", True, False)],
)
def test_the_router_keeps_models_whole_on_webgpu_too(device, has_adapter, expected, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("ringlet.backends.webgpu.discovery.may_have_adapter", lambda: has_adapter)
    assert serve_router._sees_gpu(device) == expected
