// The chat page's entry. The address's fragment names the open conversation, so a reload and the Back button work.

import { keepDraft, onSend, showComposer } from "./composer.js";
import { Conversation, newId, titleOf } from "./conversation.js";
import { focusComposer } from "./dom.js";
import { retryMarkdown } from "./markdown.js";
import { modelEvents } from "./models.js";
import { dismiss, notify } from "./notices.js";
import { answer } from "./reply.js";
import { openSettings } from "./settings.js";
import { exportAll, showSidebar } from "./sidebar.js";
import { conversations, events, openStore, rescue, save } from "./store.js";
import { follow, showTranscript } from "./transcript.js";
import { migrate } from "./transfer.js";

const NEW = "new"; // the id under which the new chat keeps its draft
let current = null, problem = null;

function show() {
  if (!current) return;
  document.title = current.title ? `${current.title} · Ringlet` : "Ringlet";
  showSidebar(current);
  showTranscript(current);
  showComposer(current);
  showProblem();
}

function showProblem() {
  if (current.problem === problem) return;
  dismiss("reply");
  if (!(problem = current.problem)) return;
  const retry = () => {
    answer(current, problem.question);
    focusComposer();
  };
  const remedies = { 400: { "Open settings": openSettings }, 401: { "Enter key": openSettings } };
  notify("reply", problem.message, problem.details?.n_ctx ? {} : { ...remedies[problem.status], "Try again": retry });
}

async function openAddress() {
  if (!conversations.has(NEW)) save(new Conversation({ id: NEW }), { created: Date.now() });
  const { hash } = location, conversation = conversations.get(hash.slice(1) || NEW);
  if (!conversation) {
    history.replaceState(null, "", location.pathname + location.search);
    return openAddress();
  }
  await conversation.load().catch(() => showStorage(false));
  if (location.hash !== hash) return;
  current = conversation;
  show();
}

function send({ content, attachments }) {
  if (current.id === NEW) {
    current = new Conversation({ id: newId() });
    save(current, { title: titleOf({ content, attachments }), created: Date.now() });
    history.pushState(null, "", `#${current.id}`);
  }
  const question = current.add(current.path().at(-1)?.id ?? null, { role: "user", content, attachments });
  save(current, { leaf: question.id, updated: Date.now() }, [question]);
  answer(current, question);
  follow();
}

function showStorage(works) {
  const text = "The browser's storage is full or turned off, so the latest changes are only in this tab. "
    + "Delete some conversations to make room, or export them.";
  if (works) dismiss("storage");
  else notify("storage", text, { "Export all": exportAll });
}

onSend(send);
events.addEventListener("storage", ({ detail }) => showStorage(detail));
events.addEventListener("change", ({ detail: conversation }) => {
  if (conversation !== current) showSidebar();
  else if (conversation.deleted) openAddress();
  else show();
});
modelEvents.addEventListener("change", () => {
  retryMarkdown();
  show();
});
addEventListener("hashchange", openAddress);
addEventListener("pagehide", () => {
  keepDraft();
  rescue();
});

await openStore();
await migrate().catch(() => showStorage(false));
await openAddress();
