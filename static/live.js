// Fetches the page again, and changes only what differs inside the elements marked data-live.
// Nodes are kept wherever they can be, and so are focus, selection and whatever has been typed.
"use strict";

const EVERY = 1000;
const PATIENCE = 4000;
const STARTLED_FOR = 600;
// The blocks of changing text that stand above rows and buttons.
const TEXT_ABOVE_ROWS = ".pool > header, .traffic:not(.lately), .order, #summary, #effect";
const ROWS = "tr, .lane > *, .incidents > li, .hold, .actions";
const banner = document.getElementById("lost");
const firstTitle = document.title;
let lastContact = new Date();
let timer = 0;
let round = 0;
// Where the mouse is, and until when a click there was aimed at something that has since moved away.
let pointer = null;
let startledUntil = 0;

function copyAttributes(shown, fresh) {
  for (const { name } of [...shown.attributes]) {
    if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
}

// Links are told apart by their target, so that the button under a finger never turns into another.
function identity(node) {
  const key = node.nodeType === Node.ELEMENT_NODE ? node.id || node.getAttribute("href") || "" : "";
  return `${node.nodeName} ${key}`;
}

function update(shown, fresh) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
    return;
  }
  if (shown.matches("input:not([type=hidden])")) return;
  if (shown.matches("details")) fresh.open = shown.open;
  copyAttributes(shown, fresh);

  const spare = new Map();
  for (const child of shown.childNodes) {
    if (!spare.has(identity(child))) spare.set(identity(child), []);
    spare.get(identity(child)).push(child);
  }
  const wanted = [...fresh.childNodes].map((child) => {
    const twin = spare.get(identity(child))?.shift();
    if (twin) update(twin, child);
    return twin ?? child;
  });
  for (const leftovers of spare.values()) leftovers.forEach((child) => child.remove());

  // Moving a node drops its focus, so the others move around the one that holds it.
  let cursor = shown.firstChild;
  for (const child of wanted) {
    if (child === cursor || child.contains(document.activeElement)) cursor = child.nextSibling;
    else shown.insertBefore(child, cursor);
  }
}

function underPointer() {
  return pointer && document.elementFromPoint(...pointer)?.closest("a, button");
}

// Makes a change to the page, and moves its rows as little as it can. Text that gets shorter keeps its room,
// so that rows do not go back and forth. If the row under the mouse moves all the same, the page scrolls with it.
function steadily(change) {
  const heights = [...document.querySelectorAll(TEXT_ABOVE_ROWS)].map((block) => [block, block.getBoundingClientRect().height]);
  const row = pointer && document.elementFromPoint(...pointer)?.closest(ROWS);
  const top = row?.getBoundingClientRect().top;
  change();
  for (const [block, height] of heights) block.style.minHeight = `${height}px`;
  const moved = row?.isConnected ? row.getBoundingClientRect().top - top : 0;
  if (!moved) return;
  // A short page needs room to scroll into.
  document.body.style.minHeight = `${scrollY + moved + innerHeight}px`;
  scrollBy(0, moved);
}

function obstacles() {
  return document.getElementById("effect")?.dataset.obstacles;
}

function showNews(page) {
  const before = obstacles();
  for (const shown of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(shown.id);
    if (fresh) update(shown, fresh);
    else if (shown.id === "notice") shown.remove();
  }
  // A form's refusal goes with its cause. If something else is in the way now, the preview says so.
  if (obstacles() !== before) document.getElementById("error")?.remove();
}

function source() {
  if (document.getElementById("retrying")) return location.href;
  if (!document.querySelector("main [data-live]")) return document.body.dataset.heartbeat;
  const url = new URL(location.href);
  for (const input of document.querySelectorAll("[data-preview]")) url.searchParams.set(input.name, input.value);
  return url;
}

function report(problem, title) {
  document.body.classList.toggle("stale", Boolean(problem));
  banner.hidden = !problem;
  const text = problem ? `${problem} This page shows ${lastContact.toISOString().slice(11, 19)} UTC.` : "";
  if (banner.textContent !== text) banner.textContent = text;
  if (problem) document.title = `${title} · ${document.body.dataset.node} · lbservice`;
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++round;
  const began = performance.now();
  let aimedAt;
  try {
    const response = await fetch(source(), { signal: AbortSignal.timeout(PATIENCE) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (mine !== round) return;
    aimedAt = underPointer();
    const failure = page.getElementById("failure");
    if (document.getElementById("retrying")) {
      // A reverse proxy's own error page would never try again.
      if (failure ? response.status !== 503 : response.status < 500) return location.reload();
      if (failure) update(document.getElementById("failure"), failure);
      report("");
    } else if (response.ok) {
      steadily(() => showNews(page));
      document.title = page.title || firstTitle;
      lastContact = new Date();
      report("");
    } else if (response.status === 401) {
      const form = document.querySelector("main form");
      report(`You are logged out. ${form ? "Send the form to log in; what you typed is kept." : "Reload to log in."}`, "Logged out");
    } else if (failure) {
      // The service's own error page, so it is there, and says what is wrong.
      report(failure.textContent, "Out of date");
    } else {
      report(`Lost the service: it answers HTTP ${response.status}.`, "Lost the service");
    }
  } catch {
    if (mine !== round) return;
    aimedAt = underPointer();
    report("Lost the service: lbservice does not answer.", "Lost the service");
  }
  if (aimedAt && aimedAt !== underPointer()) startledUntil = performance.now() + STARTLED_FOR;
  // A slow page is asked for less often, so that watching never loads the node.
  const pause = Math.min(Math.max(EVERY, 8 * (performance.now() - began)), 5 * EVERY);
  timer = setTimeout(refresh, document.hidden ? 10 * EVERY : pause);
}

document.addEventListener("visibilitychange", refresh);
document.addEventListener("mousemove", (event) => {
  pointer = [event.clientX, event.clientY];
  startledUntil = 0;
});
document.documentElement.addEventListener("mouseleave", () => (pointer = null));
window.addEventListener("resize", () => {
  for (const block of document.querySelectorAll(TEXT_ABOVE_ROWS)) block.style.minHeight = "";
});
document.addEventListener("click", (event) => {
  // A click with no count is the keyboard's, and goes to the element that has the focus.
  if (event.detail && performance.now() < startledUntil) event.preventDefault();
});
document.addEventListener("input", (event) => {
  document.getElementById("error")?.remove();
  if (!event.target.matches("[data-preview]")) return;
  clearTimeout(timer);
  timer = setTimeout(refresh, 200);
});
timer = setTimeout(refresh, EVERY);
