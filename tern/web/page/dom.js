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
