"""Pictures with the prefix cache, batches, drafts and the budget, and as people save them."""

import io
import struct
import zlib
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from PIL import Image

from ringlet import InputError
from ringlet.backends.reference.backend import REFERENCE
from ringlet.convert import projector_path
from ringlet.engine import SamplingParams
from ringlet.engine.planning.budget import Usage
from ringlet.hub.projectors import projectors_of
from ringlet.llm.model import Model
from ringlet.media.picture import Picture
from tests.support.vision import PLACEHOLDER, asking, load, logits_of, noise, saved, write_model

GREEDY = SamplingParams(temperature=0)
FIRST, SECOND = noise(83, 45), noise(83, 45, seed=1)


@pytest.fixture
def open_model(tmp_path, monkeypatch, request):
    monkeypatch.setattr("ringlet.llm.loaded_model.open_backend", lambda config: REFERENCE)
    monkeypatch.setattr("ringlet.engine.worker.picture_feeder.CACHE_BYTES", 0)

    def open_model(name, **options):
        model = load(write_model(name, tmp_path), **{"spec_type": "none"} | options)
        request.addfinalizer(model.driver.close)
        return model

    return open_model


def submit(model, messages, max_tokens=6, params=GREEDY):
    prompt = model.prompter.plain_chat(messages)
    engine = model.driver.open_engine()
    return engine.submit(
        prompt.ids, params, max_tokens=max_tokens, boundaries=[], logprobs=True, media=prompt.media
    )


def reply(model, messages, **options):
    model.driver.open_engine().run_until_done(request := submit(model, messages, **options))
    return request


def logprobs_of(request):
    return [each.logprob for each in request.logprobs[: len(request.tokens)]]


def check_against_one_pass(model, messages, request):
    """A random model's greedy tokens hardly depend on its prompt, but their logprobs do."""
    prompt, tokens = model.prompter.plain_chat(messages), request.tokens
    logits = logits_of(model, prompt._replace(ids=[*prompt.ids, *tokens]))[len(prompt.ids) - 1 : -1]
    expected = logits.log_softmax(1)[range(len(tokens)), tokens].tolist()
    assert tokens and logprobs_of(request) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["qwen3vl", "gemma3"])
def test_a_follow_up_encodes_nothing_and_another_picture_never_hits(open_model, name):
    model = open_model(name)
    feeder, chat = model.driver.open_engine().pictures, asking(FIRST, SECOND, "Which?")
    first = reply(model, chat)
    chat += [{"role": "assistant", "content": "That."}, {"role": "user", "content": "Why?"}]
    follow_up = reply(model, chat)
    assert (follow_up.num_cached_tokens, feeder.encoded_tiles) == (first.prompt_length, 2)
    check_against_one_pass(model, chat, follow_up)

    other = reply(model, chat := asking(FIRST, FIRST, "Which?"))
    assert other.token_ids[: other.prompt_length] == first.token_ids[: first.prompt_length]
    assert other.num_cached_tokens == other.media.tiles[1].start
    check_against_one_pass(model, chat, other)


@pytest.mark.parametrize("name", ["qwen3vl", "gemma3"])
def test_a_prompt_resumes_from_disk_inside_a_picture_but_not_another(open_model, tmp_path, name):
    restart = partial(load, write_model(name, tmp_path), spec_type="none", cache_dir=str(tmp_path))
    model = restart()
    text = "a" * (131 - model.prompter.plain_chat(asking("a", FIRST)).media.tiles[0].stop)
    reply(model, asking(text, FIRST, "x"))
    for picture, cached in (FIRST, 128), (SECOND, 64):
        model.driver.close()
        model = restart()
        request = reply(model, chat := asking(text, picture, "y"))
        assert 64 <= request.media.tiles[0].start < 128 < request.media.tiles[0].stop
        assert request.num_cached_tokens == cached
        check_against_one_pass(model, chat, request)
    model.driver.close()


@pytest.mark.parametrize("name", ["qwen35", "gemma4"])
def test_a_batch_gives_what_each_request_gives_alone(open_model, name):
    model = open_model(name, max_prefill_tokens=128)
    chats = [asking("a" * 40 * i, noise(90, 40 + 9 * i, i), "?") for i in range(3)]
    requests = [submit(model, chat) for chat in chats]
    for request, chat in zip(requests, chats, strict=True):
        model.driver.open_engine().run_until_done(request)
        check_against_one_pass(model, chat, request)
        assert not request.embeddings


