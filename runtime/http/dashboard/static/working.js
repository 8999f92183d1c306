// Is it working? The state of the server, the hit rate, the time to first token, drafts, and the request to start with.

const LONG_SILENCE_S = 10;
const TIME_LABELS = { "5m": ["5 min ago", "2.5 min ago"], "1h": ["60 min ago", "30 min ago"], "24h": ["24 h ago", "12 h ago"] };
const FIRST_PROMPT = "You are the guide of a small harbour museum. It opens at ten, closes at five, and is shut on Mondays. "
  + "Tickets cost eight euros, and children go free. Answer in one short sentence. When does the museum open?";

const bucketName = (seconds) => (seconds < 60 ? `${seconds} s` : `${seconds / 60} min`);

// Returns [level, verdict, detail].
function health({ silent_s, watchdog_s, has_cache, pool, recent, requests, span, slot_bytes, replicas_down }) {
  if (silent_s >= LONG_SILENCE_S) {
    const detail = `It has been silent for ${roughly(silent_s)}: it is stuck, or in a very long step. `
      + `The server gives it up after ${roughly(watchdog_s)} (--watchdog-timeout).`;
    return ["bad", "The engine does not answer", detail];
  }
  if (silent_s) return ["warn", "The engine is slow to answer", `It has been silent for ${roughly(silent_s)}, as in a long step.`];
  if (replicas_down) return ["warn", `Serving, with ${plural(replicas_down, "replica")} down`, "The log has the cause."];
  const load = pool.running !== undefined && `${count(pool.running)} running, ${count(pool.waiting)} waiting`;
  const ofAll = `of ${plural(recent.requests, "request")} in the last ${SPAN_NAMES[span]}`;
  if (recent.failed) return ["warn", "Serving, with failures", `${count(recent.failed)} ${ofAll} failed. The log has the cause.`];
  if (recent.refused) {
    const fix = "Add a replica, or raise --max-queued-requests.";
    return ["warn", "Serving, with refusals", `${count(recent.refused)} ${ofAll} found the queue full. ${fix}`];
  }
  if (!has_cache) return ["warn", "Serving, with the cache off", "Start the server without --disable-radix-cache to reuse prompts."];
  if (!requests && !pool.running) {
    const size = `${count(pool.capacity)} tokens (${bytes(pool.capacity * slot_bytes)})`;
    return ["good", "Ready", `No request has ended yet. The cache has room for ${size}.`];
  }
  return ["good", "Serving", listed(load, `${plural(requests, "request")} since the start`)];
}

// A shell command. It names the key only as a variable.
function firstRequest({ model, takes_chats, needs_key }) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const url = new URL(takes_chats ? "v1/chat/completions" : "v1/completions", location.origin + location.pathname);
  // Token ids suit even a model that has no tokenizer.
  const prompt = takes_chats
    ? { messages: [{ role: "user", content: FIRST_PROMPT }] }
    : { prompt: Array.from({ length: 40 }, (_, index) => index + 1) };
  return [
    "for turn in 1 2; do",
    `  curl -sS ${url.host.startsWith("[") ? "-g " : ""}${quoted(url.href)} \\`,
    needs_key && '    -H "authorization: Bearer ${API_KEY:?set it to your key}" \\',
    "    -H 'content-type: application/json' \\",
    `    -d ${quoted(JSON.stringify({ model, max_tokens: 16, temperature: 0, ...prompt }))}`,
    "  echo",
    "done",
  ].filter(Boolean).join("\n");
}

function workingAnswer({ recent, ttft_s, span }) {
  if (!recent.prompt) return [`No request was served in the last ${SPAN_NAMES[span]}.`];
  const hasBoth = ttft_s.warm_median !== null && ttft_s.cold_median !== null;
  return [
    `In the last ${SPAN_NAMES[span]}, the cache supplied `,
    h("strong", percent(recent.cached, recent.prompt)),
    ` of the prompt tokens of ${plural(recent.requests, "request")}.`,
    hasBoth && ` A hit starts to answer in ${duration(ttft_s.warm_median)}, and a miss in ${duration(ttft_s.cold_median)}.`,
  ];
}

