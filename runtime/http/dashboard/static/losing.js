// What am I losing, and why? Work that was done twice, by cause; and apart from that, the misses of the bill.

const CAUSES = {
  evicted: "The history had left the cache",
  tools_changed: "The tools changed",
  system_changed: "The system prompt changed",
  messages_changed: "Earlier messages changed",
  template_rewrote: "The chat template rewrote a reply",
  namespace_changed: "The cache salt or the betas changed",
  no_checkpoint: "There was no checkpoint to resume from",
  other_replica: "The request went to another replica",
};

const ago = (data, event) => `${roughly(data.now - event.ended)} ago`;

function place({ block, token_offset }) {
  return h("span", block && h("code", block), `${block ? ", from" : "From"} token ${count(token_offset)} of the prompt`);
}

// Sets the names of flags and fields apart.
const withCode = (text) => text.split(/(--[a-z-]+|[a-z]+_[a-z_]+)/).map((part, index) => (index % 2 ? h("code", part) : part));

function losingAnswer({ recent, total, span }) {
  if (recent.lost) {
    const share = percent(recent.lost, recent.computed);
    const tokens = h("strong", plural(recent.lost, "token"));
    return ["Conversations had to compute ", tokens, ` again in the last ${SPAN_NAMES[span]}: ${share} of the work on prompts.`];
  }
  const earlier = total.lost && ` Before that, ${plural(total.lost, "token")} had been lost.`;
  return [h("strong", "Nothing."), ` No conversation computed its history again in the last ${SPAN_NAMES[span]}.`, earlier];
}

function causes(data) {
  const rows = data.causes.map((cause) => {
    const cost = h("div",
      headline(count(cause.tokens_lost), "tokens lost"),
      bar([["lost", cause.tokens_lost]], data.recent.lost),
      h("p.note", `${plural(cause.requests, "request")}, latest ${ago(data, cause)}`));
    const facts = h("dl",
      h("dt", "Where"), h("dd.where", place(cause), seesTenants(data) && ` · tenant ${cause.tenant}`),
      h("dt", "Fix"), h("dd.advice", ...withCode(cause.advice)));
    return h("li", cost, h("div", h("h3", CAUSES[cause.reason]), h("code.reason", cause.reason), facts));
  });
  const rest = data.recent.lost - sum(data.causes.map((cause) => cause.tokens_lost));
  return [...rows, rest && h("li.note", `${plural(rest, "token")} lost to smaller causes`)];
}

function losses(data) {
  const columns = [
    ["When", "short", (loss) => ago(data, loss)],
    seesTenants(data) && ["Tenant", "prose", (loss) => loss.tenant],
    ["Request", "prose", (loss) => loss.id],
    ["Reason", "short", (loss) => h("code", loss.reason)],
    ["Where", "prose", place],
    ["Tokens lost", "number", (loss) => count(loss.tokens_lost)],
  ];
  return [table(columns, data.losses)];
}

function reasons({ reasons }) {
  const words = ([reason, number]) => `${count(number)} ${reason === "no_marker" ? "without markers" : reason}`;
  return [listed(...reasons.map(words)) || "none"];
}

function misses(data) {
  const columns = [
    ["When", "short", (miss) => ago(data, miss)],
    seesTenants(data) && ["Tenant", "prose", (miss) => miss.tenant],
    ["Reason", "short", (miss) => h("code", miss.reason)],
    ["Why", "prose", (miss) => miss.detail],
    ["Tokens not read", "number", (miss) => miss.tokens_lost !== undefined && count(miss.tokens_lost)],
  ];
  const meaning = "These requests paid more than a read of the cache. That is about markers and leases: "
    + "the engine may still have reused their tokens.";
  return [h("p.note", meaning), data.misses.length && table(columns, data.misses)];
}
