"""The example, with the harness's own command line and agent, but without its containers."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from edge_support import ROOT
from serving_support import running

WITHOUT_CONTAINERS = """
import json, runpy, sys
from unittest.mock import Mock
from terminal_bench.agents.agent_factory import AgentFactory
from terminal_bench.cli.tb import runs

def harness(agent_name, model_name, agent_kwargs, task_ids, **others):
    settings = agent_kwargs | {"model_name": model_name, "max_episodes": 2}
    agent = AgentFactory.get_agent(agent_name, **settings)
    terminal = Mock(
        get_incremental_output=lambda: "$ ",
        capture_pane=lambda **options: "$ ",
        get_asciinema_timestamp=lambda: 0,
    )
    result = agent.perform_task("Say hello.", terminal)
    print(json.dumps([task_ids, agent._get_model_context_limit(), result.total_output_tokens]))
    sys.exit(0)

runs.Harness = harness
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.skipif(not shutil.which("tb"), reason="Terminal-Bench's tb is not on PATH")
def test_the_harnesss_agent_talks_to_the_server_and_knows_its_context(tool_user, tmp_path):
    model = shutil.copytree(tool_user, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 20_000}))
    python = Path(shutil.which("tb")).with_name("python")
    example = [ROOT / "examples/agents/terminal_bench.py", "--task-id", "hello-world"]
    with running(model, key="sesame") as server:
        variables = {"INPHASE_URL": server.url, "INPHASE_API_KEY": "sesame"}
        result = subprocess.run(
            [python, "-c", WITHOUT_CONTAINERS, *example],
            env=os.environ | variables | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
    assert result.returncode == 0, result.stderr
    tasks, context, tokens = json.loads(result.stdout.splitlines()[-1])
    assert (tasks, context) == (["hello-world"], 20_000)
    assert tokens >= 2
