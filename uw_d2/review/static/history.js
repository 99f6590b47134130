// This browser tab's undo stack, which survives a reload.

import { connection, postJson, serverEvents } from "./api.js";
import { getElement, showToast } from "./dom.js";

const MAX_STORED_ACTIONS = 500;
let actions = [];

const getStorageKey = () => `undo:${connection.surveyId}`;

export function restoreHistory() {
  actions = JSON.parse(sessionStorage.getItem(getStorageKey()) ?? "[]");
  storeHistory();
}

/**
 * Save a decision with `postJson`, and make it undoable at once.
 * `location` is {tab, ...}: that tab's view receives it in `restoreLocation` after an undo.
 * The optional `revert()` restores the page's state, so that an undo shows at once.
 */
export function saveDecision(path, body, description, location, revert) {
  const action = { description, location, revert };
  actions.push(action);
  storeHistory();
  action.response = postJson(path, body).then((result) => {
    action.id = result?.actionId;
    if (!action.id) actions = actions.filter((other) => other !== action);
    storeHistory();
    return result;
  });
  return action.response;
}

/** Undo the latest decision, if there is one. Returns {location, isReverted, response}. */
export function undoDecision() {
  const action = actions.pop();
  if (!action) return null;
  storeHistory();
  action.revert?.();
  showToast(`Undone: ${action.description}`);
  const body = Promise.resolve(action.response).then(() => action.id && { actionId: action.id });
  const response = postJson("undo", body);
  // Without `revert`, only the server knows the earlier state.
  if (!action.revert) response.then(() => serverEvents.dispatchEvent(new Event("stale")));
  return { location: action.location, isReverted: Boolean(action.revert), response };
}

function storeHistory() {
  getElement("undo").disabled = !actions.length;
  const savedActions = actions.filter(({ id }) => id).slice(-MAX_STORED_ACTIONS);
  const entries = savedActions.map(({ id, description, location }) => ({
    id,
    description,
    location,
  }));
  sessionStorage.setItem(getStorageKey(), JSON.stringify(entries));
}
