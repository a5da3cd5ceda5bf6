"""The routes of the chat page: its files, and the parser of its Markdown."""

import pytest

from ringlet.server.markdown import route
from ringlet.server.markdown.tree import render
from ringlet.server.static import FILES


def walk(nodes):
    for node in nodes:
        yield node
        if not isinstance(node, str):
            yield from walk(node[2])


def text_of(source):
    return "".join(node for node in walk(render(source)["nodes"]) if isinstance(node, str))


def elements_of(source, *tags):
    return [node for node in walk(render(source)["nodes"]) if not isinstance(node, str) and node.tag in tags]


def test_the_files_may_load_nothing_from_elsewhere(served):
    assert {"/", "/chat.js", "/style.css"} <= FILES.keys()
    for path in FILES:
        policy = served.http.get(path).raise_for_status().headers["content-security-policy"]
        assert "default-src 'self'; img-src data:;" in policy


@pytest.mark.parametrize(
    ("source", "displays"),
    [
        (r"$a_1$ and \(b_1\), 面积$c$是", ["inline"] * 3),
        (r"So $$a$$ and \[ a = b \]", ["block"] * 2),
        ("Then\n$$\na\n- b\n=\n$$", ["block"]),
        ("1. x\n   \\[\n   a\n   \\]\n\n> $$\n> a\n> $$", ["block"] * 2),
        (r"$5 or $6, $HOME/$USER, \$a\$, `$a$`, \[1\], US$ 3 or US$ 4", []),
    ],
)
def test_formulas_are_told_from_prices_and_variables(source, displays):
    assert [math.attributes["display"] for math in elements_of(source, "math")] == displays


def test_a_formula_has_its_characters_or_else_its_source():
    assert text_of(r"$\alpha < 2$") == "α<2"
    assert text_of("$x^1^2$") == "x^1^2"


@pytest.mark.parametrize("language", ["", "python", "console", "robotframework", "raw", "php", "nonesuch"])
def test_highlighting_loses_no_character(language):
    code = "\n\ufeff$ a\t= '<b>'  \n\n  x\x0c\n"
    assert text_of(f"```{language}\n{code}\n```") == code


@pytest.mark.parametrize(
    "source", ["*" * 999 + "a" + "*" * 999, ">" * 500 + "a", f"${'{' * 99}a{'}' * 99}$"], ids=len
)
def test_what_nests_too_deep_is_shown_as_it_is(source):
    assert text_of(source) == source.strip("$")


def test_only_web_and_mail_addresses_become_links():
    source = "[a](https://a.test) [b](/v1/models) [c](ftp://c.test) <me@d.test> ![e](//e.test/e.png)"
    assert [a.attributes["href"] for a in elements_of(source, "a", "img")] == [
        "https://a.test",
        "mailto:me@d.test",
    ]
    assert text_of(source) == "a b c me@d.test e"


def test_a_stream_parsed_from_its_settled_line_gives_the_whole_texts_blocks():
    text = "Title\n===\n1. a\n\n2. b\n\nSo\n#tag\n$$\nx\n$$\n"
    text += "```\na\n\nb\n```\nA\n|a|\n|-|\n|1|\n\n> q\nr\n\nEnd\n"
    kept, start = [], 0
    for end in range(len(text) + 1):
        tree = render(text[start:end])
        assert kept + tree["nodes"] == render(text[:end])["nodes"], text[:end]
        kept += tree["nodes"][: tree["settled"]]
        start += len("".join(text[start:end].splitlines(keepends=True)[: tree["line"]]))
    assert text[start:] == "End\n"


def test_the_route_refuses_too_much_and_outlives_a_slow_text(served, monkeypatch):
    assert served.post("/markdown", texts="a").status_code == 400
    assert served.post("/markdown", texts=["a" * route.MAX_BYTES]).status_code == 413
    with monkeypatch.context() as patch:
        patch.setattr(route, "MAX_SECONDS", 0.001)
        assert served.post("/markdown", texts=["*a* " * 200_000]).status_code == 422
    assert served.post("/markdown", texts=["é"]).json()[0]["nodes"] == [["p", {}, ["é"]]]
