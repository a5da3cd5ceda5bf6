"""The terminal chat, through a pseudo-terminal."""

import base64
import io
import stat
from contextlib import closing

import pytest
from rich.console import Console

from ringlet.cli.chat import markdown
from ringlet.cli.chat.session import Session
from ringlet.cli.conversation import Conversation
from ringlet.config import EngineConfig
from ringlet.llm.loaded_model import LoadedModel
from ringlet.text import Prompt
from tests.support.scripted import write_scripted
from tests.support.templates import QWEN_XML
from tests.support.terminal import PATIENCE, STALL, in_terminal
from tests.support.vision import noise, saved

CONTEXT = 2048
ANSWER = """# Title

Some **bold** `vector<int>` and <b>tags</b>,
a [link](https://a.test) and $x_1 * y$.

1. One
2. Two
   - inner

```python
LINES
```

|a|b|
|-|-|
|1|2|

End""".replace("LINES", "\n".join(f"x{i} = {i}" for i in range(30)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("chat") / "q.gguf", {"tokenizer.chat_template": QWEN_XML})


@pytest.fixture(scope="module")
def shared(model):
    with in_terminal(model.parent, "run", model, "--device", "cpu", "--reasoning", "off") as terminal:
        terminal.wait_for_prompt()
        yield terminal


@pytest.fixture
def chat(shared):
    shared.enter("/clear")
    shared.will_say("Fine.")
    return shared


def said(chat):
    """The texts of the last prompt's messages."""
    return [line for line in chat.prompt.splitlines() if line not in ("", "user", "assistant", "system")]


def test_markdown_is_formatted_once_and_thinking_is_set_apart(chat):
    chat.enter("/think on")
    chat.will_say(f"Let *me*\n\nthink.</think>{ANSWER}")
    *shown, speed = chat.enter("Hi").splitlines()
    chat.enter("/think default")
    assert shown[:14] == [
        *("> Hi", "│ Thinking", "│ Let me", "│", "│ think.", "", "Title", ""),
        *("Some bold vector<int> and <b>tags</b>,", "a link (https://a.test) and x_1 * y.", ""),
        *(" 1 One", " 2 Two", "    • inner"),
    ]
    assert shown[15:45] == [f"x{i} = {i}" for i in range(30)]
    assert [line.split() for line in shown[45:] if not {*line} & {*"─━"}] == [
        [],
        ["a", "b"],
        ["1", "2"],
        [],
        ["End"],
    ]
    assert speed.startswith("prompt: ")


def test_a_stream_shows_its_open_block_and_prints_what_the_whole_text_would(monkeypatch):
    def printed(pieces, **options):
        stream = markdown.MarkdownStream(console=Console(file=(file := io.StringIO()), width=40, **options))
        for piece in pieces:
            stream.write(piece)
        before = file.getvalue()
        stream.close()
        return before, file.getvalue()

    monkeypatch.setattr(markdown, "MIN_PAUSE", 0)
    monkeypatch.setattr(markdown, "PAUSE_FACTOR", 0)
    early, whole = printed(ANSWER)
    assert "x29 = 29" in early and whole == printed([ANSWER])[1]
    assert "unfinished" in printed(["An unfinished"], force_terminal=True, _environ={})[0]
    assert printed([f"|a|b|\n|-|-|\n|{'w' * 90}|c|"])[1].count("w") == 90
    assert "deep" in printed([">" * 50 + " deep"])[1]


def test_control_characters_cannot_drive_the_terminal(chat):
    chat.will_say("a\x1b]0;title\x07 \x9b2J \x08&#27;&#13;b\r\n```\n\x1b[2J\n```")
    assert chat.enter("Hi").splitlines()[1:4] == ["a␛]0;title␇ �2J ␈�b", "", "␛[2J"]
    assert chat.screen.title == ""


def test_editing_history_and_several_lines(chat):
    chat.enter("orld\x01W")
    chat.enter("\x1b[A!")
    chat.enter("one\x1b\rtwo")
    chat.enter("\x1b[200~  /pasted\r\n  lines\r\x1b[201~")
    chat.enter('"""three\rfour"""')
    chat.enter("/etc/hosts")
    typed = ["World", "World!", "one", "two", "  /pasted", "  lines", "three", "four", "/etc/hosts"]
    assert [line for line in said(chat) if line != "Fine."] == typed
    history = chat.folder / "ringlet/history"
    assert "World!" in history.read_text() and stat.S_IMODE(history.stat().st_mode) == 0o600


def test_ctrl_c_clears_the_line_or_stops_the_reply(chat):
    assert chat.enter("discarded", end="\x03") == "> discarded"
    assert "Ctrl-D leaves" in chat.enter("", end="\x03")
    chat.will_say(f"So **far**{STALL}")
    chat.type("Go\r")
    chat.wait(lambda: chat.text.endswith("So far"))
    chat.type("\x03")
    chat.wait_for_prompt()
    assert "> Go\nSo far\nprompt: " in chat.text
    chat.will_say("Fine.")
    chat.enter("On")
    assert said(chat) == ["Go", "So **far**", "On"]


def test_keys_typed_during_a_reply_wait_for_the_prompt(chat):
    chat.will_say(f"So far{STALL}")
    chat.type("Ahead\r")
    chat.wait(lambda: chat.text.endswith("So far"))
    assert not chat.echoes  # An echoed Enter would move the cursor, and each redraw would leave a stale line.
    chat.type("\x03")
    chat.wait_for_prompt()


def test_ollamas_spellings_and_a_system_message_of_several_lines(chat):
    chat.enter('/system """Be\rbrief"""')
    chat.enter("Hi")
    assert said(chat) == ["Be", "brief", "Hi"]
    assert chat.enter('/set system """Be\rkind"""').endswith("System message: Be\nkind")
    for line, level in {
        "think": "on",
        "think high": "high",
        "nothink": "off",
        "think default": "default",
    }.items():
        assert chat.enter(f"/set {line}").endswith(f"Thinking: {level}")
    chat.enter("/system default")


def test_text_that_is_no_unicode_is_refused(chat):
    (cut := chat.folder / "cut.json").write_text('[{"role": "assistant", "content": "\\ud83e"}]')
    for line in "caf\udce9", "/system caf\udce9", f"/load {cut}":
        assert "error: " in chat.enter(line)
    assert "Fine." in chat.enter("Hi")


def test_system_set_and_retry(chat):
    assert "no reply to retry" in chat.enter("/retry")
    chat.enter("/system Be brief")
    chat.enter("Hi")
    assert "max_tokens         3" in chat.enter("/set max-tokens=3")
    chat.will_say("Better.")
    assert chat.enter("/retry").splitlines()[1] == "Bet"
    for wrong in "top_p 7", "top_k many", "colour red", "max_tokens 0", "temp":
        assert chat.enter(f"/set {wrong}").splitlines()[1].startswith("error: ")
    assert "no command /nope" in chat.enter("/nope")
    chat.enter("/set parameter num_predict default")
    assert "Better." in chat.enter("More")
    assert said(chat) == ["Be brief", "Hi", "Bet", "More"]
    chat.enter("/system default")
    assert "top_p              0.95" in chat.enter("/set")
    assert "/retry" in chat.enter("/help")


def test_save_and_load(chat, model):
    path, size = chat.folder / "my chat.json", model.stat().st_size
    chat.enter("Hé")
    chat.enter(f"/save '{path}'")
    assert "exists" in chat.enter(f"/save {model}") and model.stat().st_size == size
    assert "error: The folder" in chat.enter(f"/save {chat.folder}/no/such.json")
    chat.enter("/clear")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert chat.enter(f"/load {path}").endswith("Fine.")
    (bad := chat.folder / "bad.json").write_text('[{"role": "user"}]')
    for wrong in bad, model, chat.folder, "":
        assert "error: " in chat.enter(f"/load {wrong}")
    chat.enter("On")
    assert said(chat) == ["Hé", "Fine.", "On"]
    assert "Saved 4 messages" in chat.enter(f"/save {path}")


def test_a_full_context_has_a_way_on(chat):
    def paste(text):
        return chat.enter(f"\x1b[200~{text}\x1b[201~")

    paste("a" * 900)
    assert f"too long for the context of {CONTEXT} tokens" in paste("x" * CONTEXT)
    paste("b" * 600)
    assert said(chat) == ["a" * 900, "Fine.", "b" * 600]
    assert "the first 2 messages are left out" in paste("c" * 600)
    assert "left out" not in chat.enter("d")
    assert said(chat) == ["b" * 600, "Fine.", "c" * 600, "Fine.", "d"]


def test_a_picture_goes_with_the_next_message_if_the_model_can_see(model, tmp_path, monkeypatch, capsys):
    (picture := tmp_path / "a b.jpg").write_bytes(png := saved(noise(9, 9)))
    loaded, seen = LoadedModel(model, EngineConfig(device="cpu")), []
    with closing(loaded.driver):
        session = Session(conversation := Conversation(loaded, {"max_tokens": 1}, {}, None, False))
        monkeypatch.setattr(conversation, "prompt", lambda turns: seen.append(turns) or Prompt([ord("!")]))
        session.handle(f"/image {picture}")
        assert "q.gguf cannot see pictures" in capsys.readouterr().err
        loaded.sees_pictures = True
        for line in f"/image {model}", f"/image {tmp_path}/a\\ b.jpg", "What?", "And?":
            session.handle(line)
    assert "is no PNG, JPEG" in capsys.readouterr().err
    part = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"},
    }
    assert [turn["content"] for turn in seen[-1]] == [[part, {"type": "text", "text": "What?"}], ".", "And?"]


