// A dialog that selects an existing class, or names a new one.

import { clamp, createElement, getElement } from "./dom.js";
import { addClass, createSwatch, survey } from "./survey.js";

const dialog = getElement("picker");
const input = dialog.querySelector("input");
const list = dialog.querySelector(".list");
const recentLabels = [];

/** The same normalization as `normalize_class_name`, which the server applies again. */
function normalizeLabel(text) {
  const printable = text.replace(/[\x00-\x1f\x7f\u200b\ufeff]/g, " ");
  return printable.trim().replace(/\s+/g, " ").normalize("NFC").toLowerCase();
}

/** Call `onPick` with the chosen one of `classes`, or a new name. Recent choices come first. */
export function pickClass(title, onPick, classes = survey.classes) {
  const recent = recentLabels.filter((label) => classes.includes(label));
  const orderedLabels = [...new Set([...recent, ...classes])];
  let options = [];
  let activeIndex = 0;

  function chooseLabel(label) {
    dialog.close();
    recentLabels.unshift(label);
    addClass(label, classes);
    onPick(label);
  }

  function renderOptions() {
    const query = normalizeLabel(input.value);
    const exactLabel = classes.find((label) => normalizeLabel(label) === query);
    const matches = orderedLabels.filter((label) => normalizeLabel(label).includes(query));
    options = [...new Set([exactLabel, ...matches, exactLabel ?? query].filter(Boolean))];
    activeIndex = clamp(activeIndex, 0, options.length - 1);
    list.replaceChildren(
      ...options.map((label, index) =>
        createElement(
          "button",
          {
            role: "option",
            "aria-selected": index === activeIndex,
            onclick: () => chooseLabel(label),
          },
          classes.includes(label)
            ? createSwatch(label, classes)
            : createElement("small", {}, "New class"),
          createElement("span", { class: "name" }, label),
        ),
      ),
    );
    list.children[activeIndex]?.scrollIntoView({ block: "nearest" });
  }

  input.oninput = () => {
    activeIndex = 0;
    renderOptions();
  };
  input.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.isComposing || !(step || event.key === "Enter")) return;
    event.preventDefault();
    if (step) {
      activeIndex += step;
      renderOptions();
    } else if (options.length) chooseLabel(options[activeIndex]);
  };
  getElement("picker-title").textContent = title;
  input.value = "";
  dialog.showModal();
  renderOptions();
}
