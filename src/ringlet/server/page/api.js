// Calls the server. Every failure becomes an `ApiError` that says what happened and what to do.

import { settings } from "./settings.js";

const UNREACHABLE = "The server cannot be reached. Check that it is running, then retry.";
const CUT = "The connection broke before the reply was complete. Check that the server is running, then retry.";

export class ApiError extends Error {
  // `details` is the `error` object of the server's answer.
  constructor(message, status = 0, details = {}) {
    super(message);
    Object.assign(this, { status, details });
  }
}

export async function getJson(path, body) {
  const response = await call(path, body);
  return response.json().catch(() => {
    throw notRinglet();
  });
}

// Yields the server-sent events of a completion.
export async function* stream(path, body, signal) {
  const response = await call(path, body, signal);
  if (!response.headers.get("content-type")?.startsWith("text/event-stream")) throw notRinglet();
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError(CUT);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      const event = JSON.parse(line.slice(5));
      if (event.error) throw new ApiError(event.error.message, 0, event.error);
      yield event;
    }
  }
}

async function call(path, body, signal) {
  const key = settings().key?.trim();
  if (/[^ -~]/.test(key ?? "")) throw new ApiError("The API key has a character that cannot be sent. Enter it again under Settings.", 401);
  // Without a key there is no such header, so that the browser can send a proxy's password in it.
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal }).catch(() => {
    throw new ApiError(UNREACHABLE);
  });
  if (response.ok) return response;
  const details = (await response.json().catch(() => null))?.error;
  throw new ApiError(explain(response.status, details?.message, key), response.status, details ?? {});
}

function explain(status, message, key) {
  if (status === 401) return `This server ${key ? "refused the" : "needs an"} API key. Enter it under Settings.`;
  if (message) return message;
  if (status === 413) return "A proxy refused the request as too large (HTTP 413). Send less, or raise the proxy's limit.";
  return `A proxy answered in the server's place (HTTP ${status}). Check that the server behind it is running, then retry.`;
}

function notRinglet() {
  return new ApiError("Something other than the server answered, such as a proxy's login page. Reload this page.");
}
