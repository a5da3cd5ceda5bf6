// The chat page. Each conversation has its own key in localStorage, so that two tabs do not undo each other.

import { element, markdown } from "./markdown.js";

const $ = (selector) => document.querySelector(selector);
const CHAT = "ringlet.chat.", SETTINGS = "ringlet.settings";
const newChat = () => ({ key: CHAT + Date.now(), messages: [] });
const settings = () => Object.fromEntries(new FormData($("#settings")));
const showError = (text) => ($("#problem").textContent = text);
let chat = newChat(), running = null;

function stored(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

function store(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    showError("This could not be saved. Delete some conversations to make room.");
  }
}

async function call(path, options = {}) {
  const response = await fetch(path, { ...options, headers: { authorization: `Bearer ${settings().key}` } });
  if (response.status === 401) throw new Error("This server wants an API key. Enter it under Settings.");
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

function requestFor(messages) {
  const chosen = settings();
  const body = { stream: true, timings_per_token: true, reasoning_effort: chosen.reasoning_effort || null };
  for (const name of ["temperature", "top_p", "max_tokens"]) if (chosen[name]) body[name] = Number(chosen[name]);
  const system = chosen.system ? [{ role: "system", content: chosen.system }] : [];
  return JSON.stringify({ ...body, messages: [...system, ...messages] });
}

// Streams a reply. On a retry, `replaced` is restored if the new reply is empty.
async function answer(replaced) {
  const own = chat, body = requestFor(own.messages);
  const reply = { role: "assistant", content: "", reasoning_content: "", speed: "Reading…" };
  own.messages.push(reply);
  running = new AbortController();
  showError("");
  show();
  let frame = 0;
  try {
    for await (const event of events(await call("v1/chat/completions", { method: "POST", body, signal: running.signal }))) {
      if (event.error) throw new Error(event.error.message);
      const { delta, finish_reason } = event.choices[0], { predicted_n, predicted_per_second } = event.timings;
      reply.content += delta.content ?? "";
      reply.reasoning_content += delta.reasoning_content ?? "";
      const cut = finish_reason === "length" ? " · cut at the limit" : "";
      if (predicted_n) reply.speed = `${predicted_n} tokens · ${predicted_per_second.toFixed(1)} tokens/s${cut}`;
      frame ||= requestAnimationFrame(() => {
        frame = 0;
        if (own === chat) following(() => fill($("#log").lastChild, reply));
      });
    }
  } catch (error) {
    if (error.name !== "AbortError") showError(error.message);
  }
  cancelAnimationFrame(frame);
  if (!reply.content && !reply.reasoning_content) own.messages.splice(-1, 1, ...(replaced ? [replaced] : []));
  if (!own.deleted) store(own.key, own.messages);
  running = null;
  following(show);
}

function following(change) {
  const log = $("#log"), top = log.scrollTop, atEnd = log.scrollHeight - top - log.clientHeight < 40;
  change();
  log.scrollTop = atEnd ? log.scrollHeight : top;
}

function fill(article, reply) {
  const [thinking, text, footer] = article.children;
  thinking.hidden = !reply.reasoning_content;
  thinking.lastChild.textContent = reply.reasoning_content;
  text.replaceChildren(...markdown(reply.content));
  footer.firstChild.textContent = reply.speed;
  return article;
}

function articleFor(message) {
  if (message.role === "user") return element("article", { className: "user" }, message.content);
  const thinking = element("details", {}, element("summary", {}, "Thinking"), element("div"));
  const copy = element("button", { onclick: () => navigator.clipboard.writeText(message.content) }, "Copy");
  const footer = element("footer", {}, element("span"), navigator.clipboard ? copy : "");
  return fill(element("article", { className: "assistant" }, thinking, element("div"), footer), message);
}

function entryFor(key) {
  const messages = stored(key) ?? [];
  const remove = () => {
    if (!confirm("Delete this conversation?")) return;
    localStorage.removeItem(key);
    if (key !== chat.key) return show();
    chat.deleted = true;
    open(newChat());
  };
  const title = element("button", { onclick: () => open({ key, messages: stored(key) ?? [] }) }, messages[0]?.content.slice(0, 80));
  const cross = element("button", { onclick: remove, ariaLabel: "Delete" }, "×");
  return element("li", { ariaCurrent: key === chat.key ? "true" : null }, title, cross);
}

function show() {
  const log = $("#log"), retry = () => answer(chat.messages.at(-1).role === "assistant" && chat.messages.pop());
  log.replaceChildren(...chat.messages.map(articleFor));
  if (chat.messages.length && !running) {
    const footer = log.lastChild.querySelector("footer") ?? log.appendChild(element("footer"));
    footer.append(element("button", { onclick: retry }, "Retry"));
  }
  log.scrollTop = log.scrollHeight;
  $("#chats").replaceChildren(...Object.keys(localStorage).filter((k) => k.startsWith(CHAT)).sort().reverse().map(entryFor));
  $("#send").hidden = Boolean(running);
  $("#stop").hidden = !running;
}

function open(other) {
  if (other.key !== chat.key) {
    running?.abort();
    chat = other;
  }
  $("nav").classList.remove("open");
  show();
}

async function applySettings() {
  document.documentElement.style.colorScheme = settings().theme;
  try {
    $("#model").textContent = (await (await call("v1/models")).json()).data[0].id;
  } catch (error) {
    showError(error.message);
  }
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  if (running || !$("#text").value.trim()) return;
  chat.messages.push({ role: "user", content: $("#text").value });
  $("#text").value = "";
  store(chat.key, chat.messages);
  answer();
};
$("#text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#composer").requestSubmit();
};
$("#stop").onclick = () => running?.abort();
$("#new").onclick = () => open(newChat());
$("#menu").onclick = () => $("nav").classList.toggle("open");
$("#configure").onclick = () => $("dialog").showModal();
$("dialog").onclose = () => {
  showError("");
  store(SETTINGS, settings());
  applySettings();
};

for (const [name, value] of Object.entries(stored(SETTINGS) ?? {})) ($("#settings").elements[name] ?? {}).value = value;
applySettings();
show();
