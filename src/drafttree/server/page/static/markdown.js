// An answer as Markdown. The server renders and sanitizes it, and this is the only place where a string becomes markup.

import { fetchHtml } from "./api.js";

// Rendering shares the processor with the model, so between renderings new text is added as it is.
const LEAST_PAUSE_MS = 250;
const PAUSE_PER_RENDERING = 10;
const BLOCKS = "p, ul, ol, li, blockquote, h1, h2, h3, h4, h5, h6, .code, pre, pre > code, table, tbody, thead, tr, th, td";

const rules = { createHTML: (html) => html };
const policy = window.trustedTypes?.createPolicy("markdown", rules) ?? rules;
let queue = Promise.resolve(); // One request at a time, however many answers a reload brings back.

/** Makes a button copy a text. Browsers offer the clipboard only on localhost and over HTTPS. */
export function copyOnClick(button, text) {
  if (!navigator.clipboard) return button.remove();
  button.onclick = async () => {
    button.textContent = await navigator.clipboard.writeText(text()).then(() => "Copied", () => "Not copied");
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}

function frameCode(code) {
  code.textContent = code.textContent.replace(/\n$/, "");
  const frame = document.getElementById("code").content.firstElementChild.cloneNode(true);
  frame.querySelector("span").textContent = code.className.replace("language-", "");
  copyOnClick(frame.querySelector("button"), () => code.textContent);
  const pre = code.parentElement;
  pre.replaceWith(frame);
  frame.append(pre);
}

export class MarkdownView {
  #element;
  #tail = document.createElement("span"); // The text that has not been rendered.
  #text = "";
  #rendered = "";
  #requested = ""; // If its rendering failed, the text stays plain.
  #isFinal = false;
  #isWaiting = false; // For the server.
  #pause = null; // The timer of the pause after a rendering.

  constructor(element) {
    this.#element = element;
    this.#tail.className = "tail";
    element.append(this.#tail);
  }

  show(text, isFinal) {
    if (!text.startsWith(this.#rendered)) this.#replace("", "");
    this.#text = text;
    this.#isFinal = isFinal;
    this.#showTail();
    this.#render();
  }

  /** Has the next `show` ask again for a rendering that failed. */
  retry() {
    this.#requested = this.#rendered;
  }

  #showTail() {
    const isBehind = this.#text !== this.#rendered;
    this.#tail.textContent = isBehind ? this.#text.slice(this.#rendered.trimEnd().length) : "";
  }

  #replace(text, html) {
    this.#rendered = this.#requested = text;
    this.#element.innerHTML = policy.createHTML(html);
    this.#element.querySelectorAll("pre > code").forEach(frameCode);
    let last = this.#element;
    while (last.lastElementChild?.matches(BLOCKS)) last = last.lastElementChild;
    last.append(this.#tail);
  }

  async #render() {
    const text = this.#text;
    if (!text || text === this.#requested || this.#isWaiting || (this.#pause && !this.#isFinal)) return;
    this.#requested = text;
    this.#isWaiting = true;
    const start = performance.now();
    queue = queue.then(() => fetchHtml(text)).catch(() => null);
    const html = await queue;
    this.#isWaiting = false;
    if (html !== null && this.#text.startsWith(text)) this.#replace(text, html);
    this.#showTail();

    clearTimeout(this.#pause);
    const resume = () => {
      this.#pause = null;
      this.#render();
    };
    this.#pause = setTimeout(resume, Math.max(LEAST_PAUSE_MS, PAUSE_PER_RENDERING * (performance.now() - start)));
    this.#render();
  }
}
