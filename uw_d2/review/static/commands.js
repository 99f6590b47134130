// A command is {keys, label, run}, with an optional `button` style. One list of commands defines
// a view's shortcuts, its buttons and its help.

import { createElement } from "./dom.js";

const KEY_SYMBOLS = {
  ArrowLeft: "←",
  ArrowRight: "→",
  ArrowUp: "↑",
  ArrowDown: "↓",
  Escape: "Esc",
  "Shift+": "⇧ ",
};

/** Return the name of a keydown `event`, such as "Shift+A", "Ctrl+Z" or "?". */
export function getKeyName(event) {
  const key = event.key === " " ? "Space" : event.key;
  // A symbol or a digit may itself need Shift or AltGr, depending on the keyboard layout.
  const isSymbol = key.length === 1 && key.toLowerCase() === key.toUpperCase();
  if (isSymbol && event.getModifierState("AltGraph")) return key;
  const modifiers = [
    (event.ctrlKey || event.metaKey) && "Ctrl+",
    event.altKey && !isSymbol && "Alt+",
    event.shiftKey && !isSymbol && "Shift+",
  ];
  return modifiers.filter(Boolean).join("") + (key.length === 1 ? key.toUpperCase() : key);
}

export function createKeyElement(key) {
  const text = key.replace(/Arrow\w+|Escape|Shift\+/g, (name) => KEY_SYMBOLS[name]);
  return createElement("kbd", {}, text);
}

export function createButtons(commands) {
  return commands
    .filter(({ button }) => button)
    .map(({ keys, label, button, run }) =>
      createElement(
        "button",
        { class: button, title: label, "aria-label": label, onclick: () => run(keys[0]) },
        ...(button === "compact" ? [keys[0]] : [label, createKeyElement(keys[0])]),
      ),
    );
}

export function createHelpRows(commands) {
  return commands.flatMap(({ keys, label }) => [
    createElement("dt", {}, ...keys.map(createKeyElement)),
    createElement("dd", {}, label),
  ]);
}
