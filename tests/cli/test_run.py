import re

import pytest

from ringlet.config import SPEC_TYPES
from ringlet.engine import Engine
from ringlet.gguf import PendingTensor, write_gguf
from ringlet.text import Tokenizer
from ringlet.weights import WeightFile
from tests.support.engines import set_free_memory
from tests.support.puppet import make_it_say
from tests.support.scripted import SENTENCE, write_scripted
from tests.support.templates import QWEN_XML
from tests.support.vocabularies import END, START


@pytest.fixture
def prompts(monkeypatch):
    """The ids of every prompt that reaches the engine."""
    seen, submit = [], Engine.submit

    def recording(engine, prompt, *arguments, **options):
        seen.append(list(prompt))
        return submit(engine, prompt, *arguments, **options)

    monkeypatch.setattr(Engine, "submit", recording)
    return seen


def test_the_reply_goes_to_stdout_as_it_is_and_the_speed_to_stderr(ringlet, scripted_file):
    done = ringlet("run", scripted_file, "Hi")
    assert (done.status, done.out) == (0, SENTENCE + "\n")
    speed = r"prompt: 21 tokens, [\d.]+ tokens/s; reply: 9 tokens, [\d.]+ tokens/s"
    assert re.fullmatch(speed, done.err.splitlines()[-1])


def test_a_system_message_leads(ringlet, scripted_file, prompts):
    ringlet("run", scripted_file, "Hi", "--system", "Be brief", "-n", 1)
    turns = [START, *b"system\nBe brief", END, *b"\n", START, *b"user\nHi", END, *b"\n"]
    assert prompts == [[*turns, START, *b"assistant\n"]]


@pytest.mark.parametrize(
    ("argument", "piped", "expected"),
    [
        ([], "é\ntwo\n".encode(), "é\ntwo"),
        ([], "\ufeffé\r\ntwo\r\n".encode(), "é\ntwo"),
        ([], b" one\n\n", " one\n"),
        (["Sum up:"], b"text\n", "Sum up:\n\ntext"),
        (["one\n"], b"", "one\n"),
    ],
)
def test_the_prompt_is_the_argument_and_then_the_pipe(
    ringlet, scripted_file, prompts, argument, piped, expected
):
    ringlet("run", scripted_file, *argument, "--raw", "-n", 1, stdin=piped)
    assert prompts == [list(expected.encode())]


@pytest.mark.parametrize("greedy", [("--temp", 0), ("--top-k", 1), ("--top-p", 0.1), ("--min-p", 0.9)])
def test_sampling_options_take_effect(ringlet, scripted_file, greedy):
    assert ringlet("run", scripted_file, "?", "--raw", "-n", 24, "--seed", 1, *greedy).out == "x" * 24 + "\n"


def test_a_seed_repeats_a_reply(ringlet, scripted_file):
    first, again, other = (
        ringlet("run", scripted_file, "?", "--raw", "-n24", "--seed", s).out for s in "112"
    )
    assert first == again != other


def test_it_takes_the_template_and_grammar_flags_of_serve(ringlet, scripted_file, prompts):
    template = "--chat-template", "{{ messages[-1].content }}{{ mark }}"
    ringlet("run", scripted_file, "Hi", *template, "--chat-template-kwargs", '{"mark": "!"}')
    assert prompts == [list(b"Hi!")]
    assert ringlet("run", scripted_file, "a", "--raw", "--grammar", 'root ::= "no"').out == "no\n"
    assert ringlet("run", scripted_file, "Hi", "--stop", " brown").out == "[bold]The quick\n"


def test_a_pipe_gets_every_character_unless_a_grammar_shapes_the_answer(
    ringlet, tmp_path, monkeypatch, prompts
):
    path = write_scripted(tmp_path / "q.gguf", {"tokenizer.chat_template": QWEN_XML})
    tokenizer = Tokenizer(WeightFile(path).metadata)
    make_it_say(monkeypatch, tokenizer.encode("**Hm**\x1b[0m</think>\n\n7"))
    assert ringlet("run", path, "Hi").out == "**Hm**\x1b[0m</think>\n\n7\n"
    ringlet("run", path, "Hi", "--reasoning", "off", "-n", 1)
    assert ["</think>" in tokenizer.decode(prompt) for prompt in prompts] == [False, True]
    assert ringlet("run", path, "Hi", "--json-schema", '{"const": 7}').out == "7\n"


