// What the browser keeps: the chat in localStorage, and the key in sessionStorage, which ends with the tab.
//
// chat:   { version, colour, settings, turns }
// turn:   { question, settings, answer, plain }   `plain` is the answer without speculation, or null.
// answer: { state, reasoning, content, tokens, timings, warnings, error }
//
// A state is "writing", "stopped", "failed", or the API's finish reason. A token is [text, origin].

export const CHAT = "drafttree.chat";
const KEY = "drafttree.key";
const VERSION = 1;

export function newChat() {
  return { version: VERSION, colour: false, settings: {}, turns: [] };
}

export function newAnswer() {
  return { state: "writing", reasoning: "", content: "", tokens: [], timings: null, warnings: [], error: "" };
}

export function isFinished(answer) {
  return answer.timings !== null;
}

/** Throws if the browser forbids storage, or if what it holds is not ours to read. */
export function loadChat() {
  const chat = JSON.parse(localStorage.getItem(CHAT)) ?? newChat();
  if (chat.version !== VERSION) throw new Error(`it has version ${chat.version}`);
  for (const turn of chat.turns) {
    if (turn.answer.state === "writing") turn.answer.state = "stopped";
    if (turn.plain?.state === "writing") turn.plain = null;
  }
  return chat;
}

/** Throws if the storage is full or forbidden. */
export function saveChat(chat) {
  localStorage.setItem(CHAT, JSON.stringify(chat));
}

export function loadKey() {
  try {
    return sessionStorage.getItem(KEY) ?? "";
  } catch {
    return "";
  }
}

export function saveKey(key) {
  try {
    sessionStorage.setItem(KEY, key);
  } catch {
    // The page will ask again after a reload.
  }
}
