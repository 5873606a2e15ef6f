"""A verifiers environment of two turns, over endless tasks."""

import itertools

import verifiers.v1 as vf


class Task(vf.Task[vf.TaskData]):
    pass


class Taskset(vf.Taskset[Task]):
    INFINITE = True

    def load(self):
        return (Task(vf.TaskData(prompt=f"Question {n}?")) for n in itertools.count())


class Config(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class Env(vf.Env[Config]):
    async def run(self, task, agents):
        async with agents.player.interaction(task) as interaction:
            first = await interaction.turn()
            second = await interaction.turn("Sure?")
        interaction.trace.record_reward("length", len(first.last_reply + second.last_reply), 1.0)


__all__ = ["Env", "Taskset"]
