const KINDS_OF_PROMPT = ["never", "sometimes", "always"];

function meanReward(group) {
  const rewards = group.replies.map((reply) => reply.reward).filter((reward) => typeof reward === "number");
  return rewards.length ? rewards.reduce((a, b) => a + b) / rewards.length : null;
}

// The same table as the run's log of prompts gives, but from the replies in the page.
function promptsAmong(set) {
  const rows = new Map();
  for (const [step, groups] of Object.entries(set.groups)) {
    for (const group of groups.filter((each) => meanReward(each) !== null)) {
      const first = { row: group.row, prompt: asText(group.prompt), source: group.source, correct: 0, replies: 0, points: [] };
      const row = rows.get(group.row) ?? rows.set(group.row, first).get(group.row);
      const rewarded = group.replies.filter((reply) => typeof reply.reward === "number");
      // An episode's segments count once.
      const episodes = [...new Map(rewarded.map((reply, place) => [reply.episode ?? -1 - place, reply])).values()];
      row.correct += episodes.filter(isCorrect).length;
      row.replies += episodes.length;
      row.points.push([Number(step), meanReward(group)]);
    }
  }
  const kindOf = (row) => (row.correct === 0 ? "never" : row.correct === row.replies ? "always" : "sometimes");
  const ofKind = (kind) => [...rows.values()].filter((row) => kindOf(row) === kind);
  return Object.fromEntries(KINDS_OF_PROMPT.map((kind) => [kind, { count: ofKind(kind).length, rows: ofKind(kind) }]));
}

const findPrompt = (prompts, row) => Object.values(prompts).flatMap((kind) => kind.rows).find((each) => each.row === row);

// A list for each kind of prompt, which stays open as it is filled anew.
function promptLists(follow) {
  const lists = KINDS_OF_PROMPT.map((kind) => make("details", { class: kind }, make("summary"), make("ul")));
  const note = make("p", { class: "note" });

  function item(row) {
    const tally = make("span", { class: "note" }, ` ${row.correct} of ${row.replies} right · ${row.row}`);
    return make("li", {}, button(row.prompt.slice(0, 200) || "(no text)", () => follow(row.row)), tally);
  }

  function fill(prompts, basis) {
    KINDS_OF_PROMPT.forEach((kind, place) => {
      const { count, rows } = prompts[kind];
      const listed = rows.slice(0, 200);
      const rest = count > listed.length ? [make("li", { class: "note" }, `and ${count - listed.length} more`)] : [];
      const [summary, list] = lists[place].children;
      summary.textContent = `${count} ${kind} solved`;
      list.replaceChildren(...listed.map(item), ...rest);
    });
    note.textContent = `Prompts, by whether a reply's correctness was 1, over ${basis}.`;
  }

  return { element: make("div", { class: "prompts" }, note, ...lists), fill };
}
