const GROUPS_AT_ONCE = 5;
const ORDERS = { "as sampled": 0, "worst first": 1, "best first": -1 };

const contains = (text, part) => text.toLowerCase().includes(part.toLowerCase());

// The groups that have a reply which passes the filters, each with those replies.
function matchingGroups(set, steps, filters) {
  const { least, most, text, prompt, row, order } = filters;
  const isInRange = (reward) => typeof reward === "number" && !(reward < least) && !(reward > most);
  const hasRange = !(Number.isNaN(least) && Number.isNaN(most));
  const passes = (reply) => (!hasRange || isInRange(reply.reward)) && (!text || contains(wholeText(reply), text));
  const asks = (group) => [asText(group.prompt), asText(group.row), group.source ?? ""].some((x) => contains(x, prompt));
  // A reply without a reward is the worst of all.
  const worth = (reply) => (typeof reply.reward === "number" ? reply.reward : -Number.MAX_VALUE);
  const compare = (a, b) => order * Math.sign(worth(a) - worth(b));
  return steps
    .flatMap((step) => set.groups[step].map((group) => ({ step, group })))
    .filter(({ group }) => (row === null || group.row === row) && asks(group))
    .map((each) => ({ ...each, replies: each.group.replies.filter(passes).sort(compare) }))
    .filter(({ replies }) => replies.length > 0)
    .sort((a, b) => compare(a.replies[0], b.replies[0]));
}

// One run's replies and prompts. `update` gives it newer data, and keeps what the reader has chosen.
function replyBrowser(index) {
  const choice = (name) => make("select", { name });
  const field = (name, type) => make("input", { name, type, step: "any" });
  const inputs = {
    Set: choice("set"),
    Step: choice("step"),
    Order: choice("order"),
    "Least reward": field("least", "number"),
    "Most reward": field("most", "number"),
    "Reply has": field("text", "search"),
    "Prompt has": field("prompt", "search"),
  };
  const [setChoice, stepChoice, orderChoice, least, most, text, prompt] = Object.values(inputs);
  const labels = Object.entries(inputs).map(([label, input]) => make("label", {}, `${label} `, input));
  const controls = make("div", { class: "controls" }, ...labels);
  const [heading, status, history, cards] = [make("h3"), make("p", { class: "note status" }), make("div"), make("div")];
  const more = button("Show more", () => draw({ groups: view.groups + GROUPS_AT_ONCE }));
  const lists = promptLists(follow);
  let view = { run: null, row: null, groups: GROUPS_AT_ONCE };
  let drawn = "";

  const chosenSet = () => view.run.sets[setChoice.selectedIndex];
  const loggedPrompts = () => (chosenSet().name === null ? view.run.prompts : null);

  function follow(row) {
    [least, most, text, prompt].forEach((input) => (input.value = ""));
    stepChoice.value = row === null ? "latest" : "all";
    orderChoice.selectedIndex = 0;
    draw({ row, groups: GROUPS_AT_ONCE });
    history.scrollIntoView({ block: "nearest" });
  }

  function drawHistory(set) {
    history.replaceChildren();
    if (view.row !== null) {
      const row = findPrompt(loggedPrompts() ?? {}, view.row) ?? findPrompt(promptsAmong(set), view.row);
      const line = { label: "mean reward", colour: colour(index), points: row?.points ?? [] };
      history.append(button("Back to all prompts", () => follow(null)));
      history.append(...(row ? [plot("This prompt over time", view.row, [line])] : []));
    }
  }

  function draw(changes = {}) {
    view = { ...view, ...changes };
    const set = chosenSet();
    const all = Object.keys(set.groups);
    const steps = { latest: all.slice(-1), all }[stepChoice.value] ?? [stepChoice.value];
    const filters = { least: least.valueAsNumber, most: most.valueAsNumber, text: text.value, prompt: prompt.value };
    const found = matchingGroups(set, steps, { ...filters, row: view.row, order: ORDERS[orderChoice.value] });
    const count = found.reduce((sum, each) => sum + each.replies.length, 0);
    const remarks = [`${count} replies in ${found.length} groups.`];
    if (all.length < set.saved || set.isCut) {
      const part = set.isCut ? "A part of one step" : `${all.length} of ${set.saved} steps`;
      remarks.push(all.length ? `${part} fit into --replies-mib.` : "Its replies need more room than --replies-mib gives.");
    }
    status.textContent = remarks.join(" ");
    more.hidden = found.length <= view.groups;
    drawHistory(set);
    // Cards that are drawn again lose their place of scrolling.
    const shown = found.slice(0, view.groups);
    const key = JSON.stringify(shown.map(({ step, group, replies }) => [step, group.row, replies]));
    if (key !== drawn) {
      cards.replaceChildren(...shown.map((each) => groupCards(each, follow)));
      drawn = key;
    }
  }

  function showSet() {
    const set = chosenSet();
    fillChoices(stepChoice, ["latest", "all", ...Object.keys(set.groups)]);
    lists.fill(loggedPrompts() ?? promptsAmong(set), loggedPrompts() ? "every group of the run" : "the replies in this page");
    draw();
  }

  function update(run) {
    view.run = run;
    heading.replaceChildren(swatch(colour(index)), run.name);
    const isEmpty = run.sets.length === 0;
    [controls, lists.element, history, cards, more].forEach((element) => (element.hidden = isEmpty));
    if (isEmpty) {
      status.textContent = "It has saved no replies.";
      return;
    }
    fillChoices(setChoice, run.sets.map((set) => (set.name === null ? "training" : `held-out: ${set.name}`)));
    showSet();
  }

  fillChoices(orderChoice, Object.keys(ORDERS));
  controls.oninput = (event) => {
    view.groups = GROUPS_AT_ONCE;
    if (event.target === setChoice) {
      view.row = null;
      showSet();
    } else {
      draw();
    }
  };
  return { element: make("section", {}, heading, controls, lists.element, history, status, cards, more), update };
}
