// One question with its answer and its comparison. It only draws: main.js owns the turn that it shows.

import { copyOnClick, MarkdownView } from "./markdown.js";
import { isFinished } from "./storage.js";
import { countReasoningTokens, showLegend, showTokens } from "./tokens.js";

const NOTES = { stopped: "Stopped.", length: "Cut off at the limit of tokens or of the context." };
const LEFT_OUT = "With no answer, this message is left out of the conversation.";
const WHY_DIFFERENT =
  "Rejection sampling keeps the distribution, not the tokens. Relaxed verification, the torch back end's rounding " +
  "or a change of the server's settings can also do this.";

const rateOf = (answer) => answer.timings?.predicted_per_second ?? 0;
const formatRate = (rate) => (rate ? `${rate.toFixed(1)} tokens/s` : "");
const wholeText = ({ reasoning, content }) => (reasoning ? `${reasoning}\n\n${content}` : content);
const countOf = (count) => `${count} token${count === 1 ? "" : "s"}`;

function describeSpeed(answer) {
  if (answer.state === "writing") return answer.tokens.length ? countOf(answer.tokens.length) : "Reading the prompt…";
  if (!isFinished(answer)) return "";
  const { predicted_n: tokens, draft_n_accepted: guessed } = answer.timings;
  const parts = [formatRate(rateOf(answer)), countOf(tokens), `${Math.round((100 * guessed) / tokens)}% guessed`];
  return parts.filter(Boolean).join(" · ");
}

function commonLength(a, b) {
  let length = 0;
  while (length < a.length && a[length] === b[length]) length += 1;
  return length;
}

/** The outcome of a comparison: a kind, which the style sheet knows, and a sentence. */
export function judge({ answer, plain }) {
  if (plain.state === "writing") return ["writing", `Answering again: ${plain.tokens.length} of ${countOf(answer.tokens.length)}`];
  if (!isFinished(plain)) return ["failed", plain.error];
  if (plain.reasoning === answer.reasoning && plain.content === answer.content) return ["same", "The text is the same"];
  const at = commonLength(wholeText(plain), wholeText(answer));
  return ["different", `The text differs from character ${at + 1} on. ${WHY_DIFFERENT}`];
}

export class TurnView {
  #markdown;
  #answer = null; // The one that was drawn last.
  #wasColoured = false;
  #plainState = null;

  constructor(turn, { regenerate, compare }) {
    this.turn = turn;
    this.element = document.getElementById("turn").content.firstElementChild.cloneNode(true);
    this.#markdown = new MarkdownView(this.#part(".answer"));
    this.#part(".question").textContent = turn.question;
    this.#part(".regenerate").onclick = () => regenerate(this);
    this.#part(".compare").onclick = () => compare(this);
    copyOnClick(this.#part(".copy"), () => turn.answer.content);
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }

  /** Sets a part's text, and hides a part that has none. Text that is unchanged keeps its selection. */
  #say(selector, text) {
    const part = this.#part(selector);
    if (part.textContent !== text) part.textContent = text;
    part.hidden = !text;
  }

  retryMarkdown() {
    this.#markdown.retry();
  }

  draw({ isColoured, isLast, isBusy }) {
    const { answer } = this.turn;
    const isWriting = answer.state === "writing";
    this.element.dataset.state = answer.state;
    this.element.ariaBusy = isWriting;
    this.#drawText(answer, isColoured);

    const notes = [NOTES[answer.state], ...answer.warnings, !isLast && !answer.content && LEFT_OUT];
    this.#say(".note", notes.filter(Boolean).join(" "));
    this.#say(".error", answer.error);
    this.#say(".speed", describeSpeed(answer));
    this.#part(".copy")?.toggleAttribute("hidden", isWriting || !answer.content);
    this.#part(".regenerate").hidden = isWriting || !isLast;
    this.#part(".regenerate").textContent = answer.state === "failed" ? "Try again" : "Regenerate";
    this.#part(".compare").hidden = !isFinished(answer);
    this.#part(".regenerate").ariaDisabled = this.#part(".compare").ariaDisabled = isBusy; // They keep the focus.
    this.#drawComparison();
  }

  #drawText(answer, isColoured) {
    const thoughts = this.#part(".thoughts");
    const tokens = this.#part(".tokens");
    if (answer !== this.#answer || isColoured !== this.#wasColoured) {
      thoughts.replaceChildren();
      tokens.replaceChildren();
    }
    this.#answer = answer;
    this.#wasColoured = isColoured;

    this.#part(".reasoning").hidden = !answer.reasoning;
    this.#say(".reasoning summary", answer.state === "writing" && !answer.content ? "Reasoning…" : "Reasoning");
    this.#part(".answer").hidden = isColoured;
    tokens.hidden = this.#part(".legend").hidden = !isColoured || !answer.tokens.length;
    thoughts.classList.toggle("coloured", isColoured);
    if (isColoured) {
      const folded = countReasoningTokens(answer);
      showTokens(thoughts, answer.tokens.slice(0, folded));
      showTokens(tokens, answer.tokens.slice(folded));
      showLegend(this.#part(".legend"), answer.tokens);
    } else {
      this.#say(".thoughts", answer.reasoning);
      this.#markdown.show(answer.content, answer.state !== "writing");
    }
    thoughts.hidden = false;
  }

  #drawComparison() {
    const { answer, plain } = this.turn;
    const section = this.#part(".comparison");
    section.hidden = !plain;
    if (!plain) return;
    const [kind, verdict] = judge(this.turn);
    section.dataset.kind = kind;
    this.#say(".verdict", verdict);

    const rates = { speculative: rateOf(answer), plain: rateOf(plain) };
    const isTimed = rates.speculative && rates.plain; // An answer of one token has no rate.
    this.#say(".ratio", isTimed ? `${(rates.speculative / rates.plain).toFixed(2)}× the speed` : "");
    for (const [name, rate] of Object.entries(rates)) {
      this.#part(`.rate.${name}`).textContent = formatRate(rate) || "–";
      this.#part(`.bar.${name}`).style.width = `${(100 * rate) / (Math.max(...Object.values(rates)) || 1)}%`;
    }

    const text = wholeText(plain);
    const common = commonLength(text, wholeText(answer));
    const different = document.createElement("mark");
    different.textContent = text.slice(common);
    this.#part(".plain-text").replaceChildren(text.slice(0, common), different);
    if (plain.state !== this.#plainState) section.querySelector("details").open = kind === "writing" || kind === "different";
    this.#plainState = plain.state;
    if (kind === "writing") this.#part(".plain-text").scrollTop = this.#part(".plain-text").scrollHeight;
  }
}
