// Builds elements. Strings become text nodes, so nothing that a user or an index says is read as markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Shows a failure in `place`, with a button where trying again may help. Without a failure, it empties the place.
export function report(place, failure, retry) {
  if (!failure) return place.replaceChildren();
  place.replaceChildren(element("span", {}, failure.message));
  if (failure.mayPass) place.append(element("button", { type: "button", onclick: retry }, "Try again"));
  place.scrollIntoView({ block: "nearest" });
}

// A field's `change` comes when the mouse goes down elsewhere. If the page moved then, the click would miss its target.
// A tap also sends these mouse events, and moves the focus with them.
let isPressing = false;
const waiting = [];

export function afterClick(action) {
  if (isPressing) waiting.push(action);
  else action();
}

function release() {
  isPressing = false;
  for (const action of waiting.splice(0)) setTimeout(action); // the click follows in the same task
}

// A press on an input or a list may open a menu, which swallows the release.
addEventListener("mousedown", ({ button, target }) => (isPressing = button === 0 && !target.closest("#fields")), true);
for (const end of ["mouseup", "dragend", "contextmenu"]) addEventListener(end, release, true);
