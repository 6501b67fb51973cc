// Makes the document show the state. Whatever comes from the server is set as text, never as HTML.

import { MAX_SECONDS } from "./recorder.js";
import { Speech } from "./speech.js";
import { OWN_RECORDING, chosenVoice, shownSpeech, state } from "./state.js";
import { LANGUAGE, say } from "./words.js";

const MOST_UNKNOWN_WORDS = 8;
const linked = new Map(); // an element, and what its blob URL was made from
const announced = new WeakSet();
let listedVoices = "";

export const element = (id) => document.getElementById(id);

export function label() {
  document.documentElement.lang = LANGUAGE;
  for (const one of document.querySelectorAll("[data-say]")) one.textContent = say(one.dataset.say);
  for (const one of document.querySelectorAll("[data-hint]")) one.placeholder = say(one.dataset.hint);
  for (const one of document.querySelectorAll("[data-label]")) one.ariaLabel = say(one.dataset.label);
}

export function render() {
  const focused = document.activeElement;
  for (const [id, value] of Object.entries(state.fields)) {
    if (id !== "voice" && element(id) && element(id).value !== value) element(id).value = value;
  }
  element("key-form").hidden = !state.asksForKey;
  renderVoices();
  renderSpeech();
  renderRecording();
  renderNotes();
  element(focused?.closest("[data-next][hidden]")?.dataset.next)?.focus();
}

export function draw() {
  (shownSpeech() ?? new Speech()).draw(element("waveform"), state.player?.playedSeconds ?? Infinity);
}

// Writing the same text again would have a screen reader repeat it.
function write(id, text) {
  if (element(id).textContent !== text) element(id).textContent = text;
}

// A button with `disabled` would lose the focus, and a keyboard could not press it again to stop what it began.
function disable(id, isDisabled) {
  element(id).ariaDisabled = Boolean(isDisabled);
}

function link(target, attribute, source, toBlob) {
  if (linked.get(target) === source) return;
  linked.set(target, source);
  URL.revokeObjectURL(target[attribute]);
  if (source) target[attribute] = URL.createObjectURL(toBlob(source));
  else target.removeAttribute(attribute);
}

function renderVoices() {
  const [voices, chosen] = [state.voices ?? [], chosenVoice()];
  const options = voices.map(({ id, built_in }) => [built_in ? say("builtIn", id) : id, id]);
  if (state.recording) options.push([say("ownRecording"), OWN_RECORDING]);
  if (!options.some(([, id]) => id === chosen)) options.push([chosen, chosen]);
  if (listedVoices !== (listedVoices = JSON.stringify(options))) { // replacing them closes an open menu
    element("voice").replaceChildren(...options.map((option) => new Option(...option)));
  }
  element("voice").value = chosen;
  disable("delete", !voices.some(({ id, built_in }) => id === chosen && !built_in));
}

function renderSpeech() {
  const speech = shownSpeech();
  const offered = state.incoming ? null : speech;
  const seconds = (value) => `${value.toFixed(1)} s`;
  write("first-audio", speech ? `${Math.round(speech.firstAudioMs)} ms` : "–");
  write("length", speech ? seconds(speech.seconds) : "–");
  write("made-in", speech?.madeInMs ? seconds(speech.madeInMs / 1000) : "–");
  write("seed-used", `${speech?.seed ?? "–"}`);
  const mustBeQuiet = Boolean(state.busy) && state.busy !== "saving";
  disable("speak", mustBeQuiet);
  disable("stop", !state.player);
  disable("replay", mustBeQuiet || !offered);
  element("previous").hidden = !(offered && state.partial && state.whole);
  element("download").download = state.partial ? "speech-incomplete.wav" : "speech.wav";
  link(element("download"), "href", offered, (one) => one.wav());
  draw();
}

function renderRecording() {
  const { busy, microphone, recording } = state;
  write("record", say(busy === "recording" ? "stopRecording" : "record"));
  write("timer", microphone ? say("timer", Math.floor((performance.now() - microphone.began) / 1000), MAX_SECONDS) : "");
  write("save", say(busy === "saving" ? "saving" : "save"));
  disable("record", busy && busy !== "recording");
  disable("choose", busy);
  disable("discard", busy);
  disable("save", busy || !recording || state.unchecked);
  element("recording-details").hidden = !recording || busy === "recording";
  element("restore").hidden = !offersEarlierWords();
  link(element("preview"), "src", recording, (blob) => blob);
}

const offersEarlierWords = () => state.recording && state.fields.earlierWords && !state.fields.transcript;

// Notes that hold for as long as their cause does.
function standingNotes() {
  const { voices, vocabulary, partial, incoming, recording, unchecked } = state;
  const chosen = chosenVoice();
  const isGone = voices && chosen !== OWN_RECORDING && chosen !== "default" && !voices.some(({ id }) => id === chosen);
  const text = state.fields.text.toLowerCase().replace(/<\/?[a-z][^<>]*>/g, " "); // tags are not spoken
  const words = vocabulary?.size ? (text.match(/\p{L}+(?:'\p{L}+)?/gu) ?? []) : [];
  const unknown = [...new Set(words)].filter((word) => !vocabulary.has(word)).slice(0, MOST_UNKNOWN_WORDS);
  const ready = chosen === OWN_RECORDING ? { text: say("ready", recording.name ?? say("ownRecording")) } : null;
  return {
    text: unknown.length ? { text: say("unknownWords", unknown.join(", ")) } : null,
    voice: isGone ? { text: say("voiceGone", chosen), isError: true } : null,
    result: partial && !incoming ? { text: say(partial.isOverLimit ? "overLimit" : "incomplete"), isError: true } : null,
    recording: unchecked ? { text: say("unchecked", unchecked.name), isError: true } : ready,
    transcript: offersEarlierWords() ? { text: say("earlierWords", state.fields.earlierWords) } : null,
  };
}

function renderNotes() {
  const standing = standingNotes();
  for (const target of document.querySelectorAll(".note")) {
    const place = target.id.replace("-note", "");
    const told = state.notes[place] ?? (place === "voice" ? state.notes.listing : null);
    const note = told ?? standing[place];
    write(target.id, note?.text ?? "");
    target.classList.toggle("error", Boolean(note?.isError));
    if (told?.isAnswer && !announced.has(told)) {
      announced.add(told);
      target.scrollIntoView({ block: "nearest" });
    }
  }
}
