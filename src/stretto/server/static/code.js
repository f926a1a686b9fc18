import { element } from "./dom.js";

const FEEDBACK_MS = 1500;

async function copy(node) {
  try {
    await navigator.clipboard.writeText(node.textContent);
    return true;
  } catch {
    // Plain HTTP from another machine has no clipboard interface.
    getSelection().selectAllChildren(node);
    return document.execCommand("copy");
  }
}

export function codeBlock(text, language) {
  const code = element("code", [text]);
  const button = element("button", ["Copy"]);
  button.addEventListener("click", async () => {
    button.textContent = (await copy(code)) ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), FEEDBACK_MS);
  });
  const bar = element("div", [element("span", [language]), button]);
  return element("div", [bar, element("pre", [code])], { className: "code" });
}
