import { element, markdown } from "./markdown.js";

const [log, message, system, key, problem, send, stop, composer] = [
  "log",
  "message",
  "system",
  "key",
  "problem",
  "send",
  "stop",
  "composer",
].map((id) => document.getElementById(id));

let history = [];
let running = null;

function report(text) {
  problem.textContent = text;
  problem.hidden = !text;
}

// The JSON of each server-sent event.
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const blocks = (pending + read.value).split("\n\n");
    pending = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      if (block.startsWith("data: ")) yield JSON.parse(block.slice("data: ".length));
    }
  }
  throw new Error("The connection closed before the answer was complete.");
}

async function request(messages, signal) {
  const response = await fetch("v1/chat/completions", {
    method: "POST",
    headers: {
      "Content-Type": "application/json",
      ...(key.value && { Authorization: `Bearer ${key.value}` }),
    },
    body: JSON.stringify({ messages, stream: true }),
    signal,
  });
  if (response.status === 401) document.getElementById("settings").open = true;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// An answer on the page. It is redrawn at most once a frame, however fast tokens come.
class Answer {
  content = "";
  reasoning = "";
  note = "";
  #thoughts = element("div");
  #folded = element("details", [element("summary", ["Reasoning"]), this.#thoughts], {
    className: "reasoning",
    hidden: true,
  });
  #body = element("div", ["…"], { className: "content" });
  #speed = element("div", [], { className: "speed" });
  // biome-ignore lint/correctness/noUnusedPrivateClassMembers: `||=` reads it.
  #frame = 0;
  node = element("article", [this.#folded, this.#body, this.#speed], { className: "assistant" });

  redraw() {
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      const follows = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
      this.#folded.hidden = !this.reasoning;
      this.#thoughts.textContent = this.reasoning;
      this.#body.replaceChildren(element("div", markdown(this.content)));
      this.#speed.textContent = this.note;
      if (follows) log.scrollTop = log.scrollHeight;
    });
  }

  add({ choices: [{ delta, finish_reason }], timings }) {
    this.content += delta.content ?? "";
    this.reasoning += delta.reasoning_content ?? "";
    if (timings) {
      this.note = `${timings.predicted_n} tokens, ${timings.predicted_per_second.toFixed(1)} tokens/s`;
      if (finish_reason === "length") this.note += ", cut at the length limit";
    }
    this.redraw();
  }
}

async function ask(content) {
  const turns = history;
  const question = element("article", [content], { className: "user" });
  const answer = new Answer();
  log.append(question, answer.node);
  log.scrollTop = log.scrollHeight;
  turns.push({ role: "user", content });
  try {
    const instructions = system.value.trim() ? [{ role: "system", content: system.value }] : [];
    for await (const event of events(await request([...instructions, ...turns], running.signal))) {
      if (event.error) throw new Error(event.error.message);
      answer.add(event);
    }
  } catch (error) {
    if (error.name !== "AbortError") report(error.message);
    answer.note = "Stopped";
    answer.redraw();
  }
  if (answer.content || answer.reasoning) {
    turns.push({ role: "assistant", content: answer.content });
  } else if (turns === history) {
    // Nothing came back, so the question returns to the box for another try.
    turns.pop();
    question.remove();
    answer.node.remove();
    message.value ||= content;
  }
}

function setRunning(controller) {
  running = controller;
  send.hidden = Boolean(running);
  stop.hidden = !running;
  log.ariaBusy = String(Boolean(running));
  message.focus();
}

composer.addEventListener("submit", async (event) => {
  event.preventDefault();
  const content = message.value;
  if (running || !content.trim()) return;
  message.value = "";
  report("");
  setRunning(new AbortController());
  await ask(content);
  setRunning(null);
});

message.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    composer.requestSubmit();
  }
});

stop.addEventListener("click", () => running?.abort());

document.getElementById("clear").addEventListener("click", () => {
  running?.abort();
  history = [];
  log.replaceChildren();
  report("");
});

async function showModel() {
  const response = await fetch("v1/models");
  document.getElementById("model").textContent = response.ok
    ? (await response.json()).data[0].id
    : "loading…";
  if (response.status === 503) setTimeout(showModel, 1000);
}

showModel();
