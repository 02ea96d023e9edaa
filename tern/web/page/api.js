// Calls the server. A failure is an Error whose message can be shown as it is.

const url = (route, parameters) => `api/${route}?${new URLSearchParams(parameters)}`;

async function call(route, parameters, options) {
  const response = await fetch(url(route, parameters), options).catch(() => {
    throw new Error("The server does not answer. Is tern serve still running?");
  });
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  throw new Error(answer?.detail ?? `The server answered with status ${response.status}.`);
}

export const info = (signal) => call("info", {}, { signal });
export const searchByText = (parameters, signal) => call("search", parameters, { signal });
export const similar = (parameters, signal) => call("similar", parameters, { signal });
export const photoUrl = (id, size) => url("photo", { id, size });

export function searchByPhoto(file, parameters, signal) {
  const body = new FormData();
  body.append("photo", file);
  return call("search", parameters, { method: "POST", body, signal });
}