def test_a_refused_message_takes_its_pictures_with_it(model, tmp_path, monkeypatch, capsys):
    def prompt(turns):
        return Prompt([ord("!")] * (1 if isinstance(turns[-1]["content"], str) else CONTEXT))

    noise(9, 9).save(picture := tmp_path / "a.png")
    loaded = LoadedModel(model, EngineConfig(device="cpu"))
    with closing(loaded.driver):
        session = Session(conversation := Conversation(loaded, {"max_tokens": 1}, {}, None, False))
        monkeypatch.setattr(conversation, "prompt", prompt)
        loaded.sees_pictures = True
        for line in f"/image {picture}", "What?", "Hi":
            session.handle(line)
    assert "pictures are no longer attached" in capsys.readouterr().err
    assert [turn["content"] for turn in conversation.turns] == ["Hi", "."]


@pytest.mark.targets
def test_ctrl_d_leaves_and_a_raw_reply_is_harmless_too(model, tmp_path):
    with in_terminal(tmp_path, "run", model, "--no-history") as chat:
        chat.wait_for_prompt()
        chat.enter("/help")
        chat.type("\x04")
        chat.wait(lambda: b"\x1b[?2004l" in chat.output.rpartition(b"\x1b[?2004h")[2])
        assert chat.process.wait(PATIENCE) == 0 and not (tmp_path / "ringlet").exists()
        assert chat.echoes
    with in_terminal(tmp_path, "run", model, "Hi", "--raw") as chat:
        chat.will_say("**a**\x1b[2J")
        chat.wait(lambda: "**a**␛[2J\nprompt: " in chat.text)
