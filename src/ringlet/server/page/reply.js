// Streams a reply into a conversation, whether or not that conversation is on show.

import { stream } from "./api.js";
import { count } from "./dom.js";
import { model, refreshModel } from "./models.js";
import { dismiss } from "./notices.js";
import { excess, requestMessages } from "./request.js";
import { requestFields, settings } from "./settings.js";
import { emit, flush, save } from "./store.js";

const REDRAW_MS = 60;
const LOADING_DELAY_MS = 400; // of silence, before the server is asked whether it is loading the model

// Answers `question`. The reply is saved from its first text on; one that gets none leaves no trace.
export async function answer(conversation, question) {
  if (conversation.running) return;
  if (question.refused) save(conversation, {}, [Object.assign(question, { refused: false })]);
  const { leaf } = conversation, controller = new AbortController();
  const reply = conversation.add(question.id, { role: "assistant", content: "", reasoning_content: "", status: "running" });
  conversation.running = { reply, stop: () => controller.abort(), progress: { label: "" } };
  conversation.problem = null;
  dismiss("server");
  emit("change", conversation);
  flush();
  try {
    await generateWithinContext(conversation, reply, controller.signal);
  } catch (error) {
    reply.status = controller.signal.aborted ? "stopped" : "interrupted";
    if (!controller.signal.aborted) conversation.problem = Object.assign(error, { question });
    if (isAtFault(question, error)) save(conversation, {}, [Object.assign(question, { refused: true })]);
  }
  if (hasText(reply) || ["complete", "length"].includes(reply.status)) {
    save(conversation, { leaf: conversation.leaf }, [reply]);
  } else {
    conversation.messages.delete(reply.id);
    if (conversation.leaf === reply.id) conversation.leaf = leaf;
  }
  conversation.running = null;
  emit("change", conversation);
  flush();
  refreshModel();
}

// Every later request would fail too if it carried such a message.
function isAtFault({ attachments = [] }, { status, details }) {
  return status === 413 || (status === 400 && Boolean(details.n_ctx || attachments.some(({ url }) => url)));
}

const hasText = (reply) => Boolean(reply.content || reply.reasoning_content);

// Leaves out the oldest messages while the server finds the prompt too long. The next reply starts from the same
// message, so the prefix cache still serves it.
async function generateWithinContext(conversation, reply, signal) {
  if (!model.id) await refreshModel();
  const path = conversation.pathTo(reply.parent);
  const history = path.filter(({ role, refused }) => role !== "system" && !refused);
  const system = path.find(({ role }) => role === "system")?.content ?? settings().system;
  const previous = history.findLast(({ role }) => role === "assistant");
  Object.assign(reply, { model: model.id, context: model.context });
  reply.skipped = previous?.context === model.context ? Math.min(previous?.skipped ?? 0, history.length - 1) : 0;
  for (;;) {
    const sent = history.slice(reply.skipped);
    try {
      return await generate(conversation, reply, requestMessages(sent, system), signal);
    } catch (error) {
      const { n_prompt_tokens: tokens, n_ctx: context } = error.details ?? {};
      if (!context || hasText(reply)) throw error;
      const more = excess(sent, tokens, context);
      error.message = `This message${system ? ", with the system message," : ""} is too long for the context of `
        + `${count(context, "token")}. Edit it or send another, or start the server with a larger -c.`;
      if (!more) throw error;
      Object.assign(reply, { context, skipped: reply.skipped + more });
    }
  }
}

async function generate(conversation, reply, messages, signal) {
  const body = { model: reply.model, messages, stream: true, timings_per_token: true, return_progress: true, ...requestFields() };
  const { running } = conversation;
  let heard = false, redraw = 0;
  const report = (progress) => {
    running.progress = progress;
    redraw ||= setTimeout(() => {
      redraw = 0;
      emit("text", reply);
    }, REDRAW_MS);
  };
  const timer = setTimeout(async () => {
    await refreshModel();
    if (!heard && model.id === reply.model && !model.loaded) report({ label: `Loading ${model.id}` });
  }, LOADING_DELAY_MS);
  try {
    for await (const { choices, timings, prompt_progress: read } of stream("v1/chat/completions", body, signal)) {
      const { delta, finish_reason } = choices?.[0] ?? {}, first = !hasText(reply);
      heard = true;
      reply.content += delta?.content ?? "";
      reply.reasoning_content += delta?.reasoning_content ?? "";
      if (timings?.predicted_n) Object.assign(reply, figures(timings));
      if (finish_reason) reply.status = finish_reason === "length" ? "length" : "complete";
      if (hasText(reply)) save(conversation, first ? { leaf: conversation.leaf } : {}, [reply]);
      report(read ? { label: `Reading ${count(read.total, "token")}`, share: read.processed / read.total } : { label: "" });
    }
  } finally {
    clearTimeout(timer);
  }
}

function figures({ cache_n, prompt_n, predicted_n, predicted_per_second }) {
  const rate = predicted_per_second ? ` · ${predicted_per_second.toFixed(1)} tokens/s` : "";
  return { tokens: cache_n + prompt_n + predicted_n, speed: count(predicted_n, "token") + rate };
}
