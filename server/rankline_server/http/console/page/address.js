// The view lives in the URL's fragment. It survives a reload and Back, and no proxy logs it.

export const current = () => new URLSearchParams(location.hash.slice(1));

/** A list repeats its name, and null leaves it out. */
export function addressOf(fields, start = "") {
  const all = new URLSearchParams(start);
  for (const [name, value] of Object.entries(fields)) {
    all.delete(name);
    for (const each of [value ?? []].flat()) all.append(name, each);
  }
  return `#${all}`;
}

/** Changes some fields of the view, and draws it again even if none differs. */
export function go(fields) {
  const address = addressOf(fields, current());
  if (address !== location.hash) history.pushState(null, "", address);
  dispatchEvent(new Event("hashchange"));
}
