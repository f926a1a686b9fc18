export const byId = (id) => document.getElementById(id);

/** Children that are strings become text nodes, so they are never read as markup. */
export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) if (child) node.append(child);
  return node;
}

export function showError(message) {
  const banner = byId("error");
  banner.hidden = !message;
  if (banner.textContent !== message) banner.textContent = message;
}
