// The conversations in IndexedDB. Each message is a record of its own, so that two tabs never undo each other.
//
//   conversations   { id, title, created, updated, leaf, draft }
//   messages        { conversation, id, parent, created, role, content, ... }

const STORES = ["conversations", "messages"];
let connection;

function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function begin(mode) {
  if (!connection) {
    const request = indexedDB.open("ringlet", 1);
    request.onupgradeneeded = () => {
      request.result.createObjectStore("conversations", { keyPath: "id" });
      request.result.createObjectStore("messages", { keyPath: ["conversation", "id"] });
    };
    connection = result(request);
  }
  const transaction = (await connection).transaction(STORES, mode);
  return [...STORES.map((name) => transaction.objectStore(name)), transaction];
}

// An array sorts after every string, so this range holds all keys that start with `id`.
const messagesOf = (id) => IDBKeyRange.bound([id], [id, []]);

export async function readConversations() {
  const [conversations] = await begin("readonly");
  return result(conversations.getAll());
}

export async function readMessages(id) {
  const [, messages] = await begin("readonly");
  return result(messages.getAll(messagesOf(id)));
}

// Merges `fields` into a conversation and puts its `messages`, all or nothing. Only a change with `created` makes a
// conversation, so a late write cannot bring back a deleted one. Returns whether the conversation exists afterwards.
export async function write({ id, fields, messages }) {
  const [conversationStore, messageStore, transaction] = await begin("readwrite");
  const stored = await result(conversationStore.get(id));
  const exists = !fields.deleted && Boolean(stored || fields.created);
  if (exists) {
    conversationStore.put({ ...stored, ...fields, id });
    for (const message of Object.values(messages)) messageStore.put({ ...message, conversation: id });
  } else {
    conversationStore.delete(id);
    messageStore.delete(messagesOf(id));
  }
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(exists);
    transaction.onabort = () => reject(transaction.error);
  });
}
