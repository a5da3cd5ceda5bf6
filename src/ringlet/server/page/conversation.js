// A conversation is a tree of messages: an edit or a retry is a sibling of the message that it replaces.
//
// A message has `id`, `parent`, `created`, `role` and `content`. A user's may have `attachments`, and `refused` if the
// server would not take it. A reply has `reasoning_content`, `model`, `speed`, `status`, `tokens` of the `context` that
// it was written in, and the number of earlier messages `skipped` to fit.

import { readMessages } from "./database.js";

// `crypto.randomUUID` needs HTTPS.
export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

export class Conversation {
  title = "";
  leaf = null; // the last message that was chosen
  draft = null; // `{ content, attachments }`, typed but not sent
  messages = new Map();
  running = null; // `{ reply, stop, progress }` while this tab writes a reply
  problem = null; // why the last reply failed
  #loading;

  constructor(fields) {
    Object.assign(this, fields);
  }

  // Messages that are already in memory are newer than the stored ones.
  load() {
    return (this.#loading ??= readMessages(this.id).then((stored) => {
      for (const message of stored) if (!this.messages.has(message.id)) this.messages.set(message.id, message);
    }));
  }

  // Maps each message's id, and null for the root, to its children from oldest to newest.
  children() {
    const sorted = [...this.messages.values()].sort((a, b) => a.created - b.created);
    return Map.groupBy(sorted, (message) => message.parent);
  }

  // Returns the messages from the first down to the one with this id.
  pathTo(id) {
    const path = [];
    for (let message; (message = this.messages.get(id)); id = message.parent) path.push(message);
    return path.reverse();
  }

  // Returns the branch on show: down to the leaf, and from there along the newest children.
  path() {
    const path = this.pathTo(this.leaf), children = this.children();
    for (let next; (next = children.get(path.at(-1)?.id ?? null)); ) path.push(next.at(-1));
    return path;
  }

  // Adds a message in memory, and shows its branch.
  add(parent, fields) {
    const message = { ...fields, id: newId(), parent, created: Date.now() };
    this.messages.set(message.id, message);
    this.leaf = message.id;
    return message;
  }
}

export function titleOf({ content, attachments }) {
  const text = content.trim() || attachments?.[0]?.name || "Untitled";
  return [...text.slice(0, 200).replace(/\s+/g, " ")].slice(0, 80).join("");
}
