"""SmolLM2-135M-Instruct from the hub, through the converter and the whole API."""

import pytest
import torch
import transformers

import ringlet
from ringlet.convert import convert
from ringlet.hub import locate_checkpoint

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TEXTS = [
    "Hello world! It's 2,048.5 o'clock; I'LL  wait   \n\n\tfor 12  34 of them ",
    "def f(x):\r\n    return x**2  # ²³ ½ ٣",
    "नमस्ते สวัสดี 你好，世界 naïve e\u0301 🦊👩‍👩‍👧",
    "<|im_start|>user\n<|im_end|><|im_ <reponame>x",
    "a" * 5000,
]


@pytest.fixture(scope="module")
def checkpoint():
    return locate_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def load_as(checkpoint, tmp_path):
    path = tmp_path / "smol.gguf"

    def load(type, rotate=None, device="cpu"):
        convert(checkpoint, path, type=type, rotate=rotate)
        return ringlet.load(path, device=device, context=256)

    yield load
    path.unlink(missing_ok=True)


def test_f16_gives_the_ids_and_the_greedy_text_of_transformers(checkpoint, load_as):
    # AutoTokenizer swaps in GPT-2's splitting, and so loses the digit rule that is in tokenizer.json.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(checkpoint)
    reference = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = reference.generate(**prompt, do_sample=False, max_new_tokens=20)[0, -20:].tolist()

    with load_as("F16") as model:
        assert [model.tokenize(text) for text in TEXTS] == [tokenizer.encode(text) for text in TEXTS]
        reply = model.chat(messages, temperature=0, max_tokens=20)
    assert reply == ringlet.Reply(tokenizer.decode(expected), expected, "length")


@pytest.mark.parametrize("rotate", [None, 64])
@pytest.mark.parametrize("type", ["Q8_0", "Q4_0"])
def test_packed_files_answer_sensibly(load_as, type, rotate):
    with load_as(type, rotate) as model:
        assert "Paris" in model.chat(QUESTION, temperature=0, max_tokens=8).text


@pytest.mark.targets
@pytest.mark.exhaustive
def test_webgpu_answers_sensibly(load_as, webgpu_backend):
    with load_as("Q4_0", device="webgpu") as model:
        assert "Paris" in model.chat(QUESTION, temperature=0, max_tokens=8).text
