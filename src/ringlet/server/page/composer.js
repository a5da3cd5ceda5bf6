// The box in which a message is written: its draft, its attachments, and how full the context is.

import { attachmentViews, isPicture, readAttachment } from "./attachments.js";
import { $, count, focusComposer, isSubmit, setText } from "./dom.js";
import { model } from "./models.js";
import { dismiss, notify } from "./notices.js";
import { events, save } from "./store.js";

const form = $("#composer"), text = $("#text");
let shown = null, attachments = [];
let edited = false; // whether this tab has changed the draft on show
let reading = 0; // the pastes, drops and choices whose files are still being read
let sendWhenRead = false;

const draft = () => (text.value || attachments.length ? { content: text.value, attachments } : null);
const cannotSee = () => `${model.id} cannot see pictures.`;

// `send` takes `{ content, attachments }`.
export function onSend(send) {
  form.onsubmit = (event) => {
    event.preventDefault();
    sendWhenRead = reading > 0;
    if (sendWhenRead || !shown || shown.running || !(text.value.trim() || attachments.length)) return;
    const message = draft();
    setDraft(null);
    save(shown, { draft: null });
    dismiss("files");
    send(message);
    focusComposer();
  };
}

export function showComposer(conversation) {
  if (conversation !== shown) {
    keepDraft();
    // Text that has no conversation to stay with moves to the new one.
    const orphan = (!shown || shown.deleted) && draft();
    shown = conversation;
    setDraft(orphan ? joined(conversation.draft, orphan) : conversation.draft);
    [edited, sendWhenRead] = [Boolean(orphan), false];
  }
  const stopHadFocus = document.activeElement === $("#stop"), path = conversation.path();
  $("#send").hidden = Boolean(conversation.running);
  $("#stop").hidden = !conversation.running;
  if (stopHadFocus && !conversation.running) focusComposer();
  showContext(path.findLast(({ tokens }) => tokens));
  const hasPictures = [...path, { attachments }].some((message) => message.attachments?.some(({ url }) => url));
  if (hasPictures && model.sees === false) notify("sight", `${cannotSee()} Those in this conversation are left out.`);
  else dismiss("sight");
}

// Another tab may have saved its own draft since the last key press here. A draft that was only shown may be out of date.
export function keepDraft() {
  if (edited && shown && !shown.deleted && draft()) saveDraft();
}

function joined(first, second) {
  if (!first) return second;
  const content = [first.content, second.content].filter(Boolean).join("\n");
  return { content, attachments: [...first.attachments, ...second.attachments] };
}

function saveDraft() {
  edited = true;
  if (shown) save(shown, { draft: draft() });
}

function setDraft(value) {
  text.value = value?.content ?? "";
  setAttachments(value?.attachments ?? []);
}

function setAttachments(value) {
  attachments = value;
  const views = attachmentViews(attachments, (others) => {
    setAttachments(others);
    saveDraft();
    focusComposer();
  });
  $("#attached").replaceChildren(...views);
}

// A photo takes a while to read. Meanwhile Send waits for it, and it stays with its conversation if another is opened.
async function attach(files) {
  const problems = [], conversation = shown;
  reading++;
  for (const file of files) {
    try {
      if (isPicture(file) && model.sees === false) throw new Error(`${cannotSee()} Choose a model that can, to attach ${file.name}.`);
      const attachment = await readAttachment(file);
      if (conversation && conversation !== shown && !conversation.deleted) {
        save(conversation, { draft: joined(conversation.draft, { content: "", attachments: [attachment] }) });
      } else {
        setAttachments([...attachments, attachment]);
        saveDraft();
      }
    } catch (error) {
      problems.push(error.message);
      sendWhenRead = false;
    }
  }
  reading--;
  if (problems.length) notify("files", problems.join(" "));
  else dismiss("files");
  if (sendWhenRead) form.requestSubmit();
  focusComposer();
}

function showContext(reply) {
  const context = model.context ?? reply?.context, used = reply?.tokens ?? 0;
  $("#context").hidden = !context || !used;
  if ($("#context").hidden) return;
  $("#context meter").value = used / context;
  setText($("#context span"), `${used.toLocaleString("en")} of ${count(context, "token")}`);
}

events.addEventListener("text", ({ detail: reply }) => reply.tokens && shown?.running?.reply === reply && showContext(reply));

text.oninput = saveDraft;
text.onkeydown = (event) => {
  if (!isSubmit(event)) return;
  event.preventDefault();
  form.requestSubmit();
};
// Cells copied from a spreadsheet come as text and as a picture of it, and the text is what was meant.
text.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
};
// In the settings and in the list of conversations, Escape closes or clears something instead.
document.addEventListener("keydown", ({ key, isComposing, target }) => {
  if (key === "Escape" && !isComposing && !target.closest("dialog, #search") && !$("nav.open")) shown?.running?.stop();
});
$("#stop").onclick = () => {
  shown.running?.stop();
  focusComposer();
};
$("#attach").onclick = () => $("#files").click();
$("#files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    form.classList.toggle("dropping", type === "dragover");
    if (type === "drop") attach([...event.dataTransfer.files]);
  });
}
