// Recording from the microphone.

import { Trouble } from "./words.js";

export const MAX_SECONDS = 29; // the server takes 30

// Resolves once recording has begun, to `stop()` and a promise of the recording.
export async function startRecording() {
  if (!navigator.mediaDevices) throw new Trouble("microphoneInsecure");
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    throw new Trouble(error.name === "NotAllowedError" ? "microphoneRefused" : "microphoneMissing");
  });
  const recorder = new MediaRecorder(microphone);
  const parts = [];
  const stop = () => recorder.stop();
  const limit = setTimeout(stop, 1000 * MAX_SECONDS);
  recorder.ondataavailable = (event) => parts.push(event.data);
  const finished = new Promise((resolve) => {
    recorder.onstop = () => {
      clearTimeout(limit);
      microphone.getTracks().forEach((track) => track.stop());
      resolve(new Blob(parts, { type: parts[0]?.type }));
    };
  });
  recorder.start();
  return { stop, finished, began: performance.now() };
}
