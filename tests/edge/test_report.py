"""`inphase report`, as Chromium shows it."""

import shutil
import signal
import subprocess
import urllib.error
import urllib.request

import inphase
import pytest
from edge_support import (
    ROOT,
    parity,
    read_metrics,
    read_replies,
    snapshot,
    start_python,
    write_rows,
)
from image_support import image_rows, write_vision_model
from inphase.slime.stock import generate
from playwright.sync_api import expect, sync_playwright

MARKUP = '</script><img src=x onerror="document.title=1"><!-- &amp; {data} \u2028 <b>é'
LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium")) is None:
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=program, args=offline)


@pytest.fixture
def page(browser):
    """The test fails if the page raises, or if its content policy refuses anything."""
    faults = []
    with browser.new_page(viewport=LAPTOP) as page:
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        yield page
    assert [fault for fault in faults if "ERR_CONNECTION" not in str(fault)] == []


@pytest.fixture
def show(cli, page, tmp_path):
    def run(*runs, **options):
        path = tmp_path / "report.html"
        status, _, errors = cli("report", *runs, out=path, **options)
        assert status == 0, errors
        page.goto(path.as_uri())
        return page

    return run


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def rewards_shown(page):
    return [float(text.split()[1]) for text in texts(page, ".reply .note")]


def by_label(sample):
    """Labels 0 and 1 are never solved, 2 is by every other reply, and the rest always."""
    return float(sample.label > 2 or (sample.label == 2 and sample.index % 2))


@pytest.fixture(scope="module")
def mixed_run(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    rows = [
        {"prompt": f"{'odd' if n % 2 else 'even'} {'long' * 40} {n}=", "label": n}
        | {"data_source": "small" if n < 3 else "large"}
        for n in range(6)
    ]
    data = write_rows(folder / "rows.jsonl", rows)
    reward = {"right": by_label, "place": {"reward": lambda x: x.index % 4, "weight": 0.1}}
    options = {"steps": 3, "batch_size": 6, "group_size": 4, "max_new_tokens": 6, "save_groups": 3}
    options |= {"eval_data": data, "eval_every": 1, "shuffle": False, "device": "cpu"}
    inphase.train(model=model_dir, data=data, out=folder / "run", reward=reward, **options)
    return folder / "run"


def test_runs_side_by_side(show, job, sums, tmp_path):
    shared = job | {"reward": parity, "eval_data": sums, "steps": 3}
    inphase.train(**shared | {"out": tmp_path / "a"}, kl_loss_coef=0.1)
    inphase.train(**shared | {"out": tmp_path / "b"}, algorithm="ppo")
    before = snapshot(tmp_path / "a")
    page = show(tmp_path / "a", tmp_path / "b")
    assert snapshot(tmp_path / "a") == before

    captions = " ".join(texts(page, "figcaption"))
    titles = "Reward", "Held-out", "KL to the", "length", "against trainer", "each phase"
    assert [title for title in (*titles, "no signal") if title not in captions] == []
    last = [read_metrics(tmp_path / name)[-1]["rollout/raw_reward"] for name in "ab"]
    legend = texts(page, ".legend > span")[:2]
    assert [float(text.split()[1]) for text in legend] == pytest.approx(last, abs=1e-3)
    lines = [line.get_attribute("points").split() for line in page.locator("polyline").all()]
    assert [len(line) for line in lines[:4]] == [3, 3, 2, 2]
    assert "--algorithmgrpoppo" in texts(page, "tr")
    assert page.locator("[src], [href]:not([href='data:,'])").count() == 0


def test_each_number_is_plotted_and_by_data_source(show, mixed_run):
    page = show(mixed_run)
    captions = texts(page, "figcaption")
    assert {"Part of the reward reward/right", "Part of the reward reward/place"} <= {*captions}
    assert "Part of the held-out reward eval/rows-reward/right" in captions
    assert "Held-out rows: reward, by data source run" in captions
    figure = page.locator("figure").nth(captions.index("reward/right, by data source run"))
    assert texts(figure, ".legend > span") == ["large 1 at 3", "small 0.1667 at 3"]


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_replies_are_filtered_and_a_prompt_is_followed(show, page, mixed_run, viewport):
    page.set_viewport_size(viewport)
    show(mixed_run)
    status = page.locator(".status")
    expect(status).to_have_text("12 replies in 3 groups.")
    page.locator("[name=step]").select_option("all")
    expect(status).to_have_text("36 replies in 9 groups.")
    page.get_by_text("Show more").click()
    assert page.locator(".group").count() == 9
    page.locator("[name=order]").select_option("best first")
    assert rewards_shown(page)[:4] == [1.3, 1.1, 0.2, 0]

    page.locator("[name=least]").fill("0.2")
    page.locator("[name=most]").fill("1.2")
    page.locator("[name=prompt]").fill("EVEN")
    assert sorted(set(rewards_shown(page))) == [0.2, 0.3, 1.1]
    page.locator("[name=least]").fill("")
    page.locator("[name=most]").fill("")
    page.locator("[name=prompt]").fill("")
    saved = [x for n in (1, 2, 3) for group in read_replies(mixed_run, n) for x in group["replies"]]
    letter = next(c for reply in saved for c in reply["response"] if c.isascii() and c.islower())
    page.locator("[name=text]").fill(letter)
    count = sum(letter in reply["response"].lower() for reply in saved)
    assert 0 < count < len(saved)
    expect(status).to_contain_text(f"{count} replies in")

    # These count all six rows, of which the replies of three were saved.
    assert texts(page, "summary") == ["2 never solved", "1 sometimes solved", "3 always solved"]
    page.get_by_text("1 sometimes solved").click()
    assert "6 of 12 right" in texts(page, ".sometimes li")[0]
    page.locator(".sometimes li button").click()
    assert [text[:6] for text in texts(page, ".prompt .note")] == ["step 1", "step 2", "step 3"]
    assert texts(page, ".label pre") == ["2"] * 3
    assert texts(page, "#replies .legend") == ["mean reward 0.65 at 3"]
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]

    page.locator("[name=set]").select_option("held-out: rows")
    page.get_by_text("Over time").last.click()
    assert [text[:6] for text in texts(page, ".prompt .note")] == [f"step {n}" for n in range(4)]
    page.get_by_text("Back to all prompts").click()
    expect(status).to_have_text("6 replies in 6 groups.")


