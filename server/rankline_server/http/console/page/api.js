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

export async function call(path, body, signal) {
  const headers = key ? { "X-API-Key": key } : {};
  const request = body ? { method: "POST", body: JSON.stringify(body) } : {};
  let reply;
  try {
    reply = await fetch(path, { ...request, headers, signal, cache: "no-store", redirect: "error" });
  } catch {
    throw new Problem(0, "The gateway cannot be reached.");
  }
  const content = await reply.json().catch(() => null);
  if (reply.ok && content) return content;
  const detail = content?.detail ?? `The reply is not the gateway's (status ${reply.status}).`;
  throw new Problem(reply.status, String(detail));
}

/** Makes a function that gives a fresh signal and aborts the one before, so the last choice wins. */
export function turns() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return controller.signal;
  };
}
