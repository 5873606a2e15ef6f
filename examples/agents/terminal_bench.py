"""Terminal-Bench against `inphase serve`. Further arguments go to `tb run`.

The harness runs the model's commands in its containers, so this needs Docker, and an environment of
Python 3.12 or later with `pip install terminal-bench`. That need not be the one with inphase.

    inphase serve --model runs/first/model &
    python examples/agents/terminal_bench.py --task-id hello-world
"""

import json
import os
import sys
import urllib.request

import litellm
from terminal_bench.cli.tb.main import app

URL = os.environ.get("INPHASE_URL", "http://127.0.0.1:30000") + "/v1"
KEY = os.environ.get("INPHASE_API_KEY") or "unused"


def context_length() -> int:
    request = urllib.request.Request(f"{URL}/models", headers={"Authorization": f"Bearer {KEY}"})
    with urllib.request.urlopen(request, timeout=60) as response:
        return json.load(response)["data"][0]["max_model_len"]


def main() -> None:
    # The agent takes an unknown model to have a million tokens, and would never summarise in time.
    limits = dict.fromkeys(("max_tokens", "max_output_tokens"), context_length())
    litellm.register_model({"policy": {**limits, "litellm_provider": "openai", "mode": "chat"}})
    os.environ["OPENAI_API_KEY"] = KEY
    agent = ["--agent=terminus-2", "--model=openai/policy", f"--agent-kwarg=api_base={URL}"]
    app(["run", "--dataset=terminal-bench-core==0.1.1", *agent, *sys.argv[1:]])


if __name__ == "__main__":
    main()
