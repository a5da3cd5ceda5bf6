// One message on the page, with its buttons and its editor.

import { attachmentViews } from "./attachments.js";
import { button, copyButton, count, element, focusComposer, iconButton, isSubmit, setText } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { answer } from "./reply.js";
import { emit, heard, save } from "./store.js";

const SILENCE_MS = 5000; // after which another tab's reply counts as interrupted
const ENDINGS = { running: "Interrupted", interrupted: "Interrupted", stopped: "Stopped", length: "Cut at the limit" };

export class MessageView {
  #conversation;
  #message;
  #siblings = [];
  #timer = 0;
  #answer;
  #thoughts;
  #thinking = element("details", { hidden: true }, element("summary"));
  #progress = element("p", { className: "progress", hidden: true }, element("progress"), element("span"));
  #body = element("div", { className: "body" });
  #branches = element("span", { className: "branches" });
  #facts = element("span", { className: "facts" });
  #buttons = element("span", { className: "buttons" });

  constructor(conversation, message) {
    this.#conversation = conversation;
    this.#message = message;
    if (message.role === "assistant") {
      [this.#answer, this.#thoughts] = [new MarkdownView(), new MarkdownView()];
      this.#thinking.append(this.#thoughts.node);
      this.#thinking.ontoggle = () => this.showText();
      this.#body.append(this.#thinking, this.#answer.node, this.#progress);
    } else {
      const files = attachmentViews(message.attachments ?? []);
      if (files.length) this.#body.append(element("ul", { className: "attachments" }, ...files));
      if (message.content) this.#body.append(element("div", { className: "bubble" }, message.content));
    }
    this.#buttons.append(copyButton("Copy", () => message.content), iconButton("edit", "Edit", () => this.#edit()));
    if (message.role !== "system") this.#buttons.append(iconButton("retry", "Retry", () => this.#retry()));
    this.footer = element("footer", {}, this.#branches, this.#buttons, this.#facts);
    this.node = element("article", { className: message.role }, this.#body, this.footer);
  }

  show(siblings) {
    if (siblings.length !== this.#siblings.length) this.#showBranches(siblings);
    this.#siblings = siblings;
    this.showText();
  }

  showText() {
    const message = this.#message, { running } = this.#conversation;
    if (message.role !== "assistant") return setText(this.#facts, message.refused ? "Not accepted, and left out of later requests" : "");
    const here = running?.reply === message;
    const elsewhere = !here && message.status === "running" && Date.now() - heard.get(message.id) < SILENCE_MS;
    clearTimeout(this.#timer);
    if (elsewhere) this.#timer = setTimeout(() => this.showText(), SILENCE_MS);
    const growing = here || elsewhere, thinking = growing && !message.content;
    this.node.ariaBusy = growing;
    this.#answer.show(message.content, growing && Boolean(message.content));
    this.#thinking.hidden = !message.reasoning_content;
    this.#thinking.classList.toggle("active", thinking);
    setText(this.#thinking.firstChild, thinking ? "Thinking…" : "Thinking");
    if (this.#thinking.open) this.#thoughts.show(message.reasoning_content, thinking);
    this.#showProgress(here && thinking && !message.reasoning_content && running.progress);
    const skipped = message.skipped && `${count(message.skipped, "earlier message")} left out to fit the context`;
    const ending = elsewhere ? "Being written in another tab" : !here && ENDINGS[message.status];
    setText(this.#facts, [ending, message.speed, skipped].filter(Boolean).join(" · "));
    this.#facts.title = message.model ?? "";
  }

  #showProgress(progress) {
    this.#progress.hidden = !progress;
    if (!progress) return;
    const [bar, label] = this.#progress.children, { share } = progress;
    if (share === undefined) bar.removeAttribute("value");
    else bar.value = share;
    setText(label, share === undefined ? progress.label : `${progress.label} · ${Math.floor(100 * share)}%`);
  }

  #showBranches(siblings) {
    const index = siblings.indexOf(this.#message);
    const step = (name, label, target) => {
      const choose = () => {
        save(this.#conversation, { leaf: target.id });
        emit("change", this.#conversation);
        emit("branch", { message: target, button: name });
      };
      return Object.assign(iconButton(name, label, choose), { disabled: !target });
    };
    const controls = [
      step("previous", "Previous version", siblings[index - 1]),
      `${index + 1} / ${siblings.length}`,
      step("next", "Next version", siblings[index + 1]),
    ];
    this.#branches.replaceChildren(...(siblings.length > 1 ? controls : []));
  }

  #retry() {
    const message = this.#message, question = message.role === "user" ? message : this.#conversation.messages.get(message.parent);
    if (question?.role === "user") answer(this.#conversation, question);
    focusComposer();
  }

  #edit() {
    const conversation = this.#conversation, { role, parent, content, reasoning_content } = this.#message;
    let { attachments = [] } = this.#message;
    const text = element("textarea", { value: content, ariaLabel: "Edited message" });
    const files = element("ul", { className: "attachments" });
    const setAttachments = (value) => {
      files.replaceChildren(...attachmentViews((attachments = value), setAttachments));
      text.focus();
    };
    const close = () => {
      editor.remove();
      this.#body.hidden = this.footer.hidden = false;
      focusComposer();
    };
    const submit = () => {
      if (conversation.running || !(text.value.trim() || attachments.length)) return;
      const edited = conversation.add(parent, { role, content: text.value, attachments, reasoning_content });
      save(conversation, { leaf: edited.id, updated: Date.now() }, [edited]);
      close();
      if (role === "user") answer(conversation, edited);
      else emit("change", conversation);
    };
    const onkeydown = (event) => {
      if (event.key === "Escape" && !event.isComposing) close();
      else if (event.target === text && isSubmit(event)) submit();
      else return;
      event.preventDefault();
      event.stopPropagation();
    };
    const buttons = element("div", {}, button("Cancel", close), button(role === "user" ? "Save and send" : "Save", submit, "primary"));
    const editor = this.node.appendChild(element("div", { className: "editor", onkeydown }, files, text, buttons));
    this.#body.hidden = this.footer.hidden = true;
    setAttachments(attachments);
  }
}
