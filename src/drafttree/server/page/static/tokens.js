// An answer as its tokens, each in the colour of who guessed it. Markdown's marks are tokens too, so it is not rendered.

const TARGET = "target";

function element(tag, text, origin) {
  const made = document.createElement(tag);
  made.textContent = text;
  made.dataset.origin = origin;
  made.title = origin === TARGET ? "The model's own token, one for each pass" : `Guessed by: ${origin}`;
  return made;
}

/** Adds the tokens that are new since the last time. The container holds nothing else. */
export function showTokens(container, tokens) {
  while (container.childElementCount > tokens.length) container.lastElementChild.remove();
  for (const [text, origin] of tokens.slice(container.childElementCount)) {
    container.append(element("span", text, origin));
  }
}

export function showLegend(list, tokens) {
  const counts = new Map();
  for (const [, origin] of tokens) counts.set(origin, (counts.get(origin) ?? 0) + 1);
  const entries = [...counts].sort(([a], [b]) => (a === TARGET) - (b === TARGET) || a.localeCompare(b));
  list.replaceChildren(...entries.map(([origin, count]) => element("li", `${origin}: ${count}`, origin)));
}

/** How many tokens come before the content: those of the reasoning, and of the markers around it. */
export function countReasoningTokens({ reasoning, content, tokens }) {
  if (!reasoning) return 0;
  if (!content) return tokens.length;
  const start = tokens.map(([text]) => text).join("").lastIndexOf(content);
  let end = 0;
  return tokens.findIndex(([text]) => (end += text.length) > start);
}
