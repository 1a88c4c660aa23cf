// Estimates with their intervals, on one axis.

import { h, percent } from "./dom.js";

/** Each row has a `name`, a `value`, an `interval` and perhaps a `verdict`. The axis holds zero. */
export function intervalChart(label, rows, format) {
  const ends = rows.flatMap(({ value, interval }) => interval ?? value);
  const [least, most] = [Math.min(0, ...ends), Math.max(0, ...ends)];
  const margin = (most - least || 1) / 12;
  const place = (value) => (value - least + margin) / (most - least + 2 * margin);
  const at = (element, from, to) => {
    element.style.left = percent(place(from), 2);
    if (to !== undefined) element.style.width = percent(place(to) - place(from), 2);
    return element;
  };
  const row = ({ name, value, interval, verdict }) => [
    h("bdi", name),
    h(
      `div.track.${["better", "worse"].includes(verdict) ? verdict : "plain"}`,
      { "aria-hidden": "true" },
      at(h("span.zero"), 0),
      interval && at(h("span.interval"), ...interval),
      at(h("span.estimate"), value),
    ),
    h("span", h("strong", format(value)), interval && h("span.hint", ` (${interval.map(format).join(" to ")})`)),
  ];
  // Labels that would overlap zero's are left out.
  const ticks = [0, ...[least, most].filter((end) => Math.abs(place(end) - place(0)) > 0.2)];
  const axis = h("div.track.axis", { "aria-hidden": "true" }, ticks.map((tick) => at(h("span", tick ? format(tick) : "0"), tick)));
  return h("div", { role: "group", "aria-label": label }, h("h3", label), h("div.chart", rows.map(row), h("span"), axis));
}
