// What the promotion gate found.

import { h, notice, table } from "./dom.js";

export function verdictView({ release, refused, compared_with, findings, faults, text }) {
  const against = compared_with ? ` against release ${compared_with}` : "";
  const row = ({ name, live, new: now, fall }) => ({ class: fall && "fell", cells: [name, live, now] });
  return h(
    "div.verdict",
    refused ? notice("warning", `The gate refused release ${release}${against}.`) : notice("success", `Release ${release} passed the gate${against}.`),
    findings?.map(({ fall }) => fall && h("p", fall)),
    findings ? table("The gate's comparison", ["", `#Release ${compared_with}`, `#Release ${release}`], findings.map(row)) : h("pre", text),
    faults?.map((fault) => h("p.hint", `Left out of the comparison: ${fault}`)),
  );
}
