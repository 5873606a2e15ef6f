"""`inphase report`, as Chromium shows it."""

import shutil
import subprocess
from html.parser import HTMLParser
from types import SimpleNamespace

import inphase
import pytest
from edge_support import parity, read_metrics, read_replies, snapshot, write_rows
from image_support import image_rows, write_vision_model
from inphase.slime.stock import generate

MARKUP = '</script><img src=x onerror="document.title=1"><!-- &amp; {data} \u2028 <b>é'


class Page(HTMLParser):
    """Every element, with its attributes and all the text inside it."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.open = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append(SimpleNamespace(tag=tag, attributes=dict(attrs), text=""))
        if tag not in ("meta", "input"):
            self.open.append(self.elements[-1])

    def handle_endtag(self, tag):
        self.open.pop()

    def handle_data(self, data):
        for element in self.open:
            element.text += data

    def texts(self, tag):
        return [element.text for element in self.elements if element.tag == tag]


@pytest.fixture
def show(cli, tmp_path):
    def run(*runs, **options):
        if shutil.which("chromium") is None:
            pytest.skip("chromium is not installed")
        path = tmp_path / "report.html"
        status, _, errors = cli("report", *runs, out=path, **options)
        assert status == 0, errors
        command = ["chromium", "--headless", "--no-sandbox", "--enable-logging=stderr"]
        command += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        command += [f"--user-data-dir={tmp_path / 'browser'}", "--dump-dom", path.as_uri()]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
        assert "CONSOLE" not in result.stderr
        return Page(result.stdout)

    return run


def test_runs_side_by_side(show, job, sums, tmp_path):
    shared = job | {"reward": parity, "eval_data": sums, "steps": 3}
    inphase.train(**shared | {"out": tmp_path / "a"}, kl_loss_coef=0.1)
    inphase.train(**shared | {"out": tmp_path / "b"}, algorithm="ppo")
    before = snapshot(tmp_path / "a")
    page = show(tmp_path / "a", tmp_path / "b")
    assert snapshot(tmp_path / "a") == before

    captions = " ".join(page.texts("figcaption"))
    for title in ("Reward", "Held-out", "KL to the", "length", "against trainer", "each phase"):
        assert title in captions
    last = [read_metrics(tmp_path / name)[-1]["rollout/raw_reward"] for name in "ab"]
    legend = page.texts("figure")[0].rpartition("a ")[2].replace("at 3b ", "").split()
    assert [float(word) for word in legend[:2]] == pytest.approx(last, abs=1e-3)
    lines = [e.attributes["points"].split() for e in page.elements if e.tag == "polyline"]
    assert [len(line) for line in lines[:4]] == [3, 3, 2, 2]
    assert "--algorithmgrpoppo" in page.texts("tr")
    assert [e.tag for e in page.elements if e.attributes.keys() & {"src", "href"}] == []


def test_users_text_stays_text(show, job, tmp_path):
    async def reply(args, sample, sampling_params):
        sample = await generate(args, sample, sampling_params)
        sample.response = MARKUP
        return sample

    rows = write_rows(tmp_path / "<i>rows", [{"prompt": MARKUP, "label": {"a": MARKUP}}])
    out = tmp_path / "<u>run"
    inphase.train(**job | {"data": rows, "out": out}, reward=parity, generate_hook=reply)
    page = show(out)
    prompt, _, *replies = page.texts("pre")
    assert (prompt, replies) == (read_replies(out, 2)[0]["prompt"], [MARKUP] * 8)
    assert {element.tag for element in page.elements}.isdisjoint({"img", "b", "i", "u"})
    assert (page.texts("title"), page.texts("h3")) == (["inphase report"], ["<u>run"])


def test_a_prompts_images_stand_above_its_replies(show, job, tmp_path):
    """`show` fails if the page's content policy refuses one."""
    job |= {"model": write_vision_model(tmp_path / "model", "dense"), "batch_size": 1}
    job["data"] = write_rows(tmp_path / "rows.jsonl", image_rows(2)[1:])
    inphase.train(**job, reward=parity)
    shown = [e for e in show(job["out"]).elements if e.tag in ("img", "pre")]
    assert [e.tag for e in shown[:4]] == ["img", "img", "pre", "pre"]
    assert [e.attributes["src"] for e in shown[:2]] == read_replies(job["out"], 2)[0]["images"]


def test_a_run_that_is_still_writing_and_one_without_replies(show, job, tmp_path):
    inphase.train(**job, reward=parity)
    inphase.train(**job | {"out": tmp_path / "sft"}, algorithm="sft")
    for name in ("metrics.jsonl", "replies/step-000002.jsonl"):
        with (job["out"] / name).open("a") as file:
            file.write('{"step": 3, "tr')
    page = show(job["out"], tmp_path / "sft")
    assert "steps22" in page.texts("tr")
    assert "It has saved no replies." in page.texts("p")


def test_replies_are_thinned_to_their_room(show, job):
    inphase.train(**job | {"steps": 5}, reward=parity)
    size = (job["out"] / "replies/step-000005.jsonl").stat().st_size
    page = show(job["out"], replies_mib=3.5 * size / 2**20)
    assert page.texts("select")[1] == "135"


def test_refusals(cli, job, tmp_path):
    assert "is not the folder of a run" in cli("report", tmp_path, out=tmp_path / "a.html")[2]
    inphase.train(**job, reward=parity)
    metrics = job["out"] / "metrics.jsonl"
    assert "exists and is not a report" in cli("report", job["out"], out=metrics)[2]
    assert len(read_metrics(job["out"])) == 2
    assert "cannot write" in cli("report", job["out"], out=tmp_path / "absent/a.html")[2]
