// What is live, how the traffic fares, what is trending, and the last retrain's verdict.

import { attempt } from "./api.js";
import { card, failure, fill, h, itemName, moment, notice, percent, table } from "./dom.js";
import { badges } from "./releases.js";
import { verdictView } from "./verdict.js";

const REFRESH_MS = 5000;
const MOST_SAMPLES = 61;
const DEGRADED = {
  model: "The models do not answer, so popular items stand in for them.",
  events: "The store cannot be read, so posted events are missing from lists.",
  writes: "The store refuses writes.",
};

export function overviewView() {
  const element = h("div.panels.two", { id: "overview" });
  const samples = [];

  async function show({ gateway, signal, again }) {
    const [status, health] = await Promise.all([attempt("console/status", {}, signal), attempt("health/ready", null, signal)]);
    if (signal.aborted) return;
    const timer = setTimeout(again, REFRESH_MS);
    signal.addEventListener("abort", () => clearTimeout(timer));
    if (status instanceof Error) return fill(element, failure(status, again));
    samples.splice(0, samples.push(status) - MOST_SAMPLES);
    const warnings = alarms(gateway.listing, health);
    fill(
      element,
      warnings.length > 0 && h("div.whole.stack", warnings.map((text) => notice("error", text))),
      h("div.whole", trafficCard(gateway, samples)),
      h("div.stack", verdictCard(gateway, status.verdict), releasesCard(gateway)),
      status.trending && card("Trending", "By recent visitors", table("Trending", ["#", "Item"], status.trending.map((item, at) => ({ "data-item": item.id, cells: [at + 1, itemName(item)] })))),
    );
  }

  return { element, show };
}

function alarms({ refused, remote, held }, health) {
  return [
    health instanceof Error ? health.message : (health.degraded ?? []).map((name) => DEGRADED[name]),
    Object.entries(refused).map(([name, reason]) => `This server could not load ${name === "live.json" ? name : `release ${name}`}. ${reason}`),
    remote?.error && `The object store was last matched ${Math.round(remote.stale_seconds)} s ago. ${remote.error}`,
    held && "A rollback has pinned the live release, so new exports are not served.",
  ].flat().filter(Boolean);
}

const total = (sample, name) => Object.values(sample.routes).reduce((sum, route) => sum + route[name], 0);

/** In milliseconds, from a histogram's running counts. It is even within a bucket. */
function quantile(seconds, share) {
  const buckets = Object.entries(seconds).map(([bound, count]) => [bound === "+Inf" ? Infinity : 1000 * bound, count]).sort((a, b) => a[0] - b[0]);
  const wanted = share * (buckets.at(-1)?.[1] ?? 0);
  if (!wanted) return "–";
  const at = buckets.findIndex(([, count]) => count >= wanted);
  const [[low, below], [high, count]] = [buckets[at - 1] ?? [0, 0], buckets[at]];
  if (high === Infinity) return `over ${low} ms`;
  return `${(low + ((high - low) * (wanted - below)) / (count - below)).toFixed(high > 25 ? 0 : 1)} ms`;
}

function trafficCard(gateway, samples) {
  const now = samples.at(-1);
  const rates = samples.slice(1).map((sample, at) => Math.max(total(sample, "requests") - total(samples[at], "requests"), 0) / (sample.time - samples[at].time));
  const main = gateway.kind === "recommender" ? "/v1/recommend" : "/v1/score";
  const seconds = now.routes[main]?.seconds ?? {};
  const number = (count) => Math.round(count).toLocaleString("en");
  const figure = (id, name, value, hint, isAlarm) => h("div", { id }, h("dt", name), h(isAlarm ? "dd.alarm" : "dd", value, h("span.hint", hint)));
  const bar = (rate) => {
    const element = h("span");
    element.style.height = percent(rate / Math.max(...rates, 1));
    return element;
  };
  const row = ([route, { requests, refused, failed, seconds }]) => ({ cells: [route, ...[requests, refused, failed].map(number), quantile(seconds, 0.5), quantile(seconds, 0.99)] });
  const routes = Object.entries(now.routes).sort((a, b) => b[1].requests - a[1].requests);
  return card(
    "This server",
    `Engine: ${now.engine}. Counted since it started`,
    h(
      "dl.figures",
      figure("since", "Live", `Release ${gateway.live}`, gateway.live_since && `since ${moment(1000 * gateway.live_since)}`),
      figure("requests", "Requests", number(total(now, "requests")), rates.length > 0 && `${rates.at(-1).toFixed(1)} a second now`),
      figure("latency", "Median latency", quantile(seconds, 0.5), `p99 ${quantile(seconds, 0.99)}, on ${main}`),
      gateway.kind === "recommender" && figure("fallbacks", "Fallbacks", number(now.fallbacks), "popular items for a failed model", now.fallbacks > 0),
      figure("failed", "Failed", number(total(now, "failed")), "with status 500 or above", total(now, "failed") > 0),
    ),
    rates.some(Boolean) && h("div.spark", { role: "img", "aria-label": "Requests a second, while this page has been open" }, rates.map(bar)),
    routes.length ? table("Traffic by route", ["Route", "#Requests", "#Refused", "#Failed", "#Median", "#p99"], routes.map(row)) : h("p.hint", "No request has come yet."),
  );
}

function verdictCard(gateway, verdict) {
  const [newest] = gateway.releases.values();
  const nothing = gateway.locked ? `The gate's findings are hidden. ${gateway.locked}` : `Release ${newest.name} had no earlier one to be compared with.`;
  return card("The last retrain", newest.exported, verdict ? verdictView(verdict) : h("p.hint", nothing));
}

function releasesCard({ releases, listing }) {
  const share = (name) => listing.variants.filter((each) => each.serving === name).reduce((sum, each) => sum + each.share, 0);
  const row = (release) => ({ cells: [release.name, h("span.item", badges(release)), release.exported, release.roles.length > 0 && percent(share(release.name))] });
  return card("Releases", null, table("Releases", ["Release", "", "Exported", "#Traffic"], [...releases.values()].map(row)));
}
