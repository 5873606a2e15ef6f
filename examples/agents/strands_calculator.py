"""A Strands agent with a tool, against `inphase serve`. It needs `pip install strands-sglang`.

inphase serve --model Qwen/Qwen3-0.6B &
python examples/agents/strands_calculator.py Qwen/Qwen3-0.6B "What is 17 + 25?"
"""

import argparse
import asyncio

from strands import Agent, tool
from strands_sglang import SGLangClient, SGLangModel
from transformers import AutoTokenizer


@tool
def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


async def ask(url: str, model_name: str, question: str) -> tuple[str, SGLangModel]:
    async with SGLangClient(url, max_retries=2) as client:
        model = SGLangModel(
            client=client,
            tokenizer=AutoTokenizer.from_pretrained(model_name),
            sampling_params={"max_new_tokens": 1024, "temperature": 0},
        )
        answer = await Agent(model=model, tools=[add], callback_handler=None).invoke_async(question)
    return str(answer).strip(), model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    args = parser.parse_args()
    answer, model = asyncio.run(ask(args.url, args.model, args.question))
    print(answer)
    print(f"{sum(model.rollout.loss_mask)} of {len(model.rollout)} tokens were the model's")


if __name__ == "__main__":
    main()
