// Who holds the memory? The pool, the leases, the tenants, and the largest prefixes.

const STATES = { in_use: "In use by requests", leased: "Leased", evictable: "Cached, evictable" };
const NEARLY_FULL = 0.9;

const byState = (holder) => Object.keys(STATES).map((state) => [state, holder[state]]);
const heldBy = (holder) => sum(byState(holder).map(([, slots]) => slots));
const ownerName = (name) => name ?? "(public)";

function holdingAnswer(data) {
  const { pool, owners, tenant, complete } = data;
  const held = heldBy(pool);
  const share = h("strong", `${tenant === null || complete ? "" : "over "}${percent(held, pool.capacity)}`);
  if (tenant !== null) return ["Your prompts hold ", share, " of the pool."];
  const [largest] = owners;
  const holder = largest?.name ? `the tenant ${largest.name} holds` : "public prefixes hold";
  return [
    "The pool is ", share, " full",
    seesTenants(data) && largest?.slots && `, and ${holder} the most`,
    `. New requests can take ${percent(pool.available, pool.capacity)} of it, by evicting if they must.`,
  ];
}

function pool({ pool, tenant, slot_bytes, has_admin_key }) {
  const isWhole = tenant === null;
  const row = (kind, label, slots, whole = pool.capacity) => [kind, label, count(slots), percent(slots, whole)];
  const rows = byState(pool).map(([state, slots]) => row(state, STATES[state], slots));
  if (isWhole) rows.push(row("free", "Free", pool.free));
  for (const tier of pool.tiers ?? []) rows.push(row(tier.name, `Tokens in the ${tier.name} tier`, tier.tokens, tier.capacity));
  const checkpoints = pool.checkpoints.count;
  const notes = [
    "A slot holds one token.",
    checkpoints && `Of the slots, ${count(pool.checkpoints.slots)} are in ${plural(checkpoints, "checkpoint")}.`,
    pool.evicted_tokens && `${count(pool.evicted_tokens)} have been evicted since the start.`,
    !isWhole && `To see the whole pool, ${has_admin_key ? "use the admin's key" : "start the server with --admin-api-key"}.`,
  ];
  return [
    h("h3", isWhole ? "KV pool" : "Your part of the KV pool"),
    headline(count(heldBy(pool)), `of ${count(pool.capacity)} slots (${bytes(pool.capacity * slot_bytes)})`),
    bar(byState(pool), pool.capacity),
    legend(rows),
    h("p.note", notes.filter(Boolean).join(" ")),
  ];
}

function leases({ pool, charged, owners, tenant }) {
  const own = owners.find((owner) => owner.name === tenant);
  const used = tenant === null ? charged : own?.charged ?? 0;
  const hasQuota = tenant !== null && Number.isInteger(own?.quota);
  const [title, limit, name, fix] = hasQuota
    ? ["Your lease quota", own.quota, "quota", "Release leases, or ask for a larger quota."]
    : ["Lease budget", pool.budget_tokens, "budget", "Release leases, or raise --lease-budget-tokens."];
  const isShared = tenant !== null && !hasQuota; // what others have leased is not this viewer's to know
  const meaning = h("p.note", "A lease keeps a marked prefix until its TTL ends. Past the limit, new markers are billed as plain input.");
  const left = Math.max(limit - used, 0);
  return [
    h("h3", title),
    headline(count(used), `of ${count(limit)} slots`),
    bar([["leased", used]], limit),
    legend([
      ["leased", isShared ? "Leased by you" : "Leased", count(used), percent(used, limit)],
      ["free", isShared ? "Left, or leased by other tenants" : "Left", count(left), percent(left, limit)],
    ]),
    meaning,
    used && used >= NEARLY_FULL * limit && h("p.note.alarm", `The ${name} is ${left ? "nearly " : ""}used up. ${fix}`),
  ];
}

function quota({ name, charged, quota }) {
  if (name === null) return null;
  if (quota === null) return h("div", count(charged), h("span.faint", ", no quota"));
  const isTight = charged && charged >= NEARLY_FULL * quota;
  const note = isTight && h("span.alarm", charged < quota ? " · nearly used up" : " · used up");
  return h("div", count(charged), h("span.faint", ` of ${count(quota)}`), note, bar([["leased", charged]], quota));
}

function owners(data) {
  if (!seesTenants(data) || !data.owners.length) return [];
  const { capacity } = data.pool;
  const slots = (owner) =>
    h("div", count(owner.slots), h("span.faint", ` · ${percent(owner.slots, capacity)}`), bar(byState(owner), capacity));
  const columns = [
    ["Tenant", "name", (owner) => ownerName(owner.name)],
    ["Slots held", "gauge", slots],
    ["Leased", "gauge", quota],
    ["Hit rate", "number", ({ recent }) => recent && percent(recent.cached, recent.prompt)],
    ["Tokens lost", "number", ({ recent }) => recent && count(recent.lost)],
  ];
  const others = data.num_owners - data.owners.length;
  return [h("h3", "Tenants"), table(columns, data.owners), others && h("p.note", `And ${plural(others, "smaller tenant")}.`)];
}

function prefixNotes(prefix, data) {
  const { num_chats, num_copies, shared_tokens, leases_1h, leases_5m, num_checkpoints, off_device, replica } = prefix;
  const chats = plural(num_chats, data.takes_chats ? "chat" : "prompt");
  const copies = `${count(num_copies)} near-copies, which share nothing after their first difference`;
  const showsOwner = (seesTenants(data) || prefix.owner === null) && prefix.owner !== prefix.parent?.owner;
  return listed(
    showsOwner && ownerName(prefix.owner),
    num_copies !== num_chats && chats,
    num_copies && copies,
    shared_tokens && `${plural(shared_tokens, "token")} shared`,
    leases_1h && `${plural(leases_1h, "lease")} of 1h`,
    leases_5m && `${plural(leases_5m, "lease")} of 5m`,
    num_checkpoints && plural(num_checkpoints, "checkpoint"),
    off_device && `${plural(off_device, "token")} off the device`,
    replica !== null && `replica ${replica}`,
  );
}

function prefixes(data) {
  if (!data.prefixes.length) return [];
  const most = Math.max(...data.prefixes.map((prefix) => prefix.num_tokens));
  const text = (prefix) => titled(h("p.text", `${prefix.parent ? "…" : ""}${prefix.text}`), prefix.text);
  const size = (prefix) => h("div", count(prefix.num_tokens), bar([...byState(prefix), ["off_device", prefix.off_device]], most));
  const columns = [
    ["How it starts", "wide", (prefix) => h("div", text(prefix), h("p.note", prefixNotes(prefix, data)))],
    ["Tokens", "gauge", size],
  ];
  const rows = data.prefixes.flatMap((parent) => [parent, ...parent.parts.map((part) => ({ ...part, parent }))]);
  return [
    h("h3", "Largest prefixes"),
    table(columns, rows, (prefix) => (prefix.parent ? ".part" : "")),
    !data.complete && h("p.note", "The tree is too large to count in full, so prefixes and tenants hold at least this much."),
  ];
}
