// Polls the server, and keeps the page's own state: the key, the span, and whether it is paused.

const POLL_MS = 2000;
const ANSWER_MS = 5000; // the server answers in 2 s, even if its engine does not
const KEY_ITEM = "radixserve-key";
const TRAFFIC_PANELS = {
  "working-answer": workingAnswer, hits, latency, drafts,
  "losing-answer": losingAnswer, causes, losses, reasons, misses,
};
const MEMORY_PANELS = { "holding-answer": holdingAnswer, pool, leases, owners, prefixes };

let key = storage((items) => items.getItem(KEY_ITEM)) ?? "";
let span = null; // until one is chosen, the server picks it
let isPaused = false;
let latest = null; // the last data that came
let answeredAt = 0;
let polling = new AbortController();

// The tab's own storage outlives a reload, and ends with the tab. A browser may forbid it.
function storage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

function setKey(value) {
  key = value;
  storage((items) => (value ? items.setItem(KEY_ITEM, value) : items.removeItem(KEY_ITEM)));
  latest = null;
  draw();
}

function complain(message) {
  fill($("#problem"), [message]);
  $("#problem").hidden = !message;
  $("#key").ariaInvalid = String(Boolean(message));
}

function showState(level, verdict, detail) {
  $("#status").dataset.level = level;
  fill($("#verdict"), [verdict]);
  fill($("#detail"), [detail]);
  $("main").classList.toggle("stale", level === "bad");
  document.title = level === "bad" || level === "warn" ? `${verdict} · radixserve` : "radixserve";
}

function draw() {
  const data = latest;
  const hasTraffic = Boolean(data?.requests);
  const hasMemory = Boolean(data?.pool && (hasTraffic || data.prefixes.length));
  const viewer = data && (data.tenant === null ? data.has_admin_key && "all tenants" : `tenant ${data.tenant}`);
  fill($("#viewer"), [listed(data?.model, viewer)]);
  $("#forget").hidden = !key;
  $("#controls").hidden = !hasTraffic;
  $("#start").hidden = !data?.has_cache || data.total.cached > 0;
  $("main").hidden = !hasTraffic && !hasMemory;
  $("#working").hidden = $("#losing").hidden = !hasTraffic;
  $("#holding").hidden = !hasMemory;
  for (const [id, render] of Object.entries(TRAFFIC_PANELS)) fill($(`#${id}`), hasTraffic ? render(data) : []);
  for (const [id, render] of Object.entries(MEMORY_PANELS)) fill($(`#${id}`), hasMemory ? render(data) : []);
  if (!data) return;
  $("form").hidden = !data.needs_key && !data.has_admin_key;
  $("#key").ariaLabel = data.needs_key ? "API key" : "Admin key";
  $("#key").placeholder = key ? "Another key" : $("#key").ariaLabel;
  $("#key-note").hidden = !data.needs_key;
  $("#losses-box").hidden = !data.losses.length;
  fill($("#command"), [firstRequest(data)]);
  for (const button of $("#spans").children) button.ariaPressed = String(button.value === data.span);
}

// The figures stand still while they are paused or selected. The state of the server is still followed.
function drawUnlessHeld() {
  const selection = getSelection();
  const isSelected = !$("main").hidden && !selection.isCollapsed && selection.containsNode($("main"), true);
  const isHeld = isPaused || isSelected;
  $("#paused").hidden = !isHeld;
  fill($("#paused-why"), [isPaused ? "Paused" : "Paused while text is selected"]);
  fill($("#pause"), [isPaused ? "Resume" : "Pause"]);
  if (!isHeld) draw();
}

function resume() {
  isPaused = false;
  getSelection().removeAllRanges();
  drawUnlessHeld();
}

function askForKey() {
  if (key) complain("That key is not valid. Use the one given as --api-key or --admin-api-key, or a tenant's.");
  setKey("");
  resume();
  showState("idle", "This server needs a key", "A tenant's key shows its own traffic, and the admin's shows all.");
  $("form").hidden = false;
  $("#key").placeholder = "API key";
  $("#key").focus();
}

function take(data) {
  // Where callers need no key, the server takes an unknown one as none, since SDKs must send something.
  const isUnknown = key && !data.needs_key && (data.tenant !== null || !data.has_admin_key);
  if (isUnknown) {
    if (data.has_admin_key) complain("That key is not valid. Use the one given as --admin-api-key.");
    setKey("");
  }
  latest = data;
  answeredAt = Date.now();
  showState(...health(data));
  drawUnlessHeld();
}

async function poll(signal) {
  while (!signal.aborted) {
    if (!document.hidden) { // a hidden tab costs the server nothing
      const answer = await ask(signal);
      if (signal.aborted) return;
      if (answer?.status === 401) return askForKey();
      if (answer?.status === 200) {
        take(answer.body);
      } else if (answer?.body?.error?.message) {
        showState("bad", "The server reports an error", answer.body.error.message);
      } else {
        const age = latest && `The figures below are ${roughly((Date.now() - answeredAt) / 1000)} old. `;
        showState("bad", "The server does not answer", `${age ?? ""}Trying again…`);
      }
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

// Null if no answer comes in time. The key leaves the page only here, as a header.
async function ask(signal) {
  const request = new AbortController();
  const abort = () => request.abort();
  const timer = setTimeout(abort, ANSWER_MS);
  signal.addEventListener("abort", abort);
  try {
    const url = new URL(`cache/dashboard${span ? `?span=${span}` : ""}`, location.origin + location.pathname);
    const reply = await fetch(url, { headers: key ? { authorization: `Bearer ${key}` } : {}, signal: request.signal });
    return { status: reply.status, body: await reply.json() };
  } catch {
    return null;
  } finally {
    clearTimeout(timer);
    signal.removeEventListener("abort", abort);
  }
}

function pollNow() {
  polling.abort();
  polling = new AbortController();
  poll(polling.signal);
}

function changeKey(value) {
  complain("");
  setKey(value);
  resume();
  showState("idle", "Connecting…", "");
  pollNow();
}

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const value = $("#key").value.trim();
  $("#key").value = "";
  if (!value) return; // as on the second half of a double click
  if (/^[!-~]+$/.test(value)) changeKey(value);
  else complain("That key is not valid: a key has only ASCII characters, and no spaces.");
});

$("#forget").addEventListener("click", () => changeKey(""));
$("#resume").addEventListener("click", resume);

$("#pause").addEventListener("click", () => {
  if (isPaused) return resume();
  isPaused = true;
  drawUnlessHeld();
});

$("#spans").addEventListener("click", (event) => {
  span = event.target.value ?? span;
  resume();
  pollNow();
});

$("#copy").addEventListener("click", async () => {
  try {
    await navigator.clipboard.writeText($("#command").textContent);
    fill($("#copied"), ["Copied"]);
  } catch { // a page that came over plain HTTP from another machine has no clipboard
    getSelection().selectAllChildren($("#command"));
    fill($("#copied"), [document.execCommand("copy") ? "Copied" : "Selected: press Ctrl+C or ⌘C"]);
  }
});

document.addEventListener("selectionchange", drawUnlessHeld);
document.addEventListener("visibilitychange", () => document.hidden || pollNow());
pollNow();
