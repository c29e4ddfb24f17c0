// The chat: its turns, the one request that may be under way, and the controls around them.

import { fetchModel, streamChat, useKey } from "./api.js";
import { CHAT, isFinished, loadChat, loadKey, newAnswer, newChat, saveChat, saveKey } from "./storage.js";
import { judge, TurnView } from "./turn.js";

const FOLLOW_PIXELS = 40; // A reader this near the end is kept there while the answer grows.

const byId = (id) => document.getElementById(id);
const question = byId("question");
const scroller = byId("scroller");
const touch = matchMedia("(pointer: coarse)"); // Its keyboard has no Shift+Enter, and covers the answer.

let chat = newChat();
let views = [];
let running = null; // The AbortController of the request under way.
let afterKey = null; // Repeats what the server refused for want of a key.
let follows = true;

// Drawing

function drawTurn(view) {
  view.draw({ isColoured: chat.colour, isLast: view === views.at(-1), isBusy: running !== null });
}

function draw() {
  const focused = document.activeElement;
  views.forEach(drawTurn);
  byId("colour").checked = chat.colour;
  byId("welcome").hidden = views.length > 0;
  byId("send").hidden = running !== null;
  byId("stop").hidden = running === null;
  if (focused.closest("[hidden]") && !touch.matches) question.focus({ preventScroll: true });
}

function addView(turn) {
  const view = new TurnView(turn, { regenerate, compare });
  views.push(view);
  byId("turns").append(view.element);
  return view;
}

function showChat(shown) {
  chat = shown;
  views = [];
  follows = true;
  byId("turns").replaceChildren();
  chat.turns.forEach(addView);
  draw();
}

/** Shows a line above the message box, with a button that removes it and may do more. */
function notify(text, label = "Dismiss", action = () => {}) {
  const notice = byId("notice");
  notice.hidden = false;
  notice.firstElementChild.textContent = text;
  notice.lastElementChild.textContent = label;
  notice.lastElementChild.onclick = () => {
    notice.hidden = true;
    question.focus();
    action();
  };
}

function showModel(name) {
  byId("model").textContent = name.split("/").findLast(Boolean);
  byId("model").title = name;
}

function fitQuestion() {
  question.style.height = "auto";
  question.style.height = `${question.scrollHeight}px`;
}

// Storage

function restore() {
  try {
    showChat(loadChat());
  } catch (error) {
    showChat(newChat());
    notify(`The saved conversation cannot be read (${error.message}), so this is a new one.`);
  }
}

function save() {
  try {
    saveChat(chat);
  } catch {
    notify("The browser's storage is full or turned off, so a reload would lose this conversation.");
  }
}

// Requests

async function connect() {
  try {
    showModel(await fetchModel());
  } catch (error) {
    byId("model").textContent = "Not connected";
    return error.code === "invalid_api_key" ? askForKey() : notify(error.message, "Try again", connect);
  }
  byId("key-dialog").close();
  views.forEach((view) => view.retryMarkdown());
  draw();
  const repeat = afterKey;
  afterKey = null;
  repeat?.();
}

function askForKey() {
  const dialog = byId("key-dialog");
  byId("wrong-key").hidden = !dialog.open && !loadKey();
  if (!dialog.open) dialog.showModal();
  dialog.querySelector("input").select();
}

/** The request for a turn. Earlier turns never change, so it is the same every time. */
function bodyOf(turn) {
  const { system, ...sampling } = turn.settings;
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const { question, answer } of chat.turns.slice(0, chat.turns.indexOf(turn))) {
    if (!answer.content) continue;
    const reasoning = answer.reasoning && { reasoning_content: answer.reasoning };
    messages.push({ role: "user", content: question }, { role: "assistant", content: answer.content, ...reasoning });
  }
  messages.push({ role: "user", content: turn.question });
  return { messages, ...sampling, return_token_origins: true };
}

function addChunk(answer, { choices: [choice], warnings, timings }) {
  answer.reasoning += choice.delta.reasoning_content ?? "";
  answer.content += choice.delta.content ?? "";
  answer.tokens.push(...(choice.token_origins ?? []).map(({ text, origin }) => [text, origin]));
  answer.warnings = warnings ?? answer.warnings;
  answer.timings = timings ?? null;
  answer.state = choice.finish_reason ?? "writing";
}

