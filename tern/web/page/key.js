// Gets the server's key, from the link or by asking. The server answers it with a cookie, so the page keeps nothing.

import * as api from "./api.js";
import { $ } from "./dom.js";

export const keyInLink = () => new URLSearchParams(location.hash.slice(1)).get("key");

async function signIn(key, refusal) {
  await api.signIn(key).catch((failure) => {
    throw failure.status === 401 ? new Error(refusal) : failure;
  });
  await api.info().catch((failure) => {
    throw failure.status === 401 ? new Error("The key is right, but this browser did not keep the cookie. Allow it for this site.") : failure;
  });
}

// Takes the key out of the address, so that a copied link or a bookmark does not hold it.
export async function useKeyInLink(then) {
  const key = keyInLink();
  history.replaceState(history.state, "", location.pathname + location.search);
  try {
    await signIn(key, "The key in this link no longer works. The server prints a new link at each start.");
  } catch (error) {
    const isOptional = await api.info().then(() => true, () => false);
    askForKey(then, isOptional);
    $("key-problem").textContent = error.message;
    return;
  }
  unlock(then);
}

export function askForKey(then, isOptional = false) {
  $("viewer").close();
  document.body.classList.add("locked");
  $("key-reason").textContent = isOptional ? "The key shows private fields" : "This search needs a key";
  $("no-key").hidden = !isOptional;
  $("no-key").onclick = () => unlock(then);
  $("key").focus();
  $("unlock").onsubmit = async (event) => {
    event.preventDefault();
    $("key-problem").textContent = "";
    try {
      await signIn($("key").value.trim(), "That is not the key.");
    } catch (error) {
      $("key-problem").textContent = error.message;
      return $("key").select();
    }
    unlock(then);
  };
}

// Loads the page anew without its search, which may filter by private fields.
export async function forgetKey() {
  await api.signOut();
  location.assign(location.pathname);
}

function unlock(then) {
  $("key").value = $("key-problem").textContent = "";
  document.body.classList.remove("locked");
  $("text").focus();
  then();
}
