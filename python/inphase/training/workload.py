"""A step's tokens for planning, from a sample of a set's rows."""

from collections.abc import Sequence
from statistics import fmean

from inphase.config.options import TrainOptions
from inphase.data.dataset import MOST_ENCODED_AT_ONCE, Dataset, Example
from inphase.data.preferences import PreferenceExample
from inphase.planning.step import Workload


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
