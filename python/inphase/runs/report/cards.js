const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));

// Runs of earlier versions have no `correct`.
const isCorrect = (reply) => reply.correct ?? reply.reward === 1;

const turnsOf = (reply) => (Array.isArray(reply.transcript) ? reply.transcript : null);

// Of an episode, everything that the model saw and wrote.
const wholeText = (reply) => turnsOf(reply)?.map((turn) => asText(turn.text)).join("") ?? asText(reply.response);

function card(kind, heading, parts, images) {
  // The page's content policy lets only data URLs load.
  const shown = Array.isArray(images) ? images.map((src) => make("img", { src, alt: "an image that the model saw" })) : [];
  return make("article", { class: kind }, make("div", { class: "note" }, ...heading), ...shown, make("pre", {}, ...parts));
}

function replyCard(reply) {
  const facts = [
    reply.failure ? `no reward: ${reply.culprit ?? "it"} ${reply.failure}` : `reward ${brief(reply.reward)}`,
    ...Object.entries(reply.numbers ?? {}).map(([name, number]) => `${name} ${brief(number)}`),
    ...(typeof reply.advantage === "number" ? [`advantage ${brief(reply.advantage)}`] : []),
    `${reply.tokens} tokens`,
  ];
  if (reply.trained_tokens !== reply.tokens) {
    facts.push(`${reply.trained_tokens} trained`);
  }
  if (reply.truncated) {
    facts.push("cut off");
  }
  if (turnsOf(reply)) {
    facts.unshift(`episode ${reply.episode + 1}`);
  }
  const sign = reply.advantage ?? (isCorrect(reply) ? 1 : 0);
  const kind = sign > 0 ? "above" : sign < 0 ? "below" : "";
  const parts = turnsOf(reply)?.map((turn) => make("span", { class: turn.sampled ? "sampled" : "given" }, asText(turn.text)));
  return card(`reply ${kind}`, [facts.join(" · ")], parts ?? [asText(reply.response)], reply.images);
}

// `replies` are those of the group to show. `follow` gets the group's row.
function groupCards({ step, group, replies }, follow) {
  const source = group.source ? ` (${group.source})` : "";
  const link = button("Over time", () => follow(group.row));
  const heading = [`step ${step} · prompt, from ${group.row}${source} `, link];
  const cards = [card("prompt", heading, [asText(group.prompt)], group.images)];
  if (group.label !== null) {
    cards.push(card("label", ["label"], [asText(group.label)]));
  }
  return make("div", { class: "group" }, ...cards, ...replies.map(replyCard));
}
