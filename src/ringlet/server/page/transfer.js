// Export and import of conversations, and the move of those that version 0.1 kept in localStorage.

import { Conversation, newId, titleOf } from "./conversation.js";
import { element } from "./dom.js";
import { conversations, emit, events, flush, save } from "./store.js";

const FORMAT = "ringlet-chats", VERSION = 1, OLD_PREFIX = "ringlet.chat.";
const MAX_BYTES = 500 << 20;
const OPTIONAL = {
  reasoning_content: "string", model: "string", speed: "string", status: "string", created: "number",
  tokens: "number", context: "number", skipped: "number", refused: "boolean",
};

export async function exportConversations(chosen, name) {
  await Promise.allSettled(chosen.map((conversation) => conversation.load()));
  const records = chosen.map(({ id, title, created, updated, leaf, messages }) => {
    return { id, title, created, updated, leaf, messages: [...messages.values()] };
  });
  const text = JSON.stringify({ format: FORMAT, version: VERSION, conversations: records }, null, 1);
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  element("a", { href, download: `${name}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Takes an export, or a list of messages in OpenAI's form. A file with any fault adds nothing.
export async function importFile(file) {
  let records;
  try {
    check(file.size <= MAX_BYTES, "it is over 500 MiB");
    const data = JSON.parse(await file.text());
    check(data?.format !== FORMAT || data.version <= VERSION, "a newer Ringlet wrote it");
    records = data?.format === FORMAT ? data.conversations.map(fromExport) : [fromList(newId(), data?.messages ?? data, Date.now())];
  } catch (error) {
    const cause = error instanceof Fault ? error.message : "it holds no conversations in JSON";
    throw new Error(`${file.name} was not imported: ${cause}. Choose a file that Export or /save wrote.`);
  }
  return Promise.all(records.map(merge));
}

// An old key is removed only once the database has its messages. One that cannot be read stays where it is.
export async function migrate() {
  const moved = [];
  for (const key of Object.keys(localStorage).filter((each) => each.startsWith(OLD_PREFIX))) {
    const id = key.slice(OLD_PREFIX.length), text = localStorage.getItem(key);
    try {
      await merge(fromList(id, JSON.parse(text), Number(id) || Date.now()));
      moved.push([key, text]);
    } catch (error) {
      console.warn(`${key} holds no conversation.`, error);
    }
  }
  if (!moved.length || !(await flush())) return;
  for (const [key, text] of moved) if (localStorage.getItem(key) === text) localStorage.removeItem(key);
}

// A conversation that could not move, for lack of room, would come back from its old key.
events.addEventListener("change", ({ detail }) => detail.deleted && localStorage.removeItem(OLD_PREFIX + detail.id));

// Adds what the conversation lacks, and overwrites nothing.
async function merge({ messages, ...fields }) {
  const known = conversations.get(fields.id), conversation = known ?? new Conversation({ id: fields.id });
  await known?.load();
  save(conversation, known ? {} : fields, messages.filter(({ id }) => !conversation.messages.has(id)));
  emit("change", conversation);
  return conversation;
}

class Fault extends Error {}

function check(condition, cause) {
  if (!condition) throw new Fault(cause);
}

function fromExport({ id, title, created, updated, leaf, messages }) {
  const named = (each) => typeof each === "string" && /^\w[\w-]*$/.test(each) && !(each in {});
  check(named(id) && typeof title === "string" && created > 0 && updated > 0, "a conversation lacks its id, title or date");
  check(messages.every((message) => named(message.id)), "a message lacks its id");
  const children = Map.groupBy(messages, ({ parent }) => parent), reached = new Set([null]);
  for (const parent of reached) for (const child of children.get(parent) ?? []) reached.add(child.id);
  check(reached.size === messages.length + 1, "its messages do not form a tree");
  const checked = messages.map((message) => ({ created, ...checkedMessage(message), id: message.id, parent: message.parent }));
  return { id, title, created: Number(created), updated: Number(updated), leaf, messages: checked };
}

// A message's id follows from the texts up to it. Two tabs that move one list at once thus write the same records.
function fromList(id, list, created) {
  let parent = null, hash = 0;
  const messages = list.map((each, index) => {
    const message = { created: Date.now(), ...checkedMessage(withoutParts(each)), parent };
    for (const character of message.content + message.reasoning_content) hash = (Math.imul(hash, 31) + character.codePointAt(0)) >>> 0;
    return Object.assign(message, { id: (parent = `${index}-${hash.toString(36)}`) });
  });
  const title = titleOf(messages.find(({ role }) => role === "user") ?? messages[0]);
  return { id, title, created, updated: created, leaf: parent, messages };
}

function withoutParts(message) {
  if (!Array.isArray(message.content)) return message;
  const { text = [], image_url = [], ...others } = Object.groupBy(message.content, ({ type }) => type);
  check(!Object.keys(others).length, "a message has a part that is neither text nor a picture");
  const attachments = image_url.map((part) => ({ name: "Picture", url: part.image_url.url }));
  return { ...message, content: text.map((part) => part.text).join("\n"), attachments };
}

function checkedMessage({ role, content, attachments = [], ...rest }) {
  check(["system", "user", "assistant"].includes(role) && typeof content === "string", "a message lacks its role or text");
  for (const { name, text, url } of attachments) {
    check(typeof name === "string" && (url ? url.startsWith("data:image/") : typeof text === "string"), "an attachment is not in the file");
  }
  const optional = Object.entries(rest).filter(([name, value]) => typeof value === OPTIONAL[name]);
  return { role, content, attachments, ...Object.fromEntries(optional) };
}
