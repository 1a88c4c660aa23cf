// What the gateway serves, and what its repository holds.

import { call } from "./api.js";
import { h, moment } from "./dom.js";

/** With `releases`, newest first. */
export async function look(customer, signal) {
  const [gateway, listing] = await Promise.all([call("console/overview", { user_id: customer }, signal), call("v1/releases", null, signal)]);
  const served = Object.entries(gateway.variants);
  const created = new Map(listing.releases.map((each) => [each.release, each.created]));
  const names = [...new Set([...created.keys(), ...served.map(([, name]) => name)])].sort((a, b) => b - a);
  const release = (name) => ({
    name,
    exported: created.has(name) && moment(created.get(name)),
    roles: served.filter(([, its]) => its === name).map(([variant]) => variant),
    standing: gateway.refused.includes(name) ? "refused by the gate" : Number(name) > Number(gateway.live) ? "newer, not live" : "older",
    is_refused: gateway.refused.includes(name),
  });
  return { ...gateway, listing, releases: new Map(names.map((name) => [name, release(name)])) };
}

export function badges({ roles, standing, is_refused }) {
  if (!roles.length) return h(is_refused ? "span.badge.refused" : "span.badge", standing);
  return roles.map((role) => h(`bdi.badge.${role === "live" ? "is-live" : "variant"}`, role));
}
