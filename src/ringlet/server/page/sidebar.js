// The list of conversations, with search, renaming, deletion, export and import. On a phone it is a drawer.

import { readMessages } from "./database.js";
import { $, element, focusComposer, iconButton, setChildren, setText } from "./dom.js";
import { dismiss, notify } from "./notices.js";
import { conversations, emit, remove, save } from "./store.js";
import { exportConversations, importFile } from "./transfer.js";

const nav = $("nav"), search = $("#search"), phone = matchMedia("(max-width: 48rem)");
const rows = new WeakMap();
let current = null, matches = null; // the conversations that the search found

// The new chat has no title, and is stored only for its draft.
const listed = () => [...conversations.values()].filter(({ title }) => title).sort((a, b) => b.updated - a.updated);

export const exportAll = () => exportConversations(listed(), "ringlet-chats");

export function showSidebar(open = current) {
  current = open;
  const shown = listed().filter((conversation) => matches?.has(conversation) ?? true);
  for (const conversation of shown) {
    if (!rows.has(conversation)) rows.set(conversation, rowFor(conversation));
    const row = rows.get(conversation), link = row.firstChild;
    setText(link, (link.title = conversation.title));
    link.ariaCurrent = conversation === current ? "page" : null;
    row.classList.toggle("running", Boolean(conversation.running));
  }
  setChildren($("#chats"), shown.map((conversation) => rows.get(conversation)));
  setText($("#no-chats"), shown.length ? "" : matches ? "Nothing was found." : "Your conversations stay in this browser.");
}

function rowFor(conversation) {
  const link = element("a", { href: `#${conversation.id}`, onclick: leave });
  const rename = () => {
    const input = element("input", { value: conversation.title, ariaLabel: "Title", maxLength: 200 });
    input.onblur = () => {
      input.onblur = null;
      if (input.value.trim()) save(conversation, { title: input.value.trim() });
      input.remove();
      emit("change", conversation);
    };
    input.onkeydown = (event) => {
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      if (event.key === "Escape") input.value = "";
      event.preventDefault();
      event.stopPropagation();
      link.focus();
    };
    link.parentNode.append(input);
    input.select();
  };
  const erase = () => {
    if (!confirm(`Delete “${conversation.title}”?`)) return;
    remove(conversation);
    if (nav.classList.contains("open")) $("#new").focus();
    else focusComposer();
  };
  return element(
    "li", {}, link,
    iconButton("edit", "Rename", rename),
    iconButton("export", "Export", () => exportConversations([conversation], conversation.title)),
    iconButton("delete", "Delete", erase),
  );
}

// A conversation matches if its title and messages, on any branch, hold every word.
search.oninput = async () => {
  const query = search.value, words = query.toLowerCase().split(/\s+/).filter(Boolean), found = new Set();
  for (const conversation of words.length ? listed() : []) {
    const messages = [...(await readMessages(conversation.id).catch(() => [])), ...conversation.messages.values()];
    if (search.value !== query) return;
    const text = [conversation.title, ...messages.map(({ content }) => content)].join("\n").toLowerCase();
    if (words.every((word) => text.includes(word))) found.add(conversation);
  }
  matches = words.length ? found : null;
  showSidebar();
};

function setDrawer(open) {
  nav.classList.toggle("open", open);
  $("main").inert = open;
  $("#menu").ariaExpanded = open;
}

function leave() {
  setDrawer(false);
  focusComposer();
}

function closeDrawer() {
  if (!nav.classList.contains("open")) return;
  setDrawer(false);
  $("#menu").focus();
}

$("#menu").onclick = () => {
  setDrawer(true);
  $("#new").focus();
};
$("#new").onclick = leave;
$("#scrim").onclick = $("#close").onclick = closeDrawer;
addEventListener("keydown", (event) => event.key === "Escape" && closeDrawer());
phone.onchange = closeDrawer;

$("#export").onclick = exportAll;
$("#import").onclick = () => $("#imported").click();
$("#imported").onchange = async ({ target }) => {
  const [file] = target.files;
  target.value = "";
  try {
    const [first] = await importFile(file);
    dismiss("import");
    if (first) location.hash = first.id;
  } catch (error) {
    notify("import", error.message);
  }
  leave();
};