def test_it_follows_a_run_and_keeps_the_readers_choices(page, job):
    inphase.train(**job, reward=parity)
    words = "-m", "inphase", "report", str(job["out"]), "--follow"
    with start_python(*words, stdout=subprocess.PIPE) as server:
        try:
            url = server.stdout.readline().strip()
            page.goto(url)
            page.locator("[name=order]").select_option("worst first")
            page.locator("[name=prompt]").fill("=")
            expect(page.locator("tbody td").first).to_have_text("2")
            inphase.train(**job | {"steps": 4}, reward=parity)
            expect(page.locator("tbody td").first).to_have_text("4", timeout=30_000)
            expect(page.locator(".prompt .note").first).to_contain_text("step 4", timeout=30_000)
            expect(page.locator("[name=prompt]")).to_be_focused()
            expect(page.locator("[name=order]")).to_have_value("worst first")
            with pytest.raises(urllib.error.HTTPError, match="404"):
                urllib.request.urlopen(url.rsplit("/", 2)[0] + "/data")
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 130
    expect(page.locator("#following")).to_contain_text("Not up to date", timeout=30_000)


def test_users_text_stays_text(show, job, tmp_path):
    async def reply(args, sample, sampling_params):
        sample = await generate(args, sample, sampling_params)
        sample.response = MARKUP
        return sample

    rows = [{"prompt": MARKUP, "label": {"a": MARKUP}, "data_source": MARKUP}]
    data, out = write_rows(tmp_path / "<i>rows", rows), tmp_path / "<u>run"
    options = {"reward": lambda x: {"r": parity(x), MARKUP: 1}, "reward_key": "r"}
    inphase.train(**job | {"data": data, "out": out}, **options, generate_hook=reply)
    page = show(out)
    page.get_by_text("Over time").click()
    prompt, _, *replies = texts(page, ".group:last-child pre")
    assert (prompt, replies) == (read_replies(out, 2)[0]["prompt"], [MARKUP] * 8)
    assert texts(page, "li button") == [MARKUP]
    assert page.locator("img, b, i, u").count() == 0
    assert (page.title(), texts(page, "h3")) == ("inphase report", ["<u>run"])


