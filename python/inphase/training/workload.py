"""What planning needs to know of a job's rows and files."""

from collections.abc import Sequence
from statistics import fmean

from inphase.config.options import TrainOptions
from inphase.data.dataset import MOST_ENCODED_AT_ONCE, Dataset, Example
from inphase.data.preferences import PreferenceExample
from inphase.hf.source import ModelSource
from inphase.planning.step import ANY_WORK, Workload

_PLANNED_ROWS = 256


def planned_work(options: TrainOptions, data: Dataset) -> Workload:
    """On a CPU only the state is planned."""
    if options.device != "cuda":
        return ANY_WORK
    return workload_of(options, data, evenly_spaced(data, _PLANNED_ROWS))


def least_weight_bytes(source: ModelSource) -> int:
    """Of the model in memory."""
    stored = sum(path.stat().st_size for path in source.folder.glob("*.safetensors"))
    in_16_bits = 2 * source.info.parameter_count
    return min(stored or in_16_bits, in_16_bits)


def evenly_spaced(data: Dataset, count: int) -> Sequence[Example]:
    """All rows of a small set, or else `count` of them."""
    examples = data.examples
    if len(examples) <= MOST_ENCODED_AT_ONCE:
        return examples
    return [examples[index * len(examples) // count] for index in range(count)]


def workload_of(options: TrainOptions, data: Dataset, examples: Sequence[Example]) -> Workload:
    """Every reply is taken to reach its limit."""
    rows = min(options.batch_size, len(data.examples))
    length = fmean(example.length for example in examples)
    longest = max(example.length + example.row.max_new_tokens for example in examples)
    if pairs := [each.packed_length for each in examples if isinstance(each, PreferenceExample)]:
        return Workload(rows, fmean(pairs), max(pairs))
    if options.is_offline:
        return Workload(rows, length, longest)
    limits = [example.row.max_new_tokens for example in examples]
    return Workload(rows, length, longest, options.group_size, fmean(limits), max(limits))
