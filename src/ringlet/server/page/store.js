// Holds the conversations in memory, saves their changes, and tells the other tabs.
// A change stays in `unsaved` until the database has it, so neither a full storage nor a reload loses it.

import { Conversation } from "./conversation.js";
import { readConversations, write } from "./database.js";

const SAVE_INTERVAL_MS = 250;
const RETRY_MS = 5000; // A browser frees the room of deleted records only some time later.
const RESCUED = "ringlet.unsaved";

export const conversations = new Map();
// "change" has a conversation as its `detail`; "text" has a reply that grew; "storage" has whether saving works.
export const events = new EventTarget();
export const emit = (type, detail) => events.dispatchEvent(new CustomEvent(type, { detail }));

const unsaved = new Map(); // a conversation's id to `{ id, fields, messages }`
const otherTabs = new BroadcastChannel("ringlet");
let queue = Promise.resolve(), timer = 0, failing = false;

// Changes a conversation's `fields` and adds or replaces `messages`, in memory now and in the database soon.
export function save(conversation, fields, messages = []) {
  const { id } = Object.assign(conversation, fields);
  if (fields.created) conversations.set(id, conversation);
  if (!unsaved.has(id)) unsaved.set(id, { id, fields: {}, messages: {} });
  const change = unsaved.get(id);
  Object.assign(change.fields, fields);
  for (const message of messages) {
    conversation.messages.set(message.id, message);
    change.messages[message.id] = { ...message };
  }
  timer ||= setTimeout(flush, failing ? RETRY_MS : SAVE_INTERVAL_MS);
}

// Writes all changes now, and returns whether that worked.
export function flush() {
  clearTimeout(timer);
  timer = 0;
  return (queue = queue.then(async () => {
    // Deletions go first, since they make room for the rest.
    const changes = [...unsaved.values()].sort((a, b) => Boolean(b.fields.deleted) - Boolean(a.fields.deleted));
    let failed = false;
    for (const change of changes) await commit(change).catch(() => (failed = true));
    if (failed !== failing) emit("storage", !(failing = failed));
    if (failed) timer ||= setTimeout(flush, RETRY_MS);
    return !failed;
  }));
}

async function commit(change) {
  const written = { id: change.id, fields: { ...change.fields }, messages: { ...change.messages } };
  const exists = await write(written);
  for (const part of ["fields", "messages"]) {
    for (const [key, value] of Object.entries(written[part])) if (change[part][key] === value) delete change[part][key];
  }
  if (!Object.keys({ ...change.fields, ...change.messages }).length) unsaved.delete(change.id);
  if (exists) return otherTabs.postMessage(written);
  otherTabs.postMessage({ id: change.id, fields: { deleted: true } });
  forget(change.id);
}

export function remove(conversation) {
  save(conversation, { deleted: true });
  forget(conversation.id);
  flush();
}

function forget(id) {
  const conversation = conversations.get(id);
  if (!conversations.delete(id)) return;
  conversation.deleted = true;
  conversation.running?.stop();
  emit("change", conversation);
}

otherTabs.onmessage = ({ data: { id, fields, messages } }) => {
  if (fields.deleted) return forget(id);
  if (!conversations.has(id) && fields.created) conversations.set(id, new Conversation({ id }));
  const conversation = conversations.get(id);
  if (!conversation) return;
  Object.assign(conversation, fields, unsaved.get(id)?.fields);
  for (const message of Object.values(messages)) {
    conversation.messages.set(message.id, Object.assign(conversation.messages.get(message.id) ?? {}, message));
    heard.set(message.id, Date.now());
  }
  emit("change", conversation);
};

// When another tab last changed each message. That tells a reply that it is writing from one that a reload cut short.
export const heard = new Map();

// A closing page cannot wait for the database, but it can write to sessionStorage, which a reload keeps.
export function rescue() {
  try {
    if (unsaved.size) sessionStorage.setItem(RESCUED, JSON.stringify([...unsaved.values()]));
  } catch {
    // `beforeunload` has warned of this.
  }
}

export async function openStore() {
  try {
    for (const fields of await readConversations()) conversations.set(fields.id, new Conversation(fields));
    for (const { id, fields, messages } of JSON.parse(sessionStorage.getItem(RESCUED)) ?? []) {
      const conversation = conversations.get(id) ?? new Conversation({ id });
      if (fields.deleted) remove(conversation);
      else save(conversation, fields, Object.values(messages));
    }
    sessionStorage.removeItem(RESCUED);
  } catch {
    emit("storage", !(failing = true));
  }
}

addEventListener("beforeunload", (event) => failing && event.preventDefault());
addEventListener("pageshow", (event) => event.persisted && location.reload()); // It has missed the other tabs' changes.
