// Calls the gateway. Every path is relative, so the page works behind a path prefix.

// It lives here alone: never in a URL, a cookie or the browser's storage.
let key = "";

export const hasKey = () => key !== "";

export function setKey(given) {
  key = given;
}

export class Problem extends Error {
  /** `status` is 0 if no reply came. */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** `options` may have a `method`, another `key`, and the `seconds` to wait. */
export async function call(path, body, signal, options = {}) {
  const { method = body ? "POST" : "GET", key: sent = key, seconds = 15 } = options;
  const request = { method, body: body && JSON.stringify(body), headers: sent ? { "X-API-Key": sent } : {} };
  const patience = new AbortController();
  const timer = setTimeout(() => patience.abort(), 1000 * seconds);
  let reply, content;
  try {
    const either = AbortSignal.any([patience.signal, signal].filter(Boolean));
    reply = await fetch(path, { ...request, signal: either, cache: "no-store", redirect: "error" });
    content = await reply.json().catch(() => either.throwIfAborted());
  } catch {
    throw new Problem(0, patience.signal.aborted ? `The gateway did not answer in ${seconds} s.` : "The gateway cannot be reached.");
  } finally {
    clearTimeout(timer);
  }
  if (reply.ok && content) return content;
  const problem = new Problem(reply.status, String(content?.detail ?? `The reply is not the gateway's (status ${reply.status}).`));
  if (reply.status === 401 && sent === key) dispatchEvent(new CustomEvent("key-refused", { detail: problem }));
  throw problem;
}

/** The reply, or else the problem. */
export const attempt = (...given) => call(...given).catch((problem) => problem);

/** Makes a function that gives a fresh signal and aborts the one before, so the last choice wins. */
export function turns() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return controller.signal;
  };
}