def test_an_episode_is_shown_turn_by_turn(show, job):
    class Twice:
        def __init__(self, sample):
            self.answers = [None, MARKUP]

        def step(self, message):
            return self.answers.pop()

    inphase.train(**job | {"steps": 1}, environment=Twice, reward=parity)
    page = show(job["out"])
    turns = read_replies(job["out"], 1)[0]["replies"][0]["transcript"]
    first = page.locator(".reply").first
    assert texts(first, ".sampled") == [turn["text"] for turn in turns[1::2]]
    assert MARKUP in texts(first, ".given")[1]


def test_the_results_of_eval(show, cli, job, tmp_path):
    options = {"model": job["model"], "data": job["data"], "max_new_tokens": 2, "reward": "exact"}
    assert cli("eval", **options, out=tmp_path / "scored")[0] == 0
    page = show(tmp_path / "scored")
    assert "score/rows10" in texts(page, "tr")
    assert texts(page, ".status") == ["10 replies in 10 groups."]


def test_a_prompts_images_stand_above_its_replies(show, job, tmp_path):
    job |= {"model": write_vision_model(tmp_path / "model", "dense"), "batch_size": 1}
    job["data"] = write_rows(tmp_path / "rows.jsonl", image_rows(2)[1:])
    inphase.train(**job, reward=parity)
    shown = show(job["out"]).locator("img, pre").evaluate_all("all => all.map(x => x.src ?? 'pre')")
    assert shown[:4] == [*read_replies(job["out"], 2)[0]["images"], "pre", "pre"]


def test_a_run_that_is_still_writing_and_one_without_replies(show, job, tmp_path):
    inphase.train(**job, reward=parity)
    inphase.train(**job | {"out": tmp_path / "sft"}, algorithm="sft")
    for name in ("metrics.jsonl", "replies/step-000002.jsonl", "prompts/rank-00000.jsonl"):
        with (job["out"] / name).open("a") as file:
            file.write('{"step": 3, "tr')
    page = show(job["out"], tmp_path / "sft")
    assert "steps22" in texts(page, "tr")
    assert "It has saved no replies." in texts(page, "p")


def test_a_stored_run_of_the_release_opens(show):
    run = ROOT / "tests/edge/stored_runs/version_1/run"
    page = show(run)
    groups = read_replies(run, 2)
    assert texts(page, ".reply pre")[0] == groups[0]["replies"][0]["response"]
    rows = {group["row"] for step in (1, 2) for group in read_replies(run, step)}
    assert sum(int(text.split()[0]) for text in texts(page, "summary")) == len(rows)


def test_replies_are_thinned_to_their_room(show, job):
    inphase.train(**job | {"steps": 5}, reward=parity)
    size = (job["out"] / "replies/step-000005.jsonl").stat().st_size
    page = show(job["out"], replies_mib=3.5 * size / 2**20)
    assert texts(page, "[name=step] option") == ["latest", "all", "1", "3", "5"]
    page = show(job["out"], replies_mib=0.6 * size / 2**20)
    assert "2 groups. A part of one step" in texts(page, ".status")[0]
    assert "need more room" in texts(show(job["out"], replies_mib=0), ".status")[0]


def test_refusals(cli, job, tmp_path):
    assert "is not the folder of a run" in cli("report", tmp_path, out=tmp_path / "a.html")[2]
    inphase.train(**job, reward=parity)
    metrics = job["out"] / "metrics.jsonl"
    assert "exists and is not a report" in cli("report", job["out"], out=metrics)[2]
    assert len(read_metrics(job["out"])) == 2
    assert "cannot write" in cli("report", job["out"], out=tmp_path / "absent/a.html")[2]
    assert "--port is for --follow" in cli("report", job["out"], port=1)[2]
