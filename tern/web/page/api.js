// Calls the server. A failure is a `Failure`, whose message can be shown as it is.

export const PATIENCE = 30; // seconds
const PATIENCE_WITH_UPLOADS = 120;

export class Failure extends Error {
  // The status is 0 where there was no answer.
  constructor(message, status) {
    super(message);
    this.status = status;
  }

  get mayPass() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

// Leaves out what is unset, and repeats a name for each value of a list.
export const queryString = (parameters) =>
  String(new URLSearchParams(Object.entries(parameters).flatMap(([name, value]) => [value || []].flat().map((one) => [name, one]))));

const url = (route, parameters) => `api/${route}?${queryString(parameters)}`;

async function call(route, parameters, { signal, read = "json", ...options }) {
  const seconds = options.body ? PATIENCE_WITH_UPLOADS : PATIENCE;
  const late = new AbortController();
  const timer = setTimeout(() => late.abort(), 1000 * seconds);
  try {
    const response = await fetch(url(route, parameters), { ...options, signal: AbortSignal.any([late.signal, signal ?? []].flat()) });
    if (response.ok) return await response[read]();
    const detail = (await response.json().catch(() => null))?.detail;
    throw new Failure(typeof detail === "string" ? detail : `The server could not answer (status ${response.status}).`, response.status);
  } catch (error) {
    if (error instanceof Failure) throw error;
    if (late.signal.aborted) throw new Failure(`The server did not answer in ${seconds} seconds.`, 0);
    throw new Failure("The server does not answer. Is tern serve still running?", 0);
  } finally {
    clearTimeout(timer);
  }
}

function sending(file) {
  const body = new FormData();
  body.append("photo", file);
  return { method: "POST", body };
}

export const info = (signal) => call("info", {}, { signal });
export const image = (id, signal) => call("image", { id }, { signal });
export const searchByText = (parameters, signal) => call("search", parameters, { signal });
export const similar = (parameters, signal) => call("similar", parameters, { signal });
export const searchByPhoto = (file, parameters, signal) => call("search", parameters, { ...sending(file), signal });
export const preview = (file) => call("preview", {}, { ...sending(file), read: "blob" });
export const photoUrl = (id, size) => url("photo", { id, size });
export const originalUrl = (id) => url("original", { id });

export const signOut = () => call("session", {}, { method: "DELETE", read: "text" });

export function signIn(key) {
  const bytes = String.fromCharCode(...new TextEncoder().encode(key)); // a header holds bytes
  return call("session", {}, { method: "POST", headers: { Authorization: `Bearer ${bytes}` }, read: "text" });
}
