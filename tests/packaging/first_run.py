"""Follows docs/first-run.md word for word, in an environment that holds only what it installs."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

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
            right = right_answers(server.stdout.readline().strip())
        finally:
            server.terminate()
    assert right >= 5, right
    print(f"held-out reward from {before:.3f} to {after:.3f}; {right} of 20 served sums are right")


def worst_replies(report):
    """The rewards of the held-out replies that the page shows first."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(report.as_uri())
        page.locator("[name=set]").select_option(index=1)
        page.locator("[name=order]").select_option("worst first")
        return [float(x.split()[1]) for x in page.locator(".reply .note").all_text_contents()]


def right_answers(url):
    """Of 20 sums."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    ask = {"model": client.models.list().data[0].id, "max_tokens": 5, "temperature": 0}
    return sum(
        client.completions.create(prompt=f"{a} + {b} =", **ask).choices[0].text.strip()
        == str(a + b)
        for a in range(11, 61, 10)
        for b in (12, 23, 34, 45)
    )
