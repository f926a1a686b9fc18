import { element } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

// The page shares the processor with the model, so it rests far longer than it draws.
const MIN_REST_MS = 50;
const REST_PER_DRAW = 10;
const FOLLOW_WITHIN_PX = 48;

function describe(timings) {
  const { predicted_per_second, predicted_n, prompt_per_second, prompt_n, cache_n } = timings;
  return [
    predicted_per_second > 0 && `${predicted_per_second.toFixed(1)} tok/s`,
    `${predicted_n} ${predicted_n === 1 ? "token" : "tokens"}`,
    prompt_per_second > 0 && `prompt ${prompt_n} at ${prompt_per_second.toFixed(0)} tok/s`,
    cache_n > 0 && `${cache_n} cached`,
  ];
}

/** A question and its answer as it arrives. */
export class Turn {
  content = "";
  reasoning = "";
  #notes = [];
  #timer = null;
  #rest = MIN_REST_MS;
  #scroller;
  #answer = element("div", [], { className: "answer markdown" });
  #thoughts = element("div", [], { className: "reasoning markdown" });
  #fold = element("details", [element("summary", ["Reasoning"]), this.#thoughts], { hidden: true });
  #speed = element("small", [], { className: "speed" });

  constructor(question, scroller) {
    const asked = element("div", [question], { className: "question" });
    const parts = [asked, this.#fold, this.#answer, this.#speed];
    this.node = element("article", parts, { className: "turn", ariaBusy: "true" });
    this.#scroller = scroller;
    this.#fold.addEventListener("toggle", () => this.#drawReasoning());
  }

  add({ choices, timings }) {
    const { delta, finish_reason } = choices?.[0] ?? {};
    this.content += delta?.content ?? "";
    this.reasoning += delta?.reasoning_content ?? "";
    if (finish_reason && timings) this.#notes = describe(timings);
    if (finish_reason === "length") this.note("reached the token limit");
    this.#timer ??= setTimeout(() => this.#draw(), this.#rest);
  }

  note(text) {
    this.#notes.push(text);
  }

  finish() {
    clearTimeout(this.#timer);
    this.node.ariaBusy = "false";
    this.#draw();
  }

  #drawReasoning() {
    this.#fold.hidden = !this.reasoning.trim();
    if (this.#fold.open) renderMarkdown(this.#thoughts, this.reasoning);
  }

  #draw() {
    const started = performance.now();
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    const isFollowing = scrollHeight - scrollTop - clientHeight < FOLLOW_WITHIN_PX;
    this.#drawReasoning();
    renderMarkdown(this.#answer, this.content);
    this.#speed.textContent = this.#notes.filter(Boolean).join(" · ");
    if (isFollowing) this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#rest = Math.max(MIN_REST_MS, REST_PER_DRAW * (performance.now() - started));
    this.#timer = null;
  }
}