def test_drafts_after_a_picture_keep_their_positions(open_model):
    chat, params = asking(FIRST, "abc" * 9), SamplingParams(temperature=0, logit_bias={64: 50, 65: 50})
    plain, drafted = (
        reply(open_model("qwen3vl", spec_type=method), chat, max_tokens=30, params=params)
        for method in ("none", "lookup")
    )
    assert drafted.accepted and logprobs_of(drafted) == pytest.approx(logprobs_of(plain), abs=1e-4)


def test_another_reply_gains_a_token_in_every_step_of_an_encoding(open_model):
    model = open_model("qwen25vl", max_prefill_tokens=128, image_max_tokens=400)
    engine, stream = model.driver.open_engine(), submit(model, asking("Hello"), max_tokens=60)
    engine.step()
    looking, steps = submit(model, asking(noise(160, 160))), 0
    while not engine.pictures.encoded_tiles:
        engine.step()
        steps += 1
    assert len(stream.tokens) == 1 + steps > 4
    engine.cancel(looking)


def test_the_budget_keeps_memory_for_an_encoder_that_loads_at_the_first_picture(open_model):
    model = open_model("smolvlm")
    engine = model.driver.open_engine()
    kept, runner = Usage.of(engine.runner.plan.stages[0], 1, 1, 128).vision, engine.pictures._runner
    reply(model, asking("Hello"))
    assert not runner._loaded
    reply(model, asking(FIRST))
    buffers = [*runner._arenas.values(), *runner._caches["kv"]]
    assert kept >= sum(each.nbytes for each in buffers) + engine.runner.plan.vision.weight_bytes > kept / 2


def test_python_takes_a_path_bytes_or_an_image_and_text_cannot_forge_one(open_model, tmp_path):
    model = Model(loaded := open_model("smolvlm"))
    (path := tmp_path / "a.png").write_bytes(saved(FIRST))
    parts = FIRST, path, path.read_bytes(), {"type": "image", "image": str(path)}, SECOND
    *same, other = (logprobs_of(reply(loaded, asking(part, "?"), max_tokens=1))[0] for part in parts)
    assert same == pytest.approx(same[:1] * 4, abs=1e-5) and abs(other - same[0]) > 1e-3
    assert model.chat(asking(path), max_tokens=1).tokens
    prompt = loaded.prompter.plain_chat(asking("<image>", FIRST, "<image>"))
    assert prompt.ids.count(PLACEHOLDER) == sum(tile.grid.tokens for tile in prompt.media.tiles)
    for part, cause in (
        ({"type": "image", "url": "https://a.example/b"}, "is a URL"),
        (tmp_path, "Cannot read"),
    ):
        with pytest.raises(InputError, match=cause):
            model.chat(asking(part))
    with pytest.raises(InputError, match="cannot see"):
        Model(open_model("smolvlm", no_mmproj=True)).chat(asking(FIRST))


def test_only_its_own_projector_is_found_beside_a_model(open_model, tmp_path, capsys):
    other = write_model("qwen35", tmp_path)
    projector_path(other).unlink()
    assert open_model("smolvlm").sees_pictures
    projector_path(tmp_path / "smolvlm.gguf").rename(tmp_path / "mmproj-F16.gguf")
    with closing((model := load(other)).driver):
        assert not model.sees_pictures and "projector of another model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "files", "found"),
    [
        ("A-9B-Q4_K_M.gguf", "mmproj-F32.gguf mmproj-BF16.gguf mmproj-F16.gguf", "mmproj-F16.gguf"),
        ("A-9B-Q8_0.gguf", "mmproj-A-9B-f16.gguf mmproj-A-9B-Q8_0.gguf", "mmproj-A-9B-Q8_0.gguf"),
        (
            "A-9B-Q2_0.gguf",
            "A-4B-mmproj-F16.gguf mmproj-model-f16.gguf A-9B-mmproj-Q8_0.gguf",
            "A-9B-mmproj-Q8_0.gguf",
        ),
        ("Q4/A-00001-of-00002.gguf", "Q8/mmproj-F16.gguf mmproj-A-BF16.gguf", "mmproj-A-BF16.gguf"),
        ("A-9B.gguf", "mmproj-A-4B.gguf ._mmproj.gguf mmproj.txt", None),
    ],
)
def test_a_projector_is_chosen_by_its_name(model, files, found):
    assert next(iter(projectors_of(model, files.split(), only_model=False)), None) == found


