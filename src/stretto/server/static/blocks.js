// Shows the blocks of HTML that the server has rendered from a model's Markdown.

import { postJson } from "./api.js";
import { copy } from "./clipboard.js";
import { element, onActions } from "./dom.js";

const TEXTS_IN_A_CALL = 32;

// The only way from a string to markup on the page. Only the server's sanitised blocks pass here.
const rules = { createHTML: (html) => html };
const policy = window.trustedTypes?.createPolicy("rendered", rules) ?? rules;

function parse(html) {
  const template = document.createElement("template");
  template.innerHTML = policy.createHTML(html);
  for (const bar of template.content.querySelectorAll(".code > .bar")) {
    const button = element("button", ["Copy"]);
    button.dataset.action = "copy-code";
    bar.append(button);
  }
  return template.content.firstElementChild ?? element("p");
}

/** Makes `node` equal to `wanted` in place, so that selections and scroll positions survive. */
function morph(node, wanted) {
  if (node instanceof Text && wanted instanceof Text) {
    let same = 0;
    while (same < node.length && node.data[same] === wanted.data[same]) same++;
    node.replaceData(same, node.length - same, wanted.data.slice(same));
  } else if (node instanceof HTMLButtonElement && wanted instanceof HTMLButtonElement) {
    // It may be showing "Copied".
  } else if (!node.cloneNode().isEqualNode(wanted.cloneNode())) {
    node.replaceWith(wanted);
  } else {
    const children = [...node.childNodes];
    const wantedChildren = [...wanted.childNodes];
    wantedChildren.forEach((child, index) => {
      if (!children[index]) node.append(child);
      else if (!children[index].isEqualNode(child)) morph(children[index], child);
    });
    for (const stale of children.slice(wantedChildren.length)) stale.remove();
  }
}

const waiting = new Set(); // the views that have a source, but no blocks for it

async function renderWaiting() {
  const views = [...waiting].reverse(); // The newest turns are the ones in sight.
  waiting.clear();
  while (views.length) {
    const batch = views.splice(0, TEXTS_IN_A_CALL);
    const texts = batch.map((view) => view.source);
    const { blocks } = await postJson("/ui/render", { texts }).catch(() => ({}));
    batch.forEach((view, index) => {
      if (view.source === texts[index]) view.show(texts[index], blocks?.[index] ?? null);
    });
  }
}

/** The server imports its renderer on first use. That should not delay the first answer. */
export function warmUpRenderer() {
  postJson("/ui/render", { texts: [""] }).catch(() => {});
}

/** One text of a model, within a container. */
export class MarkdownView {
  source = "";
  #blocks = []; // null while the source is shown as it is, because the server could not be asked
  #container;

  constructor(container) {
    this.#container = container;
    onActions(container, {
      "copy-code": (button) =>
        copy(button.closest(".code").querySelector("pre").textContent, button),
    });
  }

  /** Shows a text whose blocks are at hand. */
  show(source, blocks) {
    const container = this.#container;
    const before = this.#blocks;
    waiting.delete(this);
    this.source = source;
    this.#blocks = blocks;
    if (!blocks) return container.replaceChildren(element("p", [source], { className: "plain" }));
    const shown = [...container.children];
    blocks.forEach((html, index) => {
      if (!shown[index]) container.append(parse(html));
      else if (html !== before?.[index]) morph(shown[index], parse(html));
    });
    for (const stale of shown.slice(blocks.length)) stale.remove();
  }

  /** Shows a stored text, as soon as the server has rendered it. */
  load(source) {
    if (source === this.source) return;
    if (!source) return this.show("", []);
    this.source = source;
    this.#ask();
  }

  /** Asks again, if the server was away the last time. */
  retry() {
    if (!this.#blocks) this.#ask();
  }

  #ask() {
    if (!waiting.size) queueMicrotask(renderWaiting);
    waiting.add(this);
  }
}