/** Streams a request into `answer`, which the view shows. `repeat` is called once a missing key has been given. */
async function stream(view, answer, body, repeat) {
  running = new AbortController();
  byId("notice").hidden = true;
  byId("announcer").textContent = "";
  draw();
  save();
  try {
    for await (const chunk of streamChat(body, running.signal)) {
      addChunk(answer, chunk);
      drawTurn(view);
    }
    connect(); // The server may be back, or have another model.
  } catch (error) {
    if (!isFinished(answer)) fail(answer, error, repeat);
  }
  running = null;
}

function fail(answer, error, repeat) {
  answer.state = running.signal.aborted ? "stopped" : "failed";
  if (running.signal.aborted) return;
  answer.error = error.message;
  if (error.code === "context_length_exceeded") answer.error += " A new chat makes room.";
  if (error.code === "invalid_api_key") {
    answer.error = "The server needs its key.";
    afterKey = repeat;
    askForKey();
  }
}

function finish(announcement) {
  draw();
  save();
  byId("announcer").textContent = announcement;
}

/** Answers the last turn. An earlier answer to it comes back if the new one never starts. */
async function regenerate(view) {
  if (running) return;
  const { turn } = view;
  const before = { ...turn };
  const answer = newAnswer();
  // The page draws the seed, since the server's has more digits than a JavaScript number.
  const [seed] = crypto.getRandomValues(new Uint32Array(1));
  Object.assign(turn, { settings: { seed, ...chat.settings }, answer, plain: null });
  follows = true;
  await stream(view, answer, bodyOf(turn), () => regenerate(view));
  if (!answer.tokens.length && before.answer?.tokens.length) {
    Object.assign(turn, before);
    if (answer.error) notify(answer.error);
  }
  finish(answer.content);
}

async function compare(view) {
  if (running) return;
  const { turn } = view;
  const before = turn.plain;
  turn.plain = newAnswer();
  follows = view === views.at(-1);
  await stream(view, turn.plain, { ...bodyOf(turn), speculate: false }, () => compare(view));
  if (turn.plain.state === "stopped") turn.plain = before;
  finish(turn.plain ? judge(turn)[1] : "");
}

// Controls

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running || !question.value.trim()) return;
  const turn = { question: question.value };
  question.value = "";
  fitQuestion();
  chat.turns.push(turn);
  regenerate(addView(turn));
};

question.oninput = fitQuestion;
question.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || touch.matches) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};

byId("stop").onclick = () => running?.abort();
addEventListener("keydown", ({ key }) => {
  if (key === "Escape" && !document.querySelector("dialog[open]")) running?.abort();
});

byId("colour").onchange = ({ target }) => {
  chat.colour = target.checked;
  draw();
  save();
};

byId("new-chat").onclick = () => {
  const { turns } = chat;
  const showTurns = (turns) => {
    showChat({ ...chat, turns });
    save();
  };
  running?.abort();
  showTurns([]);
  question.focus();
  if (turns.length) notify("The conversation was cleared.", "Undo", () => showTurns(turns));
};

const settingsForm = byId("settings-dialog").querySelector("form");
const settingsFields = [...settingsForm.querySelectorAll("[name]")];
byId("open-settings").onclick = () => {
  for (const field of settingsFields) field.value = chat.settings[field.name] ?? "";
  byId("settings-dialog").showModal();
};
settingsForm.onsubmit = (event) => {
  event.preventDefault();
  const given = settingsFields.filter((field) => field.value.trim());
  const valueOf = (field) => (field.type === "number" ? field.valueAsNumber : field.value);
  chat.settings = Object.fromEntries(given.map((field) => [field.name, valueOf(field)]));
  byId("settings-dialog").close();
  save();
};

byId("key-dialog").oncancel = () => (afterKey = null);
byId("key-dialog").querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  const key = event.target.elements.key.value.trim();
  useKey(key);
  saveKey(key);
  connect();
};

let lastScrollTop = 0;
scroller.onscroll = () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_PIXELS;
  follows = isAtEnd || (follows && scroller.scrollTop >= lastScrollTop);
  lastScrollTop = scroller.scrollTop;
};
byId("turns").addEventListener("click", ({ target }) => {
  if (target.closest("summary")) follows = false; // What the reader unfolds stays in view.
});
new ResizeObserver(() => follows && scroller.scrollTo(0, scroller.scrollHeight)).observe(byId("turns"));

// An answer is saved when it ends. Leaving the page stops it, and a phone may skip `beforeunload`.
addEventListener("beforeunload", () => running?.abort());
addEventListener("pagehide", () => running && save());
addEventListener("storage", ({ key }) => key === CHAT && !running && restore()); // Another tab has changed the chat.

useKey(loadKey());
restore();
connect();
