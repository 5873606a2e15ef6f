"""A verifiers taskset with a tool, which runs in a server of its own."""

from typing import Literal

import verifiers.v1 as vf


class Doors(vf.Toolset[vf.ToolsetConfig]):
    @vf.tool
    def open(self, door: Literal["L", "R"]) -> str:
        """Opens a door."""
        return "gold" if door == "L" else "dust"


class Task(vf.Task[vf.TaskData]):
    @classmethod
    def toolsets(cls, config):
        return [Doors(vf.ToolsetConfig())]

    @vf.reward
    async def found_gold(self, trace: vf.Trace) -> float:
        return float(any("gold" in str(message.content) for message in trace.tool_messages))


class Taskset(vf.Taskset[Task]):
    def load(self):
        return [Task(vf.TaskData(prompt="Find the treasure."))]


__all__ = ["Taskset"]

if __name__ == "__main__":
    Doors.run()
