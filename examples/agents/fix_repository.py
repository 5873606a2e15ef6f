"""mini-swe-agent fixes a tiny repository, and is rewarded by its tests.

It needs `pip install mini-swe-agent`, and bubblewrap. The model's commands and the tests run with
no network and none of the host's variables, and can write only to the repository.

inphase train --model Qwen/Qwen3.5-0.8B --data examples/agents/repositories.jsonl --out runs/swe \\
    --agent examples/agents/fix_repository.py:agent --max-turns 8
"""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from inphase import Sample

os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or it fetches a price list
os.environ.setdefault("MSWEA_SILENT_STARTUP", "1")
os.environ.setdefault("MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT", "1")

import litellm
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.extra.bubblewrap import BubblewrapEnvironment
from minisweagent.exceptions import Submitted
from minisweagent.models.litellm_model import LitellmModel

if shutil.which("bwrap") is None:
    raise RuntimeError("the model's commands need bubblewrap, which is not installed")

SYSTEM = "Fix the repository. Then run: echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
SANDBOX = [
    *("--unshare-all", "--die-with-parent", "--new-session", "--clearenv"),
    *("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--setenv", "PATH", "/usr/bin:/bin"),
    *(
        word
        for path in ("/usr", "/bin", "/lib", "/lib64")
        for word in ("--ro-bind-try", path, path)
    ),
]


def agent(sample: Sample, url: str) -> float:
    """A row's metadata has the repository's `files`, and a `test` that the model never sees."""
    with tempfile.TemporaryDirectory() as repository:
        for name, text in sample.metadata["files"].items():
            Path(repository, Path(name).name).write_text(text)
        shell = BubblewrapEnvironment(cwd=repository, wrapper_args=SANDBOX, timeout=10)
        if (trial := shell.execute({"command": "true"}))["returncode"] != 0:
            raise RuntimeError(f"the sandbox does not work: {trial['output']}")
        model = LitellmModel(
            model_name="openai/policy",
            model_kwargs={"api_base": url, "api_key": "unused"},
            cost_tracking="ignore_errors",
        )
        solver = DefaultAgent(model, shell, system_template=SYSTEM, instance_template="{{ task }}")
        with suppress(litellm.BadRequestError):  # the episode has run out of turns or of context
            solver.run(str(sample.prompt))
        try:
            return float(shell.execute({"command": sample.metadata["test"]})["returncode"] == 0)
        except Submitted:  # the model has made the test print that signal
            return 0.0
