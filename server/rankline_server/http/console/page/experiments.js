// An experiment's result: each variant against live, with intervals.

import { go } from "./address.js";
import { attempt } from "./api.js";
import { intervalChart } from "./chart.js";
import { card, empty, failure, field, fill, h, moment, notice, percent, placeholder, select, table } from "./dom.js";

const WINDOWS = [["24h", "24 hours"], ["30m", "30 minutes"], ["7d", "7 days"]];
const UNITS = [["list", "Lists"], ["user", "Users"]];
const VERDICTS = {
  better: ["success", "is better than live"],
  worse: ["error", "is worse than live"],
  unclear: ["info", "shows no clear difference from live"],
  too_few: ["info", "has too few users or conversions to be compared yet"],
  unreliable: ["warning", "cannot be compared, because the users are not divided as the shares say"],
};

export function experimentsView() {
  const element = h("div.panels", { id: "experiment" });

  async function show({ address, gateway, signal, again }) {
    if (gateway.locked) return fill(element, empty("Experiments are hidden", h("p", gateway.locked)));
    const among = (name, options) => options.find(([value]) => value === address.get(name))?.[0] ?? options[0][0];
    const question = { event: address.get("event") ?? "", per: among("per", UNITS), window: among("window", WINDOWS) };
    fill(element, h("div.whole", h("p.hint", "Reading the impression log…"), placeholder(6)));
    const report = await attempt("console/experiment", question, signal, { seconds: 130 });
    if (signal.aborted) return;
    if (report instanceof Error) return fill(element, empty("There is no result to show", failure(report, again)));
    const types = [...new Set([...report.events.types_seen, question.event])].filter(Boolean);
    const choice = (name, label, options) => field(label, select(name, options, question[name], (value) => go({ [name]: value || null })));
    const shares = Object.entries(report.shares).map(([name, share]) => `${name} ${percent(share)}`).join(", ");
    const heading = card(
      h("bdi", shares),
      `${moment(report.first_time)} to ${moment(report.last_time)}`,
      h("div.fields", choice("event", "A conversion is", [["", "Any event"], ...types.map((type) => [type, type])]), choice("window", "Within", WINDOWS), choice("per", "Rate over", UNITS)),
      report.warnings.map((text) => notice("warning", `Warning: ${text}`)),
      gateway.listing.remote && notice("info", "This is one replica's impression log. `rankline variants report` takes those of all."),
    );
    const parts = [["All lists", report.variants], ...Object.entries(report.placements).map(([name, rows]) => [`Placement ${name}`, rows])];
    fill(element, h("div.whole.stack", heading, parts.map(([title, rows]) => result(title, rows, report))));
  }

  return { element, show };
}

function result(title, variants, { confidence, per }) {
  const others = variants.slice(1);
  const signed = (digits, scale, unit) => (value) => `${value > 0 ? "+" : ""}${(scale * value).toFixed(digits)}${unit}`;
  const chart = (label, rows, pick, [value, interval], format) => {
    const known = rows.map((row) => ({ name: row.variant, part: pick(row) })).filter(({ part }) => part?.[value] != null);
    const drawn = known.map(({ name, part }) => ({ name, value: part[value], interval: part[interval], verdict: part.verdict }));
    return drawn.length > 0 && intervalChart(label, drawn, format);
  };
  const [rate, value, difference] = [(row) => row, (row) => row.value, ["difference", "difference_interval"]];
  const verdict = (lead, name, part) => part && notice(VERDICTS[part.verdict][0], lead, h("bdi", name), ` ${VERDICTS[part.verdict][1]}.`);
  const counts = (row) => ({ cells: [h("bdi", row.variant), row.releases.join(", "), ...[row.users, row.lists, row.conversions].map((count) => count.toLocaleString("en"))] });
  return card(
    h("bdi", title),
    `With ${percent(confidence)} intervals`,
    others.length ? others.map((row) => [verdict("", row.variant, row), verdict("In value, ", row.variant, row.value)]) : notice("info", "No variant had a share of the traffic. Start one with `rankline variants set`."),
    chart(`The share of ${per}s that converted`, variants, rate, ["rate", "interval"], (share) => percent(share, 2)),
    chart("Difference from live, in percentage points", others, rate, difference, signed(2, 100, "")),
    chart("Value for each user", variants, value, ["per_user", "interval"], (amount) => amount.toFixed(2)),
    chart("Difference in value from live", others, value, difference, signed(2, 1, "")),
    table("Counts", ["Variant", "Release", "#Users", "#Lists", "#Converted lists"], variants.map(counts)),
  );
}
