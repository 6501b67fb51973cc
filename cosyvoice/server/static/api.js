// The server's routes, and each way that they fail as a Trouble. Paths are relative, so a prefix works too.

import { chosenVoice, state } from "./state.js";
import { Trouble } from "./words.js";

const QUIET_MS = 4000;
const HEALTH_MS = 10000;
const VOICES = "v1/audio/voices";
const PLACES = {
  input: "text",
  instructions: "instruction",
  ref_text: "transcript",
  voice: "voice",
  ref_audio: "recording",
  audio_sample: "recording",
};
// The server's messages are in English and written for programmers, so each cause has the page's own words.
const WORDS_BY_CODE = {
  audio_unreadable: "badRecording",
  audio_silent: "silentRecording",
  audio_too_short: "shortRecording",
  audio_too_long: "longRecording",
  voice_name_invalid: "badName",
  voice_not_found: "voiceGone",
  voice_exists: "nameTaken",
  local_only: "localOnly",
  origin_refused: "originRefused",
};
const WORDS_BY_PLACE = { recording: "badRecording", transcript: "badTranscript", voice: "badVoice" };

function refusal(status, { message = "", param, code } = {}) {
  const place = PLACES[param];
  if (status === 401) return new Trouble(state.key ? "keyWrong" : "keyNeeded", { place: "key" });
  if (status === 429) return new Trouble("busy");
  if (status >= 500) return new Trouble(code ? "failed" : "gone"); // without a code, it is a proxy that answers
  if (code === "text_too_long") return new Trouble("tooLong", { values: message.match(/\d+/g).slice(-1), place });
  if (status === 413) return new Trouble("largeRecording", { place: "recording" });
  const key = WORDS_BY_CODE[code] ?? WORDS_BY_PLACE[place];
  const name = code === "voice_exists" ? state.fields.name.trim() : chosenVoice();
  return new Trouble(key ?? "refused", { values: [key ? name : message || status], place });
}

// A slow server may take minutes, so a long wait is given up only if its health check goes unanswered too.
async function unlessFrozen(promise, request) {
  let isWaiting = true;
  const check = async () => {
    const answered = await fetch("health", { cache: "no-store", signal: AbortSignal.timeout(HEALTH_MS) }).then(
      () => true,
      (error) => error.name !== "TimeoutError", // one that drains takes no connections, but finishes its streams
    );
    if (isWaiting && answered) timer = setTimeout(check, QUIET_MS);
    else if (isWaiting) request.abort(new Trouble("frozen"));
  };
  let timer = setTimeout(check, QUIET_MS);
  try {
    return await promise;
  } finally {
    isWaiting = false;
    clearTimeout(timer);
  }
}

function awaited(promise, request, troubleIfBroken) {
  return unlessFrozen(promise, request).catch(() => {
    throw request.signal.aborted ? request.signal.reason : new Trouble(troubleIfBroken);
  });
}

async function call(path, { headers = {}, ...options } = {}, request = new AbortController()) {
  if (state.key) headers.Authorization = `Bearer ${state.key}`;
  const response = await awaited(fetch(path, { headers, signal: request.signal, ...options }), request, "gone");
  if (response.ok) return response;
  throw refusal(response.status, (await response.json().catch(() => null))?.error);
}

// On a route that always needs it, which the listing of voices may not.
export async function checkKey() {
  await call("v1/models");
}

export async function listVoices() {
  return (await (await call(VOICES, { cache: "no-store" })).json()).voices;
}

// The words that the model is limited to; none, for any but the demo.
export async function vocabulary() {
  return (await (await call("static/vocabulary.txt")).text()).match(/\S+/g) ?? [];
}

export async function saveVoice(name, recording, transcript) {
  const body = new FormData();
  body.append("name", name);
  body.append("audio_sample", recording, "recording");
  body.append("ref_text", transcript);
  await call(VOICES, { method: "POST", body });
}

export async function deleteVoice(name) {
  await call(`${VOICES}/${encodeURIComponent(name)}`, { method: "DELETE" });
}

// Yields 16-bit samples as they arrive, and returns the segments. Only events tell how each of those ended.
export async function* speak(fields, request = new AbortController()) {
  const body = JSON.stringify({ ...fields, response_format: "pcm", stream_format: "sse" });
  const headers = { "Content-Type": "application/json" };
  const response = await call("v1/audio/speech", { method: "POST", headers, body }, request);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let segments = null;
  for (let read; !(read = await awaited(reader.read(), request, "cut")).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events.map((one) => JSON.parse(one.slice("data: ".length)))) {
      if (event.audio) yield new Int16Array(Uint8Array.from(atob(event.audio), (byte) => byte.charCodeAt(0)).buffer);
      segments ??= event.segments;
    }
  }
  if (!segments) throw new Trouble("cut");
  return segments;
}

// Has the server clone a recording and say nothing: it reads more formats than a browser does, and has rules of its own.
export async function checkRecording(recording) {
  await speak({ input: ".", ref_audio: await dataUrl(recording) }).next();
}

export function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Trouble("unreadable", { place: "recording" }));
    reader.readAsDataURL(blob);
  });
}
