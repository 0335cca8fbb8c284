// A key belongs to its history entry. It changes only if the visitor comes back to the page and
// sends other answers, or edits the form after getting an answer in the page.
(() => {
  if (window.djangoIdempotency) return; // Each tag on the page loads this file.
  window.djangoIdempotency = true;

  const FIELD = "idempotency_key";
  const STORE = "django_idempotency.sent";
  const ALREADY_SENT = document.currentScript?.dataset.alreadySent ?? "";

  // The keys that this page has sent: "sent", then "answered" and then "edited". One that the
  // browser itself has posted is "leaving", since only the next page can answer it.
  const stages = new Map();
  addEventListener("pagehide", () => stages.clear());

  // What each key was sent with, in this tab. Only a checksum is kept, and no password is in it.
  const sentAnswers = () => new Map(JSON.parse(sessionStorage[STORE] ?? "[]"));
  function rememberAnswers(key, answers) {
    sessionStorage[STORE] = JSON.stringify([...sentAnswers().set(key, answers)].slice(-100));
  }

  function checksum(data, form) {
    const answers = [...data]
      .filter(([name]) => name !== FIELD && name !== "csrfmiddlewaretoken")
      .filter(([name]) => form?.elements.namedItem(name)?.type !== "password")
      .map(([name, value]) => [name, value.name ?? value, value.size]);
    let sum = 0;
    for (const letter of JSON.stringify(answers)) sum = (Math.imul(sum, 65599) + letter.codePointAt(0)) | 0;
    return sum;
  }

  // A reload, or Back, may fetch the page again with new keys. The entry remembers the old ones.
  const fields = () => [...document.getElementsByName(FIELD)];
  const placeOf = (field) => `${fields().indexOf(field)} ${field.form?.getAttribute("action") ?? ""}`;
  function setKeyOfEntry(field, key) {
    if (typeof history.state !== "object") return; // The state is another script's.
    const keys = { ...history.state?.[STORE], [placeOf(field)]: key };
    history.replaceState({ ...history.state, [STORE]: keys }, "");
  }
  const [arrival] = performance.getEntriesByType("navigation");
  if (arrival.type !== "navigate" && document.readyState === "loading") {
    const keys = history.state?.[STORE] ?? {};
    addEventListener("DOMContentLoaded", () => {
      for (const field of fields()) field.value = keys[placeOf(field)] ?? field.value;
    });
  }

  function freshKey(key) {
    const digits = [...crypto.getRandomValues(new Uint8Array(12))].map((n) => (n % 16).toString(16));
    return key.slice(0, -12) + digits.join("");
  }

  // `data` is what is about to be sent. It gets the key too.
  function chooseKey(data) {
    const field = fields().find((each) => each.value === data.get(FIELD));
    if (!field || stages.get(field.value) === "leaving") return;
    const answers = checksum(data, field.form);
    const stage = stages.get(field.value);
    const hasOtherAnswers = (sentAnswers().get(field.value) ?? answers) !== answers;
    if (stage === "edited" || (stage !== "sent" && hasOtherAnswers)) field.value = freshKey(field.value);
    data.set(FIELD, field.value);
    stages.set(field.value, "sent");
    if (!sentAnswers().has(field.value)) rememberAnswers(field.value, answers);
    setKeyOfEntry(field, field.value);
    field.form?.querySelector(".idempotency-already-sent")?.remove();
  }

  function hearAnswer(key, status, header) {
    // After a server's error, nobody knows whether the post has had its effect.
    if (!status || status >= 500 || stages.get(key) !== "sent") return;
    stages.set(key, "answered");
    const field = fields().find((each) => each.value === key);
    if (!field) return;
    setKeyOfEntry(field, undefined);
    if (header("Idempotent-Replay")) {
      const notice = { className: "idempotency-already-sent", role: "status", textContent: ALREADY_SENT };
      field.form?.append(Object.assign(document.createElement("p"), notice));
    }
  }

  // These listen while capturing, so before any script of the page reads the form.
  const on = (type, listener) => addEventListener(type, listener, true);
  const keyOf = (form) => form?.elements?.namedItem(FIELD)?.value;
  on("input", ({ target }) => {
    const key = keyOf(target.form);
    if (stages.get(key) === "answered") stages.set(key, "edited");
  });
  on("submit", ({ target, submitter }) => keyOf(target) && chooseKey(new FormData(target, submitter)));
  on("idempotency:answered", ({ target }) => hearAnswer(keyOf(target), 200, () => null));

  // This one listens last. A request for a quote, say, may have carried the key before this post.
  addEventListener("submit", ({ target, submitter, defaultPrevented }) => {
    const key = keyOf(target);
    if (!key || defaultPrevented || stages.get(key) === "leaving") return;
    stages.set(key, "leaving");
    rememberAnswers(key, checksum(new FormData(target, submitter), target));
  });

  // htmx 2. By itself, it would show no refusal.
  on("htmx:configRequest", ({ detail }) => chooseKey(detail.formData));
  on("htmx:beforeOnLoad", ({ detail: { requestConfig, xhr } }) => {
    hearAnswer(requestConfig.formData.get(FIELD), xhr.status, (name) => xhr.getResponseHeader(name));
  });
  on("htmx:beforeSwap", ({ detail }) => {
    if (!detail.xhr.getResponseHeader("Idempotency-Refusal")) return;
    Object.assign(detail, { shouldSwap: true, target: document.body, swapOverride: "innerHTML" });
  });

  // htmx 4.
  on("htmx:config:request", ({ detail: { ctx } }) => chooseKey(ctx.request.body));
  on("htmx:after:request", ({ detail: { ctx } }) => {
    const { status, headers } = ctx.response;
    hearAnswer(ctx.request.body?.get?.(FIELD), status, (name) => headers.get(name));
    if (headers.has("Idempotency-Refusal")) Object.assign(ctx, { target: document.body, swap: "innerHTML" });
  });
})();
