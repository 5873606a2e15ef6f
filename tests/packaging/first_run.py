"""Follows docs/first-run.md word for word, in an environment that holds only what it installs."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from statistics import fmean

import openai
from playwright.sync_api import sync_playwright

PAGE = Path(__file__).parents[2] / "docs" / "first-run.md"
COMPILES = "pip install reasoning-gym"  # the one step that the page says needs a compiler


def follow_the_page(installation):
    blocks = re.findall(r"^```sh\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    *earlier, serve = "".join(blocks).replace("\\\n", "").splitlines()
    printed = [
        installation.run("sh", "-c", command, with_compilers=command == COMPILES).stdout
        for command in earlier
    ]
    assert "with kernels for CUDA" in printed[1]

    lines = (installation.folder / "runs/sums/metrics.jsonl").read_text().splitlines()
    before = json.loads(lines[0])["eval/before/chain_sum"]
    after = json.loads(lines[-1])["eval/chain_sum"]
    assert after > before + 0.15, (before, after)

    worst = worst_replies(installation.folder / "report.html")
    assert worst[0] == min(worst) < 0.5

    settings = {"cwd": installation.folder, "env": installation.environment, "text": True}
    command = [*shlex.split(serve), "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **settings) as server:
        try:
            url = server.stdout.readline().strip()
            right = right_answers(url)
            repeated = share_repeated(url, installation.folder / "runs/sums/held-out")
        finally:
            server.terminate()
    assert right >= 5, right
    assert repeated >= 0.9, repeated  # which shows that the trained model is the one served
    print(f"held-out reward from {before:.3f} to {after:.3f}; {right} of 20 served sums are right")
    print(f"the server repeats {repeated:.0%} of the held-out replies")


def worst_replies(report):
    """The rewards of the held-out replies that the page shows first."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(report.as_uri())
        page.locator("[name=set]").select_option(index=1)
        page.locator("[name=order]").select_option("worst first")
        return [float(x.split()[1]) for x in page.locator(".reply .note").all_text_contents()]


def completer(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    ask = {"model": "sums", "max_tokens": 5, "temperature": 0}
    return lambda prompt: client.completions.create(prompt=prompt, **ask).choices[0].text


def share_repeated(url, held_out):
    """Of the run's last held-out replies, those that the server gives too."""
    groups = map(json.loads, max(held_out.iterdir()).read_text().splitlines())
    complete = completer(url)
    return fmean(complete(x["prompt"]) == x["replies"][0]["response"] for x in groups)


def right_answers(url):
    """Of 20 sums, in the page's wording. A full stop may follow the number."""
    wording = re.search(r'^prompt = "(.*: )', PAGE.read_text(), re.MULTILINE)[1]
    complete = completer(url)
    return sum(
        complete(f"{wording}{a} + {b} =").strip() in (f"{a + b}", f"{a + b}.")
        for a in range(11, 61, 10)
        for b in (12, 23, 34, 45)
    )
