"""What a crew's ranks run. Importing this must stay quick."""

import io
import os
from contextlib import redirect_stdout
from pathlib import Path

import inphase
from inphase import cli
from inphase.config.options import LayoutOptions
from inphase.config.schema import options_of, with_defaults
from inphase.distributed.layouts import Layout
from inphase.distributed.ranks import join, rank_count


def nccl_connections():
    """How many this rank has made so far, by NCCL's own log."""
    log = Path(os.environ["NCCL_DEBUG_FILE"].replace("%p", str(os.getpid())))
    return log.read_text().count(" via ") if log.exists() else 0


def train_counting_connections(**options):
    """Returns NCCL's connections once the ranks have met, and after the job."""
    flags = {name: x for name, x in options.items() if name in options_of(LayoutOptions)}
    layout = Layout.checked(with_defaults(LayoutOptions, flags), rank_count(), options["model"])
    with join(layout, options["device"], float(options["collective_timeout"]), 2**18):
        before = nccl_connections()
    inphase.train(**options)
    return before, nccl_connections()


def sample(prompts, **options):
    groups = inphase.Trainer(**options).sample(prompts, n=4, max_new_tokens=10, stop_tokens=[])
    return [[(reply.tokens, reply.logprobs) for reply in group] for group in groups]


def sample_counting_graphs(prompts, **options):
    import torch

    with torch.profiler.profile() as profile:
        groups = sample(prompts, **options)
    return groups, sum(event.name == "cudaGraphLaunch" for event in profile.events())


class Screen:
    """An environment that answers once, with a screenshot."""

    def __init__(self, sample):
        from PIL import Image

        self.shots = [Image.new("RGB", (24, 16), (9 * sample.index % 256, 90, 200))]

    def step(self, message):
        return self.shots.pop() if self.shots else None


def command(words):
    """The exit status and the standard output of `inphase WORDS`."""
    with redirect_stdout(io.StringIO()) as out:
        return cli.main([*map(str, words)]), out.getvalue()
