// Turns a branch of a conversation into the `messages` of a chat request, and shortens it to fit the context.

const ROOM = 0.7; // the share of the context that a shortened history may fill

export function requestMessages(history, system) {
  const turns = [];
  for (const { role, content, reasoning_content, attachments = [] } of history) {
    const files = attachments.filter(({ url }) => !url).map(fenced);
    const pictures = attachments.filter(({ url }) => url).map(({ url }) => ({ type: "image_url", image_url: { url } }));
    // Some templates insist that roles alternate, so a message that got no reply joins the next.
    if (turns.at(-1)?.role !== role) turns.push({ role, reasoning_content: reasoning_content || undefined, texts: [], pictures: [] });
    turns.at(-1).texts.push(...files, content);
    turns.at(-1).pictures.push(...pictures);
  }
  const messages = turns.map(({ texts, pictures, ...rest }) => {
    const text = texts.filter(Boolean).join("\n\n");
    return { ...rest, content: pictures.length ? [...pictures, { type: "text", text }] : text };
  });
  return system ? [{ role: "system", content: system }, ...messages] : messages;
}

function fenced({ name, text }) {
  const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${name}:\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}

// Returns how many of the oldest messages to leave out of a history that took `tokens`, or 0 if only one is left.
// The rest starts with a user's message.
export function excess(history, tokens, context) {
  const size = ({ content, attachments = [] }) => attachments.reduce((sum, { text }) => sum + (text?.length ?? 2000), content.length + 20);
  const sizes = history.map(size);
  let surplus = sizes.reduce((a, b) => a + b) * (1 - (ROOM * context) / tokens), count = 0;
  while (count < history.length - 1 && (!count || surplus > 0 || history[count].role !== "user")) surplus -= sizes[count++];
  return count;
}
