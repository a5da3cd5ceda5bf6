"""SmolVLM-256M reads a drawn word, by way of each client. One tile is enough for that."""

import base64
from contextlib import closing

import pytest
import transformers

from ringlet.cli.chat.session import Session
from ringlet.cli.conversation import Conversation
from ringlet.hub import locate_checkpoint
from tests.support.browser import Tab, chromium
from tests.support.serving import serving
from tests.support.vision import asking, drawn, load, saved

pytestmark = pytest.mark.targets

NAME, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "What word is written in the picture?"
GREEDY = {"temperature": 0, "max_tokens": 16}


@pytest.fixture(scope="module")
def served():
    with serving(NAME, context=1024, engine={"image_max_tokens": 64}, options=GREEDY) as served:
        yield served


def encoded(word):
    return base64.b64encode(saved(drawn(word))).decode()


def test_the_official_clients_get_the_word(served):
    question, url = {"type": "text", "text": QUESTION}, "data:image/png;base64,"
    messages = asking({"type": "image_url", "image_url": {"url": url + encoded("ORANGE")}}, question)
    assert (
        "ORANGE"
        in served.openai.chat.completions.create(model="any", messages=messages).choices[0].message.content
    )
    items = asking(
        {"type": "input_image", "image_url": url + encoded("RIVER")}, question | {"type": "input_text"}
    )
    assert "RIVER" in served.openai.responses.create(model="any", input=items).output_text.upper()
    source = {"type": "base64", "media_type": "image/png", "data": encoded("TIGER")}
    messages = asking({"type": "image", "source": source}, question)
    assert (
        "TIGER"
        in served.anthropic.messages.create(model="any", max_tokens=16, messages=messages)
        .content[0]
        .text.upper()
    )
    assert "PIANO" in served.ollama.generate("any", QUESTION, images=[saved(drawn("PIANO"))]).response.upper()


def test_the_terminal_and_the_chat_page_get_the_word(served, tmp_path):
    (path := tmp_path / "word.png").write_bytes(saved(drawn("ORANGE")))
    session = Session(conversation := Conversation(served.service.model, GREEDY, {}, None, False))
    for line in f"/image {path}", QUESTION:
        session.handle(line)
    assert "ORANGE" in conversation.turns[-1]["content"]
    with chromium() as browser:
        tab = Tab(browser.new_page(), None).open(served.url)
        tab.choose("Attach", path.name, path.read_bytes(), "image/png")
        tab.find("li.picture").wait_for()
        tab.send(QUESTION)
        tab.reply.get_by_text("ORANGE").wait_for(timeout=120_000)


def test_the_prompt_is_that_of_transformers():
    folder = locate_checkpoint(NAME)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, 64
    )
    image, question = {"type": "image", "image": drawn("A")}, {"type": "text", "text": QUESTION}
    with closing((model := load(NAME)).driver):
        for chat in asking(image, question), asking(question, image):
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            assert model.prompter.plain_chat(chat).ids == processor([image["image"]], text).input_ids[0]
