// All that the page knows. It changes only through `change`, which shows it and keeps what should outlast a reload.

import { Speech } from "./speech.js";

export const OWN_RECORDING = "/recording"; // no voice has a slash in its name
const NEXT_RECORDING = "next";
const STORE = `cosyvoice ${location.pathname}`;
const FIELDS = `${STORE} fields`;
const MADE = ["recording", "whole", "partial"];

// A browser may deny storage, or run out of it. The page then works on without.
function stored(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

const keptFields = () => stored(() => JSON.parse(localStorage.getItem(STORE)));

export const state = {
  fields: {
    text: "Hello and welcome. Your train leaves from platform seven in twelve minutes.",
    voice: "",
    instruction: "",
    speed: "1",
    seed: "",
    transcript: "",
    transcriptOf: null, // the recording that it was typed for, by the time at which that was made
    earlierWords: "", // the transcript of one that has been replaced
    name: "",
    // A tab keeps its own. A new one starts with what was last typed in any.
    ...(stored(() => JSON.parse(sessionStorage.getItem(FIELDS))) ?? keptFields()),
  },
  key: stored(() => sessionStorage.getItem(STORE)) ?? "", // forgotten with the tab
  asksForKey: false,
  voices: null, // until they have been listed
  vocabulary: null,
  recording: null,
  unchecked: null, // a later one, about which the server could not be asked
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
  if (fields) {
    stored(() => sessionStorage.setItem(FIELDS, JSON.stringify(state.fields)));
    stored(() => localStorage.setItem(STORE, JSON.stringify({ ...keptFields(), ...fields })));
  }
  if ("key" in rest) stored(() => sessionStorage.setItem(STORE, state.key));
  for (const name of MADE.filter((name) => name in rest)) withShelf((shelf) => shelf.put(rest[name], name));
  show();
}

export function start(render) {
  show = render;
  change({ fields: {} });
  for (const name of MADE) {
    withShelf((shelf) => {
      shelf.get(name).onsuccess = ({ target: { result } }) => {
        if (result) state[name] ??= name === "recording" ? result : Object.assign(new Speech(), result);
        if (name === "recording") change({ fields: wordsFor(state.recording) }); // another tab may have replaced it
        else show();
      };
    });
  }
}

const idOf = (recording) => (recording ? recording.lastModified : NEXT_RECORDING);

// The fields for words that the user gives for the latest recording or, if there is none, for the next.
export function typedWords(transcript) {
  return { transcript, transcriptOf: idOf(state.recording && (state.unchecked ?? state.recording)) };
}

// The changes that leave only a recording's own words beside it. With another's, a voice leaks or drops words.
export function wordsFor(recording, { isNew = false } = {}) {
  const { transcript, transcriptOf } = state.fields;
  if (!transcript || transcriptOf === idOf(recording)) return {};
  if (isNew && transcriptOf === NEXT_RECORDING) return { transcript, transcriptOf: idOf(recording) };
  return { transcript: "", earlierWords: transcript };
}

export function chosenVoice() {
  const { fields, recording, voices } = state;
  const isUsable = fields.voice === OWN_RECORDING ? recording : fields.voice;
  return isUsable ? fields.voice : (voices?.[0]?.id ?? "default");
}

export function shownSpeech() {
  return state.incoming?.speech.samples ? state.incoming.speech : (state.partial ?? state.whole);
}
