// Chooses the key with which a form is sent. A key stays until its answer has come, and the
// answers that Back restores go out under the key that they had.
(() => {
  if (window.djangoIdempotency) return; // Each tag on the page loads this file.
  window.djangoIdempotency = true;

  const FIELD = "idempotency_key";
  const SENDS = "django_idempotency.sends";
  const LEAVING = "django_idempotency.leaving";
  const DOUBLE_CLICK_MS = 500;
  const [arrival] = performance.getEntriesByType("navigation");

  // The server deletes a key's cookie when it answers.
  const isUnanswered = (key) => document.cookie.includes(`idempotency_${key}=`);
  const awaitAnswer = (key) => {
    document.cookie = `idempotency_${key}=1; path=/; max-age=86400; samesite=lax`;
  };

  // A redirect may have come, but a visitor who reloads the form never saw where it led.
  const isReload = arrival.type === "reload" && document.readyState === "loading";
  if (isReload && sessionStorage[LEAVING]) awaitAnswer(sessionStorage[LEAVING]);
  delete sessionStorage[LEAVING];

  // The key fields that Back has restored, and those that this page has sent.
  let restored = new WeakSet();
  const sent = new WeakSet();
  let shownAt = Date.now();
  const markRestored = () => (restored = new WeakSet(document.getElementsByName(FIELD)));
  if (arrival.type === "back_forward") addEventListener("DOMContentLoaded", markRestored);
  addEventListener("pageshow", (event) => {
    if (!event.persisted) return;
    markRestored();
    shownAt = Date.now();
    delete sessionStorage[LEAVING];
  });

  // Only a checksum is stored, and no password is part of it.
  function checksum(form, submitter) {
    const answers = [...new FormData(form, submitter)]
      .filter(([name]) => name !== FIELD && name !== "csrfmiddlewaretoken")
      .filter(([name]) => form.elements.namedItem(name)?.type !== "password")
      .map(([name, value]) => [name, value.name ?? value, value.size]);
    let sum = 0;
    for (const letter of JSON.stringify(answers)) sum = (Math.imul(sum, 65599) + letter.codePointAt(0)) | 0;
    return sum;
  }

  function freshKey(key) {
    const digits = [...crypto.getRandomValues(new Uint8Array(12))].map((n) => (n % 16).toString(16));
    return key.slice(0, -12) + digits.join("");
  }

  function chooseKey(form, submitter) {
    const field = form?.elements.namedItem(FIELD);
    if (!field?.value) return;
    const position = [...document.getElementsByName(FIELD)].indexOf(field);
    const target = form.getAttribute("hx-post") ?? form.getAttribute("action") ?? "";
    const place = `${location.pathname}${location.search} ${position} ${target}`;
    const answers = checksum(form, submitter);

    const sends = JSON.parse(sessionStorage[SENDS] ?? "[]"); // Newest first.
    const here = sends.filter((send) => send.place === place);
    const same = here.find((send) => send.answers === answers);
    // htmx and Turbo go Back by putting in a copy of the form, with its used key.
    const isFromHistory = restored.has(field) || (field.value === same?.key && !sent.has(field));
    // A quick answer can come between two clicks, and may redirect to this same form.
    const isDoubleClick = Date.now() - same?.at < DOUBLE_CLICK_MS && (same.at >= shownAt || arrival.redirectCount);
    if (here[0] && isUnanswered(here[0].key)) field.value = here[0].key;
    else if (same && (isFromHistory || isDoubleClick)) field.value = same.key;
    else if (sends.some((send) => send.key === field.value)) field.value = freshKey(field.value);

    const key = field.value;
    awaitAnswer(key);
    if (!isUnanswered(key)) return; // With no cookie, nothing would say when the key may change.
    restored.delete(field);
    sent.add(field);
    sessionStorage[SENDS] = JSON.stringify([{ place, answers, key, at: Date.now() }, ...sends.slice(0, 99)]);
  }

  // While capturing, so before any script of the page reads the form.
  addEventListener("submit", (event) => chooseKey(event.target, event.submitter), true);
  addEventListener("submit", (event) => {
    const key = event.target.elements.namedItem(FIELD)?.value;
    if (key && !event.defaultPrevented) sessionStorage[LEAVING] = key;
  });

  // htmx also sends forms without a submit event, and by itself it shows no refusal.
  for (const type of ["click", "input"]) {
    addEventListener(type, ({ target }) => {
      if (target.closest?.("[hx-post]:not(form), form[hx-trigger]")) chooseKey(target.closest("form"));
    }, true);
  }
  addEventListener("htmx:beforeSwap", ({ detail }) => {
    if (!detail.xhr.getResponseHeader("Idempotency-Refusal")) return;
    Object.assign(detail, { shouldSwap: true, target: document.body, swapOverride: "innerHTML" });
  });
})();
