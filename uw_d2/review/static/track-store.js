// Every track's state. A decision shows at once, and the server then confirms or corrects it.

import { connection, fetchAfterWrites } from "./api.js";
import { formatCount, showToast } from "./dom.js";
import { saveDecision } from "./history.js";
import { addClass } from "./survey.js";

const DESCRIPTIONS = {
  accept: "accepted",
  reject: "rejected",
  rename: "renamed",
  merge: "merged",
  reset: "unchecked",
};

/** Objects of {deployment, id, modelLabel, score, position, status, label, animalId}. */
export const tracks = [];
const tracksByKey = new Map();

export const getTrackKey = ({ deployment, id }) => `${deployment}:${id}`;
export const getAnimalKey = ({ deployment, animalId }) => `${deployment}:${animalId}`;
export const findTrack = (track) => tracksByKey.get(getTrackKey(track));

/** Fetch all tracks. Resolves to false, and changes nothing, if a write was queued meanwhile. */
export async function loadTracks() {
  const { writeCount } = connection;
  const { columns, rows } = await fetchAfterWrites("tracks");
  if (writeCount !== connection.writeCount) return false;
  for (const row of rows) {
    const fields = {};
    columns.forEach((name, index) => (fields[name] = row[index]));
    const key = getTrackKey(fields);
    if (tracksByKey.has(key)) Object.assign(tracksByKey.get(key), fields);
    else {
      tracksByKey.set(key, fields);
      tracks.push(fields);
    }
    addClass(fields.label);
  }
  return true;
}

/**
 * Apply `action`, a key of DESCRIPTIONS, to `targets` and to the tracks merged with them.
 * `label` is the class for "rename" and "merge". Resolves when the server has answered.
 */
export async function decideTracks(action, targets, label, location) {
  const animalKeys = new Set(targets.map(getAnimalKey));
  const members = tracks.filter((track) => animalKeys.has(getAnimalKey(track)));
  const expected = members.map((track) => [track.deployment, track.id, track.status, track.label]);
  const previousStates = members.map((track) => ({ ...track }));
  const revert = () =>
    members.forEach((track, index) => Object.assign(track, previousStates[index]));
  for (const track of members) {
    const isAccepted = action !== "reject" && action !== "reset";
    track.status = isAccepted ? "accepted" : DESCRIPTIONS[action];
    track.label = isAccepted ? (label ?? track.label) : track.modelLabel;
    if (action === "merge") track.animalId = members[0].id;
    if (action === "reset") track.animalId = track.id;
  }
  const description = `${DESCRIPTIONS[action]} ${formatCount(members.length, "track")}`;
  const result = await saveDecision(
    "tracks",
    { action, label, tracks: expected },
    description,
    location,
    revert,
  );
  if (result?.conflictCount) {
    const subject = formatCount(result.conflictCount, "track");
    showToast(`Another tab has changed ${subject}. Its decisions were kept.`, { isError: true });
    connection.revision = "";
  }
}
