// All that the page knows. It changes only through `change`, which shows it and keeps what should outlast a reload.

import { Speech } from "./speech.js";

export const OWN_RECORDING = "/recording"; // no voice has a slash in its name
const STORE = `cosyvoice ${location.pathname}`;
const MADE = ["recording", "whole", "partial"];

// A browser may deny storage, or run out of it. The page then works on without.
function stored(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

export const state = {
  fields: {
    text: "Hello and welcome. Your train leaves from platform seven in twelve minutes.",
    voice: "",
    instruction: "",
    speed: "1",
    seed: "",
    transcript: "",
    name: "",
    ...stored(() => JSON.parse(localStorage.getItem(STORE))),
  },
  key: stored(() => sessionStorage.getItem(STORE)) ?? "", // forgotten with the tab
  asksForKey: false,
  voices: null, // until they have been listed
  vocabulary: null,
  recording: null,
  whole: null, // the last speech that arrived in full
  partial: null, // a later one that was cut short
  incoming: null, // the one being made, and its request
  player: null,
  microphone: null,
  busy: null, // with the recording: "opening", "recording", "checking" or "saving"
  notes: {}, // by the place where each stands
};

let show = () => {};

const database = new Promise((resolve) => {
  const opening = stored(() => indexedDB.open(STORE)) ?? {};
  opening.onupgradeneeded = () => opening.result.createObjectStore("made");
  opening.onsuccess = () => resolve(opening.result);
});
const withShelf = (action) =>
  database.then((opened) => stored(() => action(opened.transaction("made", "readwrite").objectStore("made"))));

export function change({ fields, notes, ...rest } = {}) {
  Object.assign(state, rest);
  Object.assign(state.notes, notes);
  Object.assign(state.fields, fields);
  if (fields) stored(() => localStorage.setItem(STORE, JSON.stringify(state.fields)));
  if ("key" in rest) stored(() => sessionStorage.setItem(STORE, state.key));
  for (const name of MADE.filter((name) => name in rest)) withShelf((shelf) => shelf.put(rest[name], name));
  show();
}

export function start(render) {
  (show = render)();
  for (const name of MADE) {
    withShelf((shelf) => {
      shelf.get(name).onsuccess = ({ target: { result } }) => {
        if (result) state[name] ??= name === "recording" ? result : Object.assign(new Speech(), result);
        show();
      };
    });
  }
}

export function chosenVoice() {
  const { fields, recording, voices } = state;
  const isUsable = fields.voice === OWN_RECORDING ? recording : fields.voice;
  return isUsable ? fields.voice : (voices?.[0]?.id ?? "default");
}

export function shownSpeech() {
  return state.incoming?.speech.samples ? state.incoming.speech : (state.partial ?? state.whole);
}
