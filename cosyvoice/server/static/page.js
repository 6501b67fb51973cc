// What each control does to the state.

import * as api from "./api.js";
import { startRecording } from "./recorder.js";
import { Player, Speech } from "./speech.js";
import { OWN_RECORDING, change, chosenVoice, shownSpeech, start, state, typedWords, wordsFor } from "./state.js";
import { draw, element, label, render } from "./view.js";
import { Trouble, say } from "./words.js";

const RETRY_MS = 3000;
const TICK_MS = 250;
const MOST_FILE_BYTES = 200 << 20; // past this, even asking the server would exhaust the tab's memory
// Clients that name no voice get the first; those written for OpenAI name one of the others.
const SHARED_NAMES = "default alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split(" ");
const OUTAGES = ["gone", "frozen"];

let listings = 0;
let retry = null;

// An answer to what the user has just done is scrolled into view.
const answer = (key, ...values) => ({ text: say(key, ...values), isAnswer: true });

function report(error, place) {
  if (error.name === "AbortError") return;
  const trouble = error instanceof Trouble ? error : new Trouble("broken", { values: [error.message] });
  const note = { text: trouble.message, key: trouble.key, isError: true, isAnswer: place !== "listing" };
  const notes = { [trouble.place ?? place]: note };
  if (trouble.place === "key" && place !== "key") notes[place] = { text: say("keyFirst"), key: "keyFirst", isError: true };
  change({ notes, asksForKey: state.asksForKey || trouble.place === "key" });
  if (OUTAGES.includes(trouble.key)) refreshSoon();
}

// The changes that put `note` in place of each that says one of `keys`.
function replacing(keys, note) {
  const places = Object.keys(state.notes).filter((place) => keys.includes(state.notes[place]?.key));
  return Object.fromEntries(places.map((place) => [place, note]));
}

// A handler whose failure is told at `place`, unless its cause lies elsewhere.
function action(place, act) {
  return async (event) => {
    event.preventDefault();
    change({ notes: { [place]: null } });
    try {
      await act(event);
    } catch (error) {
      report(error, place);
    }
  };
}

async function whileBusy(busy, work) {
  change({ busy });
  try {
    return await work();
  } finally {
    change({ busy: null });
  }
}

function refreshSoon() {
  clearTimeout(retry);
  retry = setTimeout(refreshVoices, RETRY_MS);
}

// This is also how the page finds out that the server is back, perhaps with another model.
async function refreshVoices() {
  const mine = ++listings;
  clearTimeout(retry);
  try {
    const vocabulary = new Set(await api.vocabulary());
    const voices = await api.listVoices();
    if (mine !== listings) return;
    const over = { ...replacing(OUTAGES, { text: say("back") }), ...replacing(["voiceGone"], null), listing: null };
    change({ voices, vocabulary, notes: over });
  } catch (error) {
    if (mine !== listings || (error.place === "key" && state.asksForKey)) return;
    report(error, "listing");
    if (error.place !== "key") refreshSoon();
    return;
  }
  if (state.unchecked && state.busy) refreshSoon();
  else if (state.unchecked) await checkRecording().catch((error) => report(error, "recording"));
}

async function useKey() {
  const key = element("key").value.trim();
  const wrong = key.match(/[^!-~]/u);
  if (wrong) throw new Trouble("keyCharacter", { values: wrong });
  change({ key });
  await api.checkKey();
  change({ asksForKey: false, notes: replacing(["keyFirst"], null) });
  await refreshVoices();
}

function startPlayback() {
  silence();
  const player = new Player();
  change({ player });
  requestAnimationFrame(function follow() {
    if (state.player !== player) return;
    if (!state.incoming && !player.secondsLeft) return stopPlayback();
    draw();
    requestAnimationFrame(follow);
  });
  return player;
}

function stopPlayback() {
  state.incoming?.request.abort();
  if (state.incoming) settle(state.incoming);
  state.player?.close();
  change({ player: null });
}

function silence() {
  stopPlayback();
  element("preview").pause();
}

// Speech that is cut short takes no place from the last whole one.
function settle(incoming) {
  if (state.incoming !== incoming) return;
  const { speech } = incoming;
  const kept = speech.madeInMs === null || speech.isOverLimit ? { partial: speech } : { whole: speech, partial: null };
  change({ incoming: null, notes: { speak: null }, ...(speech.samples ? kept : {}) });
}

async function requestFields(seed) {
  const { text, instruction, speed, transcript } = state.fields;
  const fields = { input: text, instructions: instruction, speed: Number(speed), seed };
  if (chosenVoice() !== OWN_RECORDING) return { ...fields, voice: chosenVoice() };
  return { ...fields, ref_audio: await api.dataUrl(state.recording), ref_text: transcript };
}

