"""Writes `data/page_storage.json`: the localStorage that the released chat page leaves after some chats.

git worktree add ../released 9b0bf25
python -m tests.promises.record_page ../released
"""

import json
import sys
from pathlib import Path

from tests.support.browser import chromium

SETTINGS = {
    "system": "Be brief.\nSay «please».",
    "temperature": "0.3",
    "top_p": "0.9",
    "max_tokens": "77",
    "key": "secret",
}
# Each turn has a question, the thinking, the answer and its finish reason. The last gets an HTTP error.
CHATS = [
    [
        ("Hello <b>there</b> 🦊", "Let me think.", "# Hi\n\nSome **bold** text.", "stop"),
        ("Two lines,\n  the second indented", "", "```python\nprint(1)\n```", "length"),
    ],
    [("Only thinking", "I was cut short", "", "length"), ("Never answered", "", "", None)],
]


def record(page_folder):
    turns = iter(turn for chat in CHATS for turn in chat)

    def serve(route):
        name = route.request.url.rpartition("/")[2]
        if name == "models":
            return route.fulfill(json={"data": [{"id": "test"}]})
        if name != "completions":
            return route.fulfill(path=page_folder / (name or "index.html"))
        _, thinking, answer, reason = next(turns)
        if not reason:
            return route.fulfill(status=400, json={"error": {"message": "No."}})
        choice = {"delta": {"reasoning_content": thinking, "content": answer}, "finish_reason": reason}
        event = {"choices": [choice], "timings": {"predicted_n": 12, "predicted_per_second": 34.5}}
        return route.fulfill(body=f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n")

    with chromium() as browser:
        page = browser.new_page()
        page.route("**/*", serve)  # No request leaves the browser.
        page.goto("http://localhost/")
        page.click("#configure")
        for name, value in SETTINGS.items():
            page.fill(f"[name={name}]", value)
        page.select_option("[name=reasoning_effort]", "low")
        page.select_option("[name=theme]", "dark")
        page.click("text=Done")
        for chat in CHATS:
            page.click("#new")
            for question, *_ in chat:
                page.fill("#text", question)
                page.click("#send")
                page.wait_for_selector("text=Retry")
        return page.evaluate("({ ...localStorage })")


if __name__ == "__main__":
    storage = record(Path(sys.argv[1]) / "src/ringlet/server/page")
    text = json.dumps(storage, indent=1, sort_keys=True, ensure_ascii=False)
    (Path(__file__).parent / "data/page_storage.json").write_text(text + "\n")
