"""A verifiers taskset of one turn."""

import verifiers.v1 as vf


class Data(vf.TaskData):
    vowel: str


class Task(vf.Task[Data]):
    @vf.reward(weight=0.5)
    async def has_vowel(self, trace: vf.Trace) -> float:
        return float(self.data.vowel in trace.last_reply)

    @vf.reward
    async def length(self, trace: vf.Trace) -> float:
        return len(trace.last_reply)


class Config(vf.TasksetConfig):
    vowels: str = "aeiou"


class Taskset(vf.Taskset[Task, Config]):
    def load(self):
        for vowel in self.config.vowels:
            yield Task(Data(prompt=f"Say {vowel}.", system_prompt="Obey.", vowel=vowel))


__all__ = ["Taskset"]