async function speak() {
  const player = startPlayback();
  const speech = new Speech();
  const incoming = { speech, request: new AbortController() };
  speech.seed = state.fields.seed === "" ? Math.floor(Math.random() * 1e6) : Number(state.fields.seed);
  change({ incoming, notes: { text: null, voice: null, instruction: null, speak: { text: say("making") } } });
  try {
    const fields = await requestFields(speech.seed);
    const began = performance.now();
    const pieces = api.speak(fields, incoming.request);
    let next;
    while (!(next = await pieces.next()).done) {
      if (state.incoming !== incoming) return;
      speech.firstAudioMs ??= performance.now() - began;
      speech.add(next.value);
      player.play(next.value);
      change();
    }
    speech.isOverLimit = next.value.some((segment) => segment.finish_reason === "length");
    speech.madeInMs = performance.now() - began;
  } catch (error) {
    if (error.key === "voiceGone") await refreshVoices();
    throw error;
  } finally {
    settle(incoming);
  }
  if (!speech.samples) throw new Trouble("nothingToSay", { place: "text" });
}

function replay() {
  const player = startPlayback();
  shownSpeech().pieces.forEach((piece) => player.play(piece));
}

// A recording takes the place of the earlier one only once the server has accepted it.
async function useRecording(sound, name, type) {
  change({ unchecked: new File([sound], name, { type }), notes: { recording: answer("checking") } });
  await whileBusy("checking", checkRecording);
}

async function checkRecording() {
  const recording = state.unchecked;
  const error = await api.checkRecording(recording).catch((error) => error);
  if (state.unchecked !== recording) return;
  if (!error) {
    const fields = { ...wordsFor(recording, { isNew: true }), voice: OWN_RECORDING };
    const notes = { recording: null, transcript: null, voice: null, save: null };
    change({ recording, unchecked: null, fields, notes });
  } else if (error.place === "recording") {
    change({ unchecked: null, fields: wordsFor(state.recording) });
    throw error;
  } else {
    change({ notes: { recording: null } });
    report(error, "listing");
    if (error.place !== "key") refreshSoon();
  }
}

async function useFile({ target }) {
  const [file] = target.files;
  target.value = ""; // or choosing the same name again would go unnoticed
  if (!file) return;
  if (file.size > MOST_FILE_BYTES) throw new Trouble("largeRecording");
  // A copy, because a File can no longer be read once it has changed on disk.
  const bytes = await whileBusy("checking", () => file.arrayBuffer()).catch(() => {
    throw new Trouble("unreadable");
  });
  await useRecording(bytes, file.name, file.type);
}

async function record() {
  if (state.microphone) return state.microphone.stop();
  silence();
  const microphone = await whileBusy("opening", startRecording);
  const ticking = setInterval(change, TICK_MS);
  change({ microphone });
  const recording = await whileBusy("recording", () => microphone.finished);
  clearInterval(ticking);
  change({ microphone: null });
  await useRecording(recording, say("ownRecording"), recording.type);
}

function discardRecording() {
  element("preview").pause();
  const fields = { transcript: "", earlierWords: "" };
  change({ recording: null, unchecked: null, fields, notes: { recording: null, transcript: null } });
}

async function saveVoice() {
  const name = state.fields.name.trim().normalize();
  if (SHARED_NAMES.includes(name.toLowerCase()) && !confirm(say("askShared", name))) return;
  await whileBusy("saving", async () => {
    change({ notes: { save: answer("saving") } });
    try {
      await api.saveVoice(name, state.recording, state.fields.transcript);
    } finally {
      change({ notes: { save: null } });
    }
    await refreshVoices();
  });
  // The name is cleared, so that a second click which comes late saves nothing twice.
  change({ fields: { voice: name, name: "" }, notes: { save: answer("saved", name), voice: null } });
}

async function deleteVoice() {
  const name = chosenVoice();
  if (!confirm(say("askDelete", name))) return;
  try {
    await api.deleteVoice(name);
    change({ fields: { voice: "" }, notes: { voice: answer("deleted", name), save: null } });
  } finally {
    await refreshVoices();
  }
}

label();
start(render);
for (const id of Object.keys(state.fields)) {
  element(id)?.addEventListener("input", ({ target }) => {
    const fields = id === "transcript" ? typedWords(target.value) : { [id]: target.value };
    change({ fields, notes: { [id === "name" ? "save" : id]: null } });
  });
}
// This also stops Enter in a form's field, which clicks its button.
function ignoreIfDisabled(event) {
  if (event.target.ariaDisabled !== "true") return;
  event.preventDefault();
  event.stopPropagation();
}
document.addEventListener("click", ignoreIfDisabled, { capture: true });
element("key-form").onsubmit = action("key", useKey);
element("speech-form").onsubmit = action("speak", speak);
element("voice-form").onsubmit = action("save", saveVoice);
element("delete").onclick = action("voice", deleteVoice);
element("record").onclick = action("recording", record);
element("upload").onchange = action("recording", useFile);
element("choose").onclick = () => element("upload").click();
element("discard").onclick = discardRecording;
element("restore").onclick = () => change({ fields: typedWords(state.fields.earlierWords) });
element("replay").onclick = replay;
element("stop").onclick = element("preview").onplay = stopPlayback;
element("previous").onclick = () => {
  stopPlayback();
  change({ partial: null });
};
element("voice").onfocus = window.onfocus = refreshVoices;
window.onresize = draw;
refreshVoices();