def test_a_reply_cut_by_the_context_says_so(ringlet, scripted_file):
    assert "filled the context of 16" in ringlet("run", scripted_file, "a", "--raw", "-c", 16).err
    assert "filled" not in ringlet("run", scripted_file, "a", "--raw", "-c", 16, "-n", 4).err


def test_bad_files_give_one_line(ringlet, scripted_file, tmp_path):
    def complaint(name):
        return ringlet("run", tmp_path / name, "Hi").complaint

    (tmp_path / "cut.gguf").write_bytes(scripted_file.read_bytes()[:-1000])
    (tmp_path / "page.gguf").write_text("<html>Not the model, but its page on the hub</html>")
    write_scripted(tmp_path / "mamba.gguf", {"general.architecture": "mamba"})
    write_scripted(tmp_path / "viking.gguf", {"tokenizer.ggml.pre": "viking"})
    write_gguf(
        tmp_path / "type.gguf", {"general.architecture": "llama"}, [PendingTensor("w", (32,), 99, 0, [])]
    )
    assert "does not exist" in complaint("missing.gguf")
    assert "truncated" in complaint("cut.gguf")
    assert "not a GGUF" in complaint("page.gguf")
    assert "mamba" in complaint("mamba.gguf")
    assert "viking" in complaint("viking.gguf")
    assert "unknown type 99" in complaint("type.gguf")
    assert "too long" in complaint("x" * 300)


@pytest.mark.parametrize(
    ("arguments", "piped", "cause"),
    [
        ([], b"", "no prompt"),
        ([], "Hi".encode("utf-16"), "not UTF-8"),
        (["caf\udce9"], b"", "UTF-8"),
        (["a" * 100, "--raw", "-c", 64], b"", r"100.*64"),
        (["Hi", "--raw", "--system", "Be brief"], b"", "--system"),
        (["Hi", "--raw", "--reasoning", "off"], b"", "--raw skips"),
        (["Hi", "--top-p", 2], b"", "top.p"),
        (["Hi", "-c", -1], b"", "context"),
        (["Hi", "--device", "tpu"], b"", "tpu"),
    ],
)
def test_bad_input_gives_one_line(ringlet, scripted_file, arguments, piped, cause):
    assert re.search(cause, ringlet("run", scripted_file, *arguments, stdin=piped).complaint)


def test_too_little_memory_gives_one_line(ringlet, scripted_file, monkeypatch):
    set_free_memory(monkeypatch, lambda device: 100_000)
    assert "memory" in ringlet("run", scripted_file, "Hi").complaint


@pytest.mark.parametrize("command", [["run", "a", "--raw"], ["bench", "-p", 0, "-r", 1]])
def test_the_budget_is_printed_and_so_is_an_idle_ngl(ringlet, scripted_file, command):
    done = ringlet(command[0], scripted_file, *command[1:], "-n", 1, "--device", "cpu", "-ngl", 9)
    idle, budget, *_ = done.err.splitlines()
    assert idle.endswith("-ngl has no effect.") and re.fullmatch(r"Context \d+.* GB free\.", budget)


@pytest.mark.parametrize("flags", ["-t 0", "-c x", "-ngl -1", "-b 0"])
def test_a_number_out_of_range_is_wrong_usage(ringlet, scripted_file, flags):
    assert ringlet("run", scripted_file, "a", *flags.split()).status == 2


@pytest.mark.parametrize("kind", sorted(name for name, method in SPEC_TYPES.items() if method != "model"))
def test_every_spelling_of_a_spec_type_runs(ringlet, scripted_file, kind):
    assert ringlet("run", scripted_file, "a", "--raw", "-n", "1", "--spec-type", kind).status == 0
