// Shows Markdown. The server parses it into a tree of `[tag, attributes, children]` and strings, and the DOM is patched
// to match, so a selection survives. No HTML is ever parsed, so a model's output cannot be run.

import { getJson } from "./api.js";
import { copyButton, element } from "./dom.js";

const MATHML = "http://www.w3.org/1998/Math/MathML";
const BATCH_TEXTS = 16, BATCH_CHARACTERS = 50_000;
const MIN_PAUSE_MS = 30, PAUSE_FACTOR = 4; // A growing text is parsed for at most a fifth of the time.
const LATE_MS = 300; // Text that would wait longer for the parser shows unformatted meanwhile.

const waiting = new Set(), failed = new Set();
let busy = false;

export class MarkdownView {
  node = element("div", { className: "markdown" });
  #text = "";
  #growing = false;
  #parsed = 0; // the characters that the DOM shows formatted
  #settled = { blocks: 0, characters: 0 }; // the start of the text, which need not be parsed again
  #tail = element("span", { className: "tail" }, new Text());
  #late = false;
  #lateTimer = 0;
  notBefore = 0;

  // The text may only grow. When it has ended it is parsed whole, since a link may be defined far from its use.
  show(text, growing = false) {
    if (text === this.#text && growing === this.#growing) return;
    this.#text = text;
    this.#growing = growing;
    if (!growing) this.notBefore = 0;
    if (this.#late) this.#showTail();
    this.#lateTimer ||= setTimeout(() => this.#showTail(), LATE_MS);
    request(this);
  }

  // Returns the `source` to parse, and what to call with its tree or on a failure.
  job() {
    const text = this.#text, from = this.#growing ? this.#settled : { blocks: 0, characters: 0 };
    const source = text.slice(from.characters);
    const done = ({ nodes, settled, line }, cost) => {
      this.#tail.remove();
      patch(this.node, nodes, from.blocks);
      const skipped = source.split(/(?<=\n|\r(?!\n))/, line).join("").length;
      this.#settled = { blocks: from.blocks + settled, characters: from.characters + skipped };
      this.#parsed = text.length;
      this.#pause(Math.max(MIN_PAUSE_MS, PAUSE_FACTOR * cost));
    };
    return { view: this, source, done, fail: () => this.#pause(10 * LATE_MS) };
  }

  #pause(time) {
    this.notBefore = this.#growing ? performance.now() + time : 0;
    clearTimeout(this.#lateTimer);
    this.#lateTimer = 0;
    this.#late = time > LATE_MS;
    if (this.#late) this.#showTail();
  }

  #showTail() {
    this.#late = true;
    setData(this.#tail.firstChild, this.#text.slice(this.#parsed));
    if (this.#tail.parentNode || this.#parsed === this.#text.length) return;
    const last = this.node.lastElementChild, ends = last?.querySelectorAll("pre > code > span, p") ?? [];
    (last?.matches("p") ? last : (ends[ends.length - 1] ?? this.node)).append(this.#tail);
  }
}

// Formats the texts that the server could not be asked about.
export function retryMarkdown() {
  for (const view of failed) request(view);
}

function request(view) {
  failed.delete(view);
  waiting.add(view);
  if (!busy) work();
}

async function work() {
  busy = true;
  await null; // The other messages of a conversation join the first batch.
  while (waiting.size) {
    const jobs = nextBatch(), started = performance.now();
    if (!jobs.length) {
      await new Promise((resolve) => setTimeout(resolve, MIN_PAUSE_MS / 2));
      continue;
    }
    try {
      const trees = await getJson("markdown", { texts: jobs.map(({ source }) => source) });
      jobs.forEach((job, index) => job.done(trees[index], performance.now() - started));
    } catch (error) {
      for (const { view, fail } of jobs) {
        if (![413, 422].includes(error.status)) failed.add(view);
        fail();
      }
    }
  }
  busy = false;
}

// The newest go first, since a conversation opens at its end.
function nextBatch() {
  const jobs = [];
  let size = 0;
  for (const view of [...waiting].reverse()) {
    if (!view.node.isConnected) waiting.delete(view);
    if (!view.node.isConnected || view.notBefore > performance.now()) continue;
    const job = view.job();
    size += job.source.length;
    if (jobs.length && (jobs.length === BATCH_TEXTS || size > BATCH_CHARACTERS)) break;
    waiting.delete(view);
    jobs.push(job);
  }
  return jobs;
}

const made = new WeakMap(); // a node to `{ signature, content }`; `content` is the element that takes its children

// Makes the children of `parent` match `nodes`, from its child number `first` on.
function patch(parent, nodes, first = 0) {
  let old = parent.childNodes[first] ?? null;
  for (const node of nodes) {
    const isText = typeof node === "string", signature = isText ? "" : JSON.stringify(node.slice(0, 2));
    let current = old;
    if (made.get(old)?.signature !== signature) {
      const [outer, content] = isText ? [new Text()] : create(node, parent);
      made.set((current = outer), { signature, content });
      if (old) old.replaceWith(current);
      else parent.append(current);
    }
    if (isText) setData(current, node);
    else patch(made.get(current).content, node[2]);
    old = current.nextSibling;
  }
  while (old?.nextSibling) old.nextSibling.remove();
  old?.remove();
}

// Replaces only the end that differs, since a selection inside replaced text is lost.
function setData(node, text) {
  const { data } = node;
  if (data === text) return;
  let same = text.startsWith(data) ? data.length : 0;
  while (same < data.length && data[same] === text[same]) same++;
  node.replaceData(same, data.length - same, text.slice(same));
}

// Returns the node to insert, and the element in it that takes the children.
function create([tag, attributes], parent) {
  const isMath = tag === "math" || parent.namespaceURI === MATHML;
  const node = isMath ? document.createElementNS(MATHML, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  if (["ul", "ol"].includes(tag) && !parent.closest("li")) node.dir = "auto"; // Its markers go where its text starts.
  if (tag === "table") return [element("div", { className: "table" }, node), node];
  if (tag !== "pre") return [node, node];
  const caption = element("figcaption", {}, node.dataset.language || "text", copyButton("Copy code", () => node.textContent));
  return [element("figure", {}, caption, node), node];
}
