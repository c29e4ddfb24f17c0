// The server's routes. Paths are relative, so that a proxy may put the page under any prefix.

const SILENCE_MS = 30_000; // A live stream sends a keep-alive every 5 s.
const UNREACHABLE = "The server cannot be reached. See that it is running, and try again.";
const LOST = "The connection was lost before the answer ended.";

let key = "";

export function useKey(value) {
  // A header holds bytes, one for each character.
  key = String.fromCharCode(...new TextEncoder().encode(value));
}

/** A failure with a message for the user. `code` is the API's, such as "invalid_api_key". */
export class ApiError extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

async function request(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { ...options, headers, signal }).catch(() => {
    throw new ApiError({ message: UNREACHABLE });
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null); // A proxy's is not JSON.
  throw new ApiError(refusal?.error?.message ? refusal.error : { message: `Error ${response.status}. ${UNREACHABLE}` });
}

export async function fetchModel() {
  const { data } = await (await request("v1/models")).json();
  return data[0].id;
}

export async function fetchHtml(text) {
  const { html } = await (await request("page/markdown", { text })).json();
  return html;
}

/** Yields the chunks of a chat completion. Throws unless the stream comes to its proper end. */
export async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const watchdog = setTimeout(() => reader.cancel(), SILENCE_MS);
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    clearTimeout(watchdog);
    if (done) throw new ApiError({ message: LOST });
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      if (!event.startsWith("data: ")) continue;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
}
