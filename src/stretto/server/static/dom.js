export const byId = (id) => document.getElementById(id);

/** Children that are strings become text nodes, so they are never read as markup. */
export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) if (child) node.append(child);
  return node;
}

/** A copy of the element in the page's <template> of this id. */
export function fromTemplate(id) {
  return document.importNode(byId(id).content.firstElementChild, true);
}

/** Leaves equal text alone, so that a selection within it survives. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Like `replaceChildren`, but a child that stays keeps its focus and its scroll position. */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => {
    const present = parent.children[index] ?? null;
    if (present !== child) parent.insertBefore(child, present);
  });
}

/** Calls the handler that a clicked button within `node` names in its `data-action`. */
export function onActions(node, handlers) {
  node.addEventListener("click", (event) => {
    const button = event.target.closest("[data-action]");
    // The page changes after a first click, so the second of a double click would hit anything.
    const isMeant = event.detail < 2 || button?.hasAttribute("data-repeats");
    if (button && isMeant) handlers[button.dataset.action]?.(button);
  });
}

/** Shows a message in a banner, or hides the banner if the message is empty. */
export function showError(message, banner = byId("error")) {
  banner.hidden = !message;
  setText(banner, message);
}

/** The server's messages start in lower case and have no full stop. */
export function sentence(message) {
  const capitalised = message.replace(
    /^[a-z]+(?= )/,
    (word) => word[0].toUpperCase() + word.slice(1),
  );
  return /[.!?]$/.test(capitalised) ? capitalised : `${capitalised}.`;
}
