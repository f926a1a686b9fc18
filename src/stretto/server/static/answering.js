// One answer on its way from the server into its stored turn.

import { postStream } from "./api.js";
import { contentOf } from "./attachments.js";
import { conversations, editConversation, readFiles } from "./conversations.js";
import { stateOf } from "./models.js";
import { samplingFields, setting } from "./settings.js";
import { turnOf } from "./tree.js";

const SAVE_MS = 500; // A reload loses at most so much of an answer.
// The server's limits on a request, the second with room for the rest of its body.
const MAX_PICTURES = 100;
const MAX_BYTES = 15 << 20;

/** The conversation exceeds the model's context or a request. `summary` says so, with no remedy. */
export class FullError extends Error {
  constructor(summary, message = summary) {
    super(message);
    this.summary = summary;
  }
}

const picturesIn = (turn) => turn.attachments.filter((each) => each.kind === "picture").length;

/** How many of the oldest turns must go, for the others to be within the limits on a request. */
function excess(turns, messages) {
  let pictures = 0;
  let bytes = 0;
  for (let index = turns.length - 1; index >= 0; index--) {
    pictures += picturesIn(turns[index]);
    bytes += new Blob([JSON.stringify(messages[index])]).size;
    if (pictures > MAX_PICTURES || bytes > MAX_BYTES) return Math.min(index + 1, turns.length - 1);
  }
  return 0;
}

export class Answering {
  blocks = { answer: null, reasoning: null }; // null until the server has sent some
  phase; // what the user is waiting for, until the first text
  hasText = false; // whether any text has arrived
  #conversationId;
  #earlier;
  #model;
  #controller = new AbortController();
  #saveTimer = null;

  /** `path` ends with the turn to answer. If that has the start of an answer, it is continued. */
  constructor(conversationId, path, model) {
    this.turn = structuredClone(path.at(-1));
    this.#conversationId = conversationId;
    this.#earlier = path.slice(0, -1);
    this.#model = model;
    const isLoading = model && stateOf(model) !== "loaded";
    this.phase = isLoading ? `Loading ${model.id}` : "Reading";
  }

  stop() {
    this.#controller.abort();
  }

  get isStopped() {
    return this.#controller.signal.aborted;
  }

  /** Calls `onNews` after each change. The turn is stored at the end, also after an error. */
  async run(makeRoom, onNews) {
    let ending = null;
    try {
      const { body, turns } = await this.#request(makeRoom);
      for await (const news of postStream("/ui/chat", body, this.#controller.signal)) {
        if ("dropped" in news) this.#begin(news, turns);
        for (const name of ["answer", "reasoning"]) if (news[name]) this.#extend(name, news[name]);
        if (news.ending) [ending, this.turn.timings] = [news.ending, news.timings];
        // A failure shows at the last save.
        this.#saveTimer ??= setTimeout(() => this.#save().catch(() => {}), SAVE_MS);
        onNews();
      }
      if (!ending) throw new Error("The connection was lost before the answer ended.");
    } catch (error) {
      if (this.isStopped) return;
      if (error.code !== "context_length_exceeded") throw error;
      const summary = "The context is full: the conversation no longer fits the model.";
      throw new FullError(summary, error.message);
    } finally {
      if (ending) this.turn.ending = ending;
      else if (this.hasText) this.turn.ending = this.isStopped ? "stopped" : "interrupted";
      await this.#save();
    }
  }

  /** The request's body, and the turns that it holds. */
  async #request(makeRoom) {
    const path = [...this.#earlier, this.turn];
    const turns = path.slice(
      Math.max(
        0,
        path.findIndex((turn) => turn.id === this.turn.first),
      ),
    );
    const files = await readFiles(
      this.#conversationId,
      turns.flatMap((turn) => turn.attachments),
    );
    const messages = turns.map((turn) => {
      const asked = { role: "user", content: contentOf(turn, files) };
      const answered = { role: "assistant", content: turn.answer };
      return turn === this.turn && !turn.answer ? [asked] : [asked, answered];
    });
    const dropped = excess(turns, messages);
    if (dropped && !makeRoom) {
      throw new FullError("The conversation has more pictures or files than a request can hold.");
    }
    const system = setting("system").trim() ? [{ role: "system", content: setting("system") }] : [];
    const body = {
      ...(this.#model && { model: this.#model.id }),
      messages: [...system, ...messages.slice(dropped).flat()],
      ...samplingFields(),
      ...(makeRoom && { make_room: true }),
    };
    return { body, turns: turns.slice(dropped) };
  }

  #begin({ model, context, dropped }, turns) {
    const oldest = turns[dropped];
    const seesAll = oldest === (this.#earlier[0] ?? this.turn);
    Object.assign(this.turn, { model, context, first: seesAll ? null : oldest.id });
    this.phase = "Reading";
  }

  #extend(name, { text, kept, blocks }) {
    // The server starts with any text that it continues, in order to render the whole.
    if (!this.blocks[name]) this.turn[name] = "";
    this.turn[name] += text;
    this.blocks[name] = [...(this.blocks[name] ?? []).slice(0, kept), ...blocks];
    this.turn.ending = null;
    this.turn.timings = null;
    this.hasText = true;
    this.phase = "";
  }

  #save() {
    clearTimeout(this.#saveTimer);
    this.#saveTimer = null;
    const { id, answer, reasoning, model, context, ending, timings, first } = this.turn;
    const written = { answer, reasoning, model, context, ending, timings, first };
    const write = (conversation) => Object.assign(turnOf(conversation, id) ?? {}, written);
    return editConversation(this.#conversationId, write).catch((error) => {
      write(conversations.get(this.#conversationId)); // It can still be read, copied and exported.
      throw error;
    });
  }
}