def _turned(orientation, turn, format):
    (exif := Image.Exif())[0x0112] = orientation
    return saved(CLEAN.transpose(turn), format, exif=exif, lossless=True, quality=100, subsampling=0)


def _with_exif_last(png):
    """Move the EXIF chunk behind the pixels."""
    start = png.index(b"eXIf") - 4
    stop = start + 12 + int.from_bytes(png[start : start + 4])
    return png[:start] + png[stop:-12] + png[start:stop] + png[-12:]


def _on_clear_ground(mode, format):
    ink = np.asarray(CLEAN)[..., 0] < 255
    black = Image.fromarray(np.dstack([np.asarray(CLEAN) * ink[..., None], ink * np.uint8(255)]))
    return saved(black.convert(mode), format, lossless=True)


CLEAN = Image.fromarray(np.kron([[0, 255, 255], [102, 51, 255]], np.ones((16, 16))).astype(np.uint8)).convert(
    "RGB"
)
SAVED = {
    **{format: saved(CLEAN, format, lossless=True) for format in ("PNG", "JPEG", "WEBP", "GIF", "BMP")},
    "phone": _turned(6, Image.Transpose.ROTATE_90, "JPEG"),
    "mirrored": _turned(5, Image.Transpose.TRANSPOSE, "PNG"),
    "upside down": _turned(3, Image.Transpose.ROTATE_180, "WEBP"),
    **{
        f"clear {x}": _on_clear_ground(*x)
        for x in (("RGBA", "WEBP"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "GIF"))
    },
    "EXIF last": _with_exif_last(_turned(6, Image.Transpose.ROTATE_90, "PNG")),
    "not EXIF": saved(CLEAN) + b"\0\0\0\x08eXIf",
    **{
        f"{format} with damaged EXIF": saved(CLEAN, format, exif=b"Exif\0\0junk", dpi=(72, 72), lossless=True)
        for format in ("PNG", "JPEG", "WEBP")
    },
    "CMYK": saved(CLEAN.convert("CMYK"), "JPEG", quality=100),
    "16-bit": saved(Image.fromarray(np.asarray(CLEAN)[..., 0] * np.uint16(257))),
    "animated": saved(CLEAN, "GIF", save_all=True, append_images=[noise(48, 32)]),
}


@pytest.mark.parametrize("kind", SAVED)
def test_a_picture_as_devices_save_it_is_the_clean_picture(kind):
    picture = Picture(SAVED[kind])
    assert picture.size == CLEAN.size
    np.testing.assert_allclose(np.asarray(picture.decode(), int), np.asarray(CLEAN, int), atol=3)


def test_ollamas_form_of_a_picture_is_not_dropped_in_silence(open_model, capsys):
    message = {"role": "user", "content": "Hi", "images": ["photo.png"]}
    Model(open_model("smolvlm")).chat([message], max_tokens=1)
    assert "'images' is left out" in capsys.readouterr().err


def test_an_image_part_without_its_picture_is_told_the_form(open_model):
    prompter = open_model("qwen3vl").prompter
    for part in {"type": "image"}, {"type": "image", "source": {"type": "base64", "data": "AAAA"}}:
        with pytest.raises(InputError, match="'image': Path"):
            prompter.plain_chat(asking(part))


def test_a_pil_image_is_the_clean_picture():
    (exif := Image.Exif())[0x0112] = 6
    scan = saved(CLEAN.transpose(Image.Transpose.ROTATE_90), "TIFF", exif=exif)
    files = scan, SAVED["EXIF last"], SAVED["mirrored"], SAVED["16-bit"], SAVED["PNG with damaged EXIF"]
    wide = Image.open(io.BytesIO(SAVED["16-bit"])).convert("I")
    for image in CLEAN.convert("I"), wide, *(Image.open(io.BytesIO(file)) for file in files):
        for picture in Picture(image), Picture(image):  # The second finds it loaded.
            assert picture.size == CLEAN.size
            np.testing.assert_array_equal(picture.decode(), CLEAN)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 10_000, 60_000])
def test_a_small_file_of_a_huge_picture_is_refused_by_its_header(side):
    header = b"IHDR" + struct.pack(">II", side, side) + SAVED["PNG"][24:29]
    with pytest.raises(InputError, match="80,000,000 pixels"):
        Picture(SAVED["PNG"][:12] + header + struct.pack(">I", zlib.crc32(header)) + SAVED["PNG"][33:])
