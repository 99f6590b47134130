// The audit of counts: correct every class in a frame, on the image or by typing the counts.

import { pickClass } from "./class-picker.js";
import { createElement, getElement } from "./dom.js";
import { FrameEditor } from "./frame-editor.js";
import { saveDecision } from "./history.js";
import { createSwatch, survey } from "./survey.js";

const MAX_COUNT = 999_999;

export class CountAudit {
  hint =
    "Count every class. Click a false detection to remove it; click or drag on a missed animal to add it.";
  #frame;
  /** By class, counts that differ from the marked animals: typed here, or in a spreadsheet. */
  #typedCounts = new Map();
  #markedCounts = null;

  /** `onAnswer()` follows a confirmed frame. `getLocation()` is passed to `saveDecision`. */
  constructor(viewport, onAnswer, getLocation) {
    Object.assign(this, { viewport, onAnswer, getLocation });
    this.editor = new FrameEditor(viewport, () => this.#handleEditorChange(), getLocation);
    this.stage = this.editor.stage;
    this.commands = [
      ...this.editor.commands,
      {
        keys: ["[", "]"],
        label: "Previous or next class to add",
        run: (key) => this.#stepClass(key),
      },
      {
        keys: ["C"],
        label: "Choose the class to add, or name a new one",
        run: () => this.#pickClass(),
      },
      {
        keys: ["T"],
        label: "Type the count of that class",
        run: () => getElement("audit-answers").querySelector("[aria-current=true] input")?.select(),
      },
      {
        keys: ["Enter"],
        label: "Confirm",
        button: "primary end",
        run: () => this.#confirmCounts(),
      },
    ];
  }

  static isChecked = (frame) => frame.hasAllCounts;

  open(frame) {
    [this.#frame, this.#typedCounts, this.#markedCounts] = [frame, new Map(frame.counts), null];
    this.editor.label ??= survey.classes[0];
    this.editor.open(frame);
  }

  refresh() {
    return this.editor.isReady && this.editor.reload();
  }

  #handleEditorChange() {
    if (this.viewport.hidden) return;
    const counts = this.editor.frame && this.editor.countAnimals();
    // Editing the animals of a class takes over from its typed count.
    for (const label of this.#markedCounts ? survey.classes : []) {
      if (counts?.get(label) !== this.#markedCounts.get(label)) this.#typedCounts.delete(label);
    }
    this.#markedCounts = counts;
    if (!document.activeElement.matches("#audit-answers input")) this.#renderCounts();
  }

  #getCount(label) {
    return this.#typedCounts.get(label) ?? this.#markedCounts?.get(label) ?? 0;
  }

  #selectClass(label) {
    this.editor.label = label;
    this.#renderCounts();
  }

  #stepClass(key) {
    const index = survey.classes.indexOf(this.editor.label) + (key === "]" ? 1 : -1);
    this.#selectClass(survey.classes.at(index % survey.classes.length));
  }

  #pickClass() {
    pickClass("Class to add", (label) => this.#selectClass(label));
  }

  #renderCounts() {
    const chips = survey.classes.map((label) =>
      createElement(
        "div",
        { class: "chip", "aria-current": label === this.editor.label },
        createElement(
          "button",
          { onclick: () => this.#selectClass(label) },
          createSwatch(label),
          createElement("span", { class: "name" }, label),
        ),
        createElement("input", {
          type: "number",
          min: 0,
          max: MAX_COUNT,
          required: "",
          "aria-label": `Count of ${label}`,
          value: this.#markedCounts ? this.#getCount(label) : "",
          oninput: ({ target }) => this.#typedCounts.set(label, target.valueAsNumber),
        }),
      ),
    );
    const addButton = createElement(
      "button",
      { onclick: () => this.#pickClass() },
      "Other class",
      createElement("kbd", {}, "C"),
    );
    getElement("audit-answers").replaceChildren(...chips, addButton);
  }

  #confirmCounts() {
    if (this.editor.isAdding) return this.editor.addAtCrosshair();
    const inputs = [...getElement("audit-answers").querySelectorAll("input")];
    if (!this.editor.isReady || !inputs.every((input) => input.reportValidity())) return;
    document.activeElement.blur();
    const frame = this.#frame;
    const counts = survey.classes.map((label) => [label, this.#getCount(label)]);
    const body = { frame: frame.id, counts, expected: frame.counts };
    saveDecision("audit-counts", body, "confirmed the counts of a frame", this.getLocation());
    Object.assign(frame, { counts, hasAllCounts: true });
    this.onAnswer();
  }
}