// A source is [kind, label, its share of some counts].
function columnsOf(buckets, sources) {
  return buckets.map((counts) => ({
    parts: sources.map(([kind, , of]) => [kind, of(counts)]),
    title: sources.map(([, label, of]) => `${label}: ${count(of(counts))}`).join("\n"),
  }));
}

function hits({ buckets, bucket_s, recent, total, span, pool }) {
  const tiers = ["host", "disk"].filter((tier) => total.loaded[tier]);
  const onDevice = (counts) => counts.cached - sum(Object.values(counts.loaded));
  const sources = [
    ["warm", tiers.length ? "Reused on the device" : "Reused", onDevice],
    ...tiers.map((tier) => [tier, `Loaded from ${tier}`, (counts) => counts.loaded[tier] ?? 0]),
    ["cold", "Computed, new", (counts) => counts.computed - counts.lost],
    ["lost", "Computed again: lost", (counts) => counts.lost],
  ];
  if (recent.unreached) sources.push(["unreached", "Not computed: aborted or failed", (counts) => counts.unreached]);
  const labels = {
    unit: `Prompt tokens per ${bucketName(bucket_s)}`,
    summary: `Prompt tokens over the last ${SPAN_NAMES[span]}; their sums follow`,
    xLabels: [...TIME_LABELS[span], "now"],
  };
  return [
    h("h3", "Hit rate"),
    headline(percent(recent.cached, recent.prompt), `${percent(total.cached, total.prompt)} since the start`),
    columnChart(columnsOf(buckets, sources), labels),
    legend(sources.map(([kind, label, of]) => [kind, label, count(of(recent)), percent(of(recent), recent.prompt)])),
    recent.prompt && h("p.note", `Prompts were billed at ${percent(recent.cost, recent.prompt)} of the plain price.`),
    pool?.prewarmed_tokens && h("p.note", `Prewarmed while idle, since the start: ${plural(pool.prewarmed_tokens, "token")}.`),
  ];
}

function latency({ latencies, ttft_s }) {
  const title = h("h3", "Time to first token");
  if (!latencies.length) return [title, h("p.note", "No request has had a first token in this span.")];
  const points = latencies.map(({ ttft_s, warm }) => ({ kind: warm ? "warm" : "cold", seconds: ttft_s }));
  const labels = {
    unit: "Each request, from its arrival (log scale)",
    summary: `The times of the last ${plural(points.length, "request")}; their medians follow`,
    xLabels: [`oldest of ${plural(points.length, "request")}`, "latest"],
  };
  return [
    title,
    headline(duration(ttft_s.median), `median, and ${duration(ttft_s.p95)} at p95`),
    timeChart(points, labels),
    legend([
      ["warm", "Median of hits", duration(ttft_s.warm_median)],
      ["cold", "Median of misses", duration(ttft_s.cold_median)],
    ]),
    h("p.note", "A hit reused half of its prompt or more. Time in the queue is included."),
  ];
}

function drafts({ buckets, bucket_s, recent, total, span, has_drafts }) {
  const title = h("h3", "Tokens a step, with drafts");
  if (!has_drafts) return [title, h("p.note", "Drafts are off (--speculative-algorithm), so each step gives one token.")];
  if (!recent.steps) return [title, h("p.note", "No request has had any output in this span.")];
  const output = (counts) => counts.steps + counts.accepted;
  const perStep = (counts) => (output(counts) / counts.steps).toFixed(2);
  const sources = [
    ["warm", "Gained from drafts", (counts) => counts.accepted],
    ["cold", "Took a step", (counts) => counts.steps],
  ];
  const labels = {
    unit: `Output tokens per ${bucketName(bucket_s)}`,
    summary: `Output tokens over the last ${SPAN_NAMES[span]}; their sums follow`,
    xLabels: [...TIME_LABELS[span], "now"],
  };
  const acceptance = recent.drafted
    ? `Acceptance: ${percent(recent.accepted, recent.drafted)} of ${plural(recent.drafted, "drafted token")}.`
    : "Nothing was drafted: the output repeated no text, or drafts would not have paid.";
  return [
    title,
    headline(perStep(recent), `${perStep(total)} since the start`),
    columnChart(columnsOf(buckets, sources), labels),
    legend(sources.map(([kind, label, of]) => [kind, label, count(of(recent)), percent(of(recent), output(recent))])),
    h("p.note", acceptance),
  ];
}
