// One turn on the page: a question, its answer, and the buttons for both.

import { attachmentChip } from "./attachments.js";
import { MarkdownView } from "./blocks.js";
import { copy } from "./clipboard.js";
import { readFiles } from "./conversations.js";
import { fromTemplate, onActions, setText } from "./dom.js";
import { report } from "./notices.js";
import { stopFollowing } from "./scrolling.js";

const ENDINGS = new Map([
  [null, "unfinished"],
  ["length", "reached the token limit"],
  ["context", "reached the end of the context"],
  ["stopped", "stopped"],
  ["interrupted", "interrupted"],
]);

function describe({ model, timings, ending }) {
  const { predicted_per_second, predicted_n, prompt_per_second, prompt_n, cache_n } = timings ?? {};
  const notes = [
    model,
    predicted_per_second > 0 && `${predicted_per_second.toFixed(1)} tok/s`,
    predicted_n >= 0 && `${predicted_n} ${predicted_n === 1 ? "token" : "tokens"}`,
    prompt_per_second > 0 && `prompt ${prompt_n} at ${prompt_per_second.toFixed(0)} tok/s`,
    cache_n > 0 && `${cache_n} cached`,
    ENDINGS.get(ending),
  ];
  return notes.filter(Boolean).join(" · ");
}

export class TurnView {
  node = fromTemplate("turn-template");
  #turn;
  #answer = new MarkdownView(this.#part(".answer"));
  #reasoning = new MarkdownView(this.#part(".reasoning"));
  #fold = this.#part("details");
  #isFoldChosen = false; // Once the user has opened or closed it, it stays so.

  /** Each of the `actions` is called with the turn when the button of its name is pressed. */
  constructor(conversationId, turn, actions) {
    this.#turn = turn;
    this.#part(".question").textContent = turn.question;
    this.#showAttachments(conversationId).catch(report);
    const bound = Object.entries(actions).map(([name, act]) => [name, () => act(this.#turn)]);
    onActions(this.node, {
      ...Object.fromEntries(bound),
      "copy-answer": (button) => copy(this.#turn.answer, button),
    });
    this.#part("summary").addEventListener("click", () => {
      this.#isFoldChosen = true;
      if (!this.#fold.open && this.node.ariaBusy !== "true") stopFollowing();
    });
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }

  async #showAttachments(conversationId) {
    const { attachments } = this.#turn;
    if (!attachments.length) return;
    const files = await readFiles(conversationId, attachments);
    const chips = attachments.map((each) => attachmentChip(each, files.get(each.id)));
    this.#part(".attachments").replaceChildren(...chips);
  }

  /** Shows a stored turn. */
  show(turn) {
    this.#answer.load(turn.answer);
    this.#reasoning.load(turn.reasoning);
    this.#showState(turn, false, describe(turn));
  }

  /** Shows an answer that this tab is receiving. */
  showLive({ turn, blocks, phase }) {
    if (blocks.answer) this.#answer.show(turn.answer, blocks.answer);
    else this.#answer.load(turn.answer);
    if (blocks.reasoning) this.#reasoning.show(turn.reasoning, blocks.reasoning);
    else this.#reasoning.load(turn.reasoning);
    this.#showState(turn, true, phase);
  }

  #showState(turn, isBusy, note) {
    this.#turn = turn;
    this.node.ariaBusy = String(isBusy);
    this.#fold.hidden = !turn.reasoning.trim();
    if (!this.#isFoldChosen) this.#fold.open = !turn.answer;
    setText(this.#part(".speed"), note);
    this.#part("[data-action=copy-answer]").hidden = !turn.answer;
  }

  /** Shows where the turn stands in its conversation. */
  showPlace({ version, versions, canContinue, isEdited, isOldestSeen }) {
    this.#part(".versions").hidden = versions < 2;
    setText(this.#part(".versions span"), `${version}/${versions}`);
    this.#part("[data-action=previous]").disabled = version === 1;
    this.#part("[data-action=next]").disabled = version === versions;
    this.#part("[data-action=continue]").hidden = !canContinue;
    this.#part(".horizon").hidden = !isOldestSeen;
    this.node.classList.toggle("edited", isEdited);
  }

  retryRendering() {
    this.#answer.retry();
    this.#reasoning.retry();
  }
}
