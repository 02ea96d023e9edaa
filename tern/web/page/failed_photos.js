// Loads again the photos that failed. An <img> does not tell why it did, so the server is asked whether it answers.

import * as api from "./api.js";

const FIRST_PAUSE = 500; // milliseconds
const PAUSE_WHILE_DOWN = 3000;

const failed = new Set();
const failedBefore = new WeakSet();
let pause = FIRST_PAUSE;
let timer = null;
let onKeyNeeded;

export const whenPhotosNeedKey = (action) => (onKeyNeeded = action);

// Without `reloads`, this only finds out whether the key has expired.
export function noteFailure(photo, reloads) {
  if (reloads) failed.add(photo);
  if (!failedBefore.has(photo)) {
    failedBefore.add(photo);
    clearTimeout(timer);
    timer = null;
    pause = FIRST_PAUSE;
  }
  timer ??= setTimeout(retry, pause);
}

// For a moment at which a retry is likely to succeed.
export function retrySoon() {
  clearTimeout(timer);
  pause = FIRST_PAUSE;
  timer = failed.size ? setTimeout(retry) : null;
}

async function retry() {
  const failure = await api.info().then(() => null, (error) => error);
  timer = null;
  for (const photo of failed) if (!photo.isConnected) failed.delete(photo);
  if (failure?.status === 401) return onKeyNeeded();
  if (failure) {
    if (failed.size) timer = setTimeout(retry, PAUSE_WHILE_DOWN);
    return;
  }
  pause *= 2; // a photo that is gone for good is asked for ever more seldom
  for (const photo of failed) photo.setAttribute("src", photo.src);
  failed.clear();
}

addEventListener("online", retrySoon);
addEventListener("focus", retrySoon);
