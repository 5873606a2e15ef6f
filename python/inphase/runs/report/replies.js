const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

function card(kind, heading, text, images) {
  // The page's content policy lets only data URLs load.
  const shown = Array.isArray(images) ? images.map((src) => make("img", { src, alt: "an image that the model saw" })) : [];
  return make("article", { class: kind }, make("div", { class: "note" }, heading), ...shown, make("pre", {}, text));
}

function replyCard(reply) {
  const facts = [
    reply.failure ? `no reward: it ${reply.failure}` : `reward ${brief(reply.reward)}`,
    `advantage ${brief(reply.advantage)}`,
    `${reply.tokens} tokens`,
  ];
  if (reply.trained_tokens !== reply.tokens) {
    facts.push(`${reply.trained_tokens} trained`);
  }
  if (reply.truncated) {
    facts.push("cut off");
  }
  const kind = reply.advantage > 0 ? "above" : reply.advantage < 0 ? "below" : "";
  return card(`reply ${kind}`, facts.join(" · "), asText(reply.response), reply.images);
}

function groupCards(group) {
  const cards = [card("prompt", `prompt, from ${group.row}`, asText(group.prompt), group.images)];
  if (group.label !== null) {
    cards.push(card("label", "label", asText(group.label)));
  }
  return [...cards, ...group.replies.map(replyCard)];
}

function groupTitle(group, index) {
  const rewards = group.replies.map((reply) => reply.reward).filter((reward) => reward !== null);
  const mean = rewards.length ? rewards.reduce((a, b) => a + b) / rewards.length : null;
  return `${index + 1}: mean reward ${brief(mean)}`;
}

function replyBrowser(run, index) {
  const heading = make("h3", {}, swatch(colour(index)), run.name);
  const steps = Object.keys(run.groups);
  if (steps.length === 0) {
    const why = run.saved ? "Its replies need more room than --replies-mib gives." : "It has saved no replies.";
    return make("section", {}, heading, make("p", { class: "note" }, why));
  }
  const stepChoice = make("select", { class: "step" });
  const groupChoice = make("select", { class: "group" });
  const cards = make("div");
  const groups = () => run.groups[steps[stepChoice.value]];
  groupChoice.onchange = () => cards.replaceChildren(...groupCards(groups()[groupChoice.value]));
  stepChoice.onchange = () => {
    fillChoices(groupChoice, groups().map(groupTitle));
    groupChoice.onchange();
  };
  fillChoices(stepChoice, steps);
  stepChoice.value = steps.length - 1;
  stepChoice.onchange();

  const controls = make("div", { class: "controls" });
  controls.append(make("label", {}, "Step ", stepChoice), make("label", {}, "Group ", groupChoice));
  if (steps.length < run.saved) {
    controls.append(make("span", { class: "note" }, `${steps.length} of ${run.saved} steps fit`));
  }
  return make("section", {}, heading, controls, cards);
}
