"""Measures how smooth the chat page stays with a long conversation and a long, fast reply.

    PYTHONPATH=. python benchmarks/chat_page.py

The replies are scripted, so this needs Chromium and the development tools, and no model.
"""

import argparse
import tempfile
import time
from pathlib import Path

from tests.support.browser import DESKTOP, Tab, chromium
from tests.support.proxy import Proxy
from tests.support.scripted import write_scripted
from tests.support.serving import serving, wait_until

CODE = "def area(radius: float) -> float:\n    return 3.14159 * radius**2  # of a circle\n\n"
PROSE = (
    "## A heading\n\nThe **area** of a circle is $\\pi r^2$, which `area` computes from its *radius*. "
    f"{'The rest of this paragraph is plain text. ' * 6}\n\n- One item\n- Another\n\n```python\n{CODE}```\n\n"
)
REPLIES = {"mixed Markdown": ("", PROSE), "one block of code": ("```python\n", CODE)}
WATCH_FRAMES = """() => {
    window.gaps = [];
    let last = performance.now();
    const frame = (now) => { window.gaps.push(now - last); last = now; requestAnimationFrame(frame); };
    requestAnimationFrame(frame);
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=500)
    parser.add_argument("--tokens", type=int, default=20_000, help="of four characters each")
    parser.add_argument("--rate", type=float, default=250, help="tokens a second")
    parser.add_argument("--skip", type=int, default=0, help="the first tokens, which come at once, untimed")
    arguments = parser.parse_args()
    history = [{"role": "user", "content": "And then?"}, {"role": "assistant", "content": PROSE}]
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(write_scripted(Path(folder, "model.gguf"))) as served,
        chromium() as browser,
    ):
        wait_until(lambda: served.server.started)
        proxy = Proxy(served.server)
        for name, (start, unit) in REPLIES.items():
            with browser.new_page(viewport=DESKTOP) as page:
                tab = Tab(page, proxy).open(served.url)
                tab.choose("Import", "long.json", history * (arguments.messages // 2))
                tab.find("article pre").first.wait_for()
                tab.wait_until_saved()
                started = time.perf_counter()
                tab.open().reply.locator("pre").wait_for()
                print(f"{name}: {arguments.messages} messages open in {time.perf_counter() - started:.1f} s")
                tab.find("article").nth(1).locator("pre").wait_for()
                text, cut = (start + unit * arguments.tokens)[: 4 * arguments.tokens], 4 * arguments.skip
                stream(tab, text[:cut], text[cut:], arguments.rate)


def stream(tab: Tab, skipped: str, text: str, rate: float) -> None:
    devtools, script = tab.page.context.new_cdp_session(tab.page), tab.proxy.script()
    tab.send("Go on")
    if skipped:
        script.say(skipped)
        tab.find("[aria-busy=true] pre").first.wait_for()
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
    tab.page.evaluate(WATCH_FRAMES)
    started = time.perf_counter()
    for token in range(len(text) // 4):
        time.sleep(max(started + token / rate - time.perf_counter(), 0))
        script.say(text[4 * token : 4 * token + 4])
    script.end()
    sent = time.perf_counter()
    tab.wait_until_idle()
    ended, gaps = time.perf_counter(), sorted(tab.page.evaluate("gaps"))
    metrics = {each["name"]: each["value"] for each in devtools.send("Performance.getMetrics")["metrics"]}
    print(
        f"  {len(gaps) / (ended - started):.0f} frames/s; "
        f"99% of frames within {gaps[int(0.99 * len(gaps))]:.0f} ms; "
        f"main thread's CPU time {metrics['TaskDuration'] / (ended - started):.0%}; "
        f"done {ended - sent:.1f} s after the last token"
    )


if __name__ == "__main__":
    main()
