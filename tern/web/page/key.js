// Asks for the server's key. The server answers it with a cookie, so the page keeps nothing.

import * as api from "./api.js";
import { $ } from "./dom.js";

async function signIn(key) {
  await api.signIn(key).catch((failure) => {
    throw failure.status === 401 ? new Error("That is not the key.") : failure;
  });
  await api.info().catch((failure) => {
    throw failure.status === 401 ? new Error("The key is right, but this browser did not keep the cookie. Allow it for this site.") : failure;
  });
}

export function askForKey(then) {
  document.body.classList.add("locked");
  $("key").focus();
  $("unlock").onsubmit = async (event) => {
    event.preventDefault();
    $("key-problem").textContent = "";
    try {
      await signIn($("key").value.trim());
    } catch (error) {
      $("key-problem").textContent = error.message;
      return $("key").select();
    }
    $("key").value = "";
    document.body.classList.remove("locked");
    $("text").focus();
    then();
  };
}
