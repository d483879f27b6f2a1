"""Put chunks into one record on the device and run the model on it, from a graph where their size has one."""

import bisect
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from narrowcast.engine.cache import Cache
from narrowcast.engine.model import Batch, Output
from narrowcast.engine.scheduler import LONGEST_STEP
from narrowcast.engine.sequence import Chunk
from narrowcast.ops.recurrent import Slots
from narrowcast.ops.step import Paging
from narrowcast.runtime.dispatch import record_kernels
from narrowcast.runtime.graph import Graphs

_MOST_CAPTURED = 2048  # tokens; over more, even a mixture of experts keeps a GPU about as busy as Python
_MOST_CAPTURED_ON_A_CPU = 16  # such a graph keeps all that the pass makes
_MOST_GRAPHS = 128
_READ_THE_RECORD = ("attention", "write_cache", "short_conv", "recurrence")  # their twins do that on the host
_TOKEN_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, *range(128, 512, 64), *range(512, _MOST_CAPTURED + 1, 128))


class Size(NamedTuple):
    """All that Python sees of a pass, and so what a graph is kept by."""

    tokens: int
    rows: int
    wanted: int
    longest: int  # of the rows' tokens, or more
    width: int  # of the page tables
    horizon: int
    is_start: bool  # of texts whose states are copied
    has_vectors: bool


class Record(NamedTuple):
    """The numbers of one pass, as views of one buffer, so that one copy brings them to the device."""

    buffer: Tensor
    tokens: Tensor
    positions: Tensor
    offsets: Tensor
    wanted: Tensor
    sources: Tensor
    old_slots: Tensor
    new_slots: Tensor
    ends: Tensor  # these five are int32
    counts: Tensor
    lengths: Tensor
    starts: Tensor
    tables: Tensor


class Pass(NamedTuple):
    chunks: list[Chunk]
    logits: Tensor  # for the wanted tokens of each in turn. Like the next, good until the next pass.
    hidden: list[Tensor | None]  # for each chunk
    is_warm: bool  # nothing was compiled or captured for it


class _Graph:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.numbers = np.zeros(len(record.buffer), np.int32)  # the record on the host, and its fields
        wide = sum(map(len, record[1:8]))
        fields = (self.numbers[: 2 * wide].view(np.int64), record[1:8]), (self.numbers[2 * wide :], record[8:])
        self.fields = [
            each for whole, parts in fields for each in np.split(whole, np.cumsum(list(map(len, parts[:-1]))))
        ]
        self.vectors: Tensor | None = None
        self.runs = 0
        self.may_capture = True
        self.captured: tuple[Output, Callable[[], None]] | None = None


class Runner:
    def __init__(self, cache: Cache) -> None:
        self.cache, self.model, self.device = cache, cache.model, cache.model.device
        self._is_gpu = self.device.type == "cuda"
        # Surplus tokens let passes of many sizes share a graph, and cost a GPU next to nothing.
        self.pads = self._is_gpu and self.model.can_capture and self.model.rows == "ragged"
        self.pads &= not self.model.mixes_tokens
        self._copies_states = bool(self.model.states) and not self.model.takes_slots
        self._forget_graphs()

    def padded(self, tokens: int) -> int:
        is_padded = self.pads and tokens <= _MOST_CAPTURED
        return _TOKEN_SIZES[bisect.bisect_left(_TOKEN_SIZES, tokens)] if is_padded else tokens

    def width_for(self, length: int) -> int:
        """On a GPU, attention is cut into blocks by its tables' width."""
        pages, width = self.cache.pages_for(length), 8 if self._is_gpu else 32
        while width < pages:
            width *= 4
        return 1 if pages == 1 and self._is_gpu else width

    def run(self, chunks: list[Chunk], picks: Tensor | None = None) -> Pass:
        """Nothing waits for the device. `picks` has the tokens of the chunks that have a source."""
        if self._version != self.cache.version:
            self._forget_graphs()
        if not torch.is_inference_mode_enabled() and not torch.is_grad_enabled():
            return self._run(chunks, picks)
        # A later call may be outside inference mode, and could then not write what graphs keep.
        with torch.inference_mode(False), torch.no_grad():
            return self._run(chunks, picks)

    def _run(self, chunks: list[Chunk], picks: Tensor | None) -> Pass:
        if len(chunks) == 1:
            return self._run_alike(chunks, picks)
        # Beside a prompt, attention gives a row one block, and starts the last first. So those should be the longest.
        by_length = self.pads and max(len(chunk.tokens) for chunk in chunks) > LONGEST_STEP
        kinds: dict[tuple[int, ...], list[Chunk]] = {}
        for chunk in sorted(chunks, key=lambda chunk: (chunk.source is None, by_length and chunk.end)):
            kinds.setdefault(self._kind(chunk), []).append(chunk)
        groups = [kinds[kind] for kind in sorted(kinds)]
        chunks = [chunk for group in groups for chunk in group]
        if len(groups) == 1:
            return self._run_alike(chunks, picks)
        passes = [_copied(self._run_alike(group, picks)) for group in groups]
        logits = [each.logits for each in passes if len(each.logits)] or [passes[0].logits]
        hidden = [hidden for each in passes for hidden in each.hidden]
        return Pass(chunks, torch.cat(logits), hidden, all(each.is_warm for each in passes))

    def _forget_graphs(self) -> None:
        self._graphs: dict[Size, _Graph] = {}  # the least recently used first
        self._capturer, self._version = Graphs(self.device), self.cache.version

    def _kind(self, chunk: Chunk) -> tuple[int, ...]:
        """Chunks of one kind can pass through the model together."""
        rows, sequence = self.model.rows, chunk.sequence
        return (
            id(sequence.prefill.write) if sequence.prefill and chunk.is_prefill else 0,
            chunk.has_vectors,
            sequence.text.horizon,
            self._copies_states and chunk.start == 0,
            0 if rows == "ragged" or chunk.is_prefill else len(chunk.tokens),
            chunk.start + sequence.padding if rows == "aligned" else 0,
        )

    def _run_alike(self, chunks: list[Chunk], picks: Tensor | None) -> Pass:
        if (prefill := chunks[0].sequence.prefill) is not None and chunks[0].is_prefill:
            logits = prefill.write(self.cache, [chunk.sequence for chunk in chunks])
            logits = torch.empty(0) if logits is None else logits[[bool(chunk.picks) for chunk in chunks]]
            return Pass(chunks, logits, [None] * len(chunks), False)
        size, counts = self._measure(chunks)
        graph = self._graph_for(size)
        graph.record.buffer.copy_(self._numbers(graph, chunks, size, counts), non_blocking=True)
        if picks is not None and (sources := [chunk.source for chunk in chunks if chunk.source is not None]):
            count = len(sources)
            fed = picks[:count] if sources == list(range(count)) else picks[graph.record.sources[:count]]
            torch.clamp(fed, min=0, out=graph.record.tokens[:count])  # a failed pick must not index the embedding
        begins = list(itertools.accumulate(counts, initial=0))
        if size.has_vectors:
            self._fill_vectors(graph, size, chunks, begins)
        is_warm = graph.captured is not None or (graph.runs > 0 and not graph.may_capture)
        output = self._replay(graph, size)
        hidden = [
            None if output.hidden is None else output.hidden[begin : begin + len(chunk.tokens)]
            for begin, chunk in zip(begins, chunks, strict=False)
        ]
        logits = output.logits
        if size.longest == 1 and not all(chunk.wanted for chunk in chunks):
            logits = logits[graph.record.wanted]
        return Pass(chunks, logits[: sum(chunk.wanted for chunk in chunks)], hidden, is_warm)

    def _measure(self, chunks: list[Chunk]) -> tuple[Size, list[int]]:
        """With each row's number of tokens. Padding follows a row's own, where nothing sees it, or is a row."""
        counts, wanted = [len(chunk.tokens) for chunk in chunks], max(sum(chunk.wanted for chunk in chunks), 1)
        tokens, longest = sum(counts), max(counts)
        if longest == 1:
            counts += [1] * (self.padded(tokens) - tokens)
            wanted = len(counts)
        elif self.pads and tokens <= _MOST_CAPTURED:
            fed = sum(chunk.source is not None for chunk in chunks)  # their tokens must stay side by side
            each, more = divmod(self.padded(max(tokens, 4)) - tokens, len(counts) - fed)
            counts[fed:] = [count + each + (row < more) for row, count in enumerate(counts[fed:])]
            longest = min(LONGEST_STEP, sum(counts)) if max(counts) <= LONGEST_STEP else sum(counts)
            wanted = sum(counts) if sum(counts) <= 2 * LONGEST_STEP else 1 << (wanted - 1).bit_length()
            counts += [0] * ((1 << (len(counts) - 1).bit_length()) - len(counts))
        first = chunks[0]
        width = self.width_for(max(chunk.start + count for chunk, count in zip(chunks, counts, strict=False)))
        is_start = self._copies_states and first.start == 0
        size = Size(
            sum(counts), len(counts), wanted, longest, width, first.sequence.text.horizon, is_start, first.has_vectors
        )
        return size, counts

    def _graph_for(self, size: Size) -> _Graph:
        if (graph := self._graphs.pop(size, None)) is None:
            wide = [size.tokens] * 3 + [size.wanted] + [size.rows] * 3
            narrow = [size.rows] * 4 + [len(self.cache.pools) * size.rows * size.width]
            buffer = torch.empty(2 * sum(wide) + sum(narrow), dtype=torch.int32, device=self.device)
            longs, ints = buffer.split([2 * sum(wide), sum(narrow)])
            graph = _Graph(Record(buffer, *longs.view(torch.int64).split(wide), *ints.split(narrow)))
            is_small = size.tokens <= (_MOST_CAPTURED if self._is_gpu else _MOST_CAPTURED_ON_A_CPU)
            recurs = self.pads or (size.longest <= LONGEST_STEP and not size.is_start)
            graph.may_capture = self.model.can_capture and is_small and recurs
        if size.longest <= LONGEST_STEP or graph.may_capture:
            self._graphs[size] = graph
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        return graph

    def _numbers(self, graph: _Graph, chunks: list[Chunk], size: Size, counts: list[int]) -> Tensor:
        """The record's buffer, on the host."""
        graph.numbers.fill(0)
        tokens, positions, offsets, wanted_tokens, sources, old_slots, new_slots, *narrow = graph.fields
        ends, real_counts, lengths, starts, tables = narrow
        tables = tables.reshape(-1, size.rows, size.width)
        # By field and not by row, since each call of numpy's costs as much as a row's Python.
        sequences, rows, ends[:] = [chunk.sequence for chunk in chunks], len(chunks), list(itertools.accumulate(counts))
        described = [
            (chunk.start, len(chunk.tokens), chunk.wanted, chunk.source or 0, each.position_shift, each.padding)
            for chunk, each in zip(chunks, sequences, strict=True)
        ]
        start, own, wanted, sources[:rows], shift, padding = np.array(described).T
        begin = np.array([0, *counts[: rows - 1]]).cumsum()
        places, indices = _ranges(begin, own), _ranges(start, own)
        tokens[places] = [token for chunk in chunks for token in chunk.tokens]
        positions[places], offsets[places] = indices + shift.repeat(own), indices + padding.repeat(own)
        wanted_tokens[: wanted.sum()], lengths[:rows] = _ranges(begin + own - wanted, wanted), start + counts[:rows]
        if attention_chunk := self.model.attention_chunk:
            starts[:rows] = start - start % attention_chunk
        if self.model.states:
            real_counts[:rows], new_slots[:rows] = own, [each.text.states[-1].slot for each in sequences]
            old_slots[:rows] = [chunk.sequence.text.states[-2].slot if chunk.start else 0 for chunk in chunks]
        for row, sequence in enumerate(sequences):
            for table, pages in enumerate(sequence.text.pages.values()):
                tables[table, row, : len(pages)] = pages
        host = torch.from_numpy(graph.numbers)
        return host.pin_memory() if self._is_gpu else host

    def _fill_vectors(self, graph: _Graph, size: Size, chunks: list[Chunk], begins: list[int]) -> None:
        for chunk, begin in zip(chunks, begins, strict=False):
            assert chunk.sequence.vectors is not None
            vectors = chunk.sequence.vectors.read(chunk.start, chunk.end)
            if graph.vectors is None:
                graph.vectors = vectors.new_zeros((size.tokens, vectors.shape[1]), device=self.device)
            graph.vectors[begin : begin + len(vectors)] = vectors

    def _replay(self, graph: _Graph, size: Size) -> Output:
        graph.runs += 1
        if graph.captured is not None:
            output, replay = graph.captured
            replay()
        elif graph.runs > 1 and graph.may_capture:
            output, repeat = self._capturer.capture(lambda: self._forward(graph, size))
            graph.captured, graph.may_capture = repeat and (output, repeat), repeat is not None
        elif graph.may_capture and self._is_gpu:  # the first run compiles and checks kernels, as a capture may not
            with record_kernels() as kernels:
                output = self._forward(graph, size)
            graph.may_capture = not any(each.is_reference and each.op in _READ_THE_RECORD for each in kernels)
        else:
            output = self._forward(graph, size)
        return output

    def _forward(self, graph: _Graph, size: Size) -> Output:
        record, cache = graph.record, self.cache
        tables = record.tables.view(-1, size.rows, size.width)
        paging = {
            window: Paging(table, record.ends, size.longest) for window, table in zip(cache.pools, tables, strict=True)
        }
        layers = {
            index: layer.in_pass(cache.buffers(index), record.lengths, paging[layer.window], record.starts)
            for index, layer in self.model.layers.items()
        }
        wanted, buffers = None if size.longest == 1 else record.wanted, cache.slots.buffers
        inputs = (record.tokens, graph.vectors, record.positions, record.offsets)
        batch = Batch(*inputs, wanted, size.rows, layers, None, size.horizon)
        if not self._copies_states:
            slots = Slots(record.ends, record.counts, record.old_slots, record.new_slots, size.longest)
            return self.model.forward(batch._replace(states=buffers, slots=slots))
        states = None if size.is_start else [each.index_select(0, record.old_slots) for each in buffers]
        output = self.model.forward(batch._replace(states=states))
        for buffer, state in zip(buffers, output.states, strict=True):
            buffer.index_copy_(0, record.new_slots, state.to(buffer.dtype))
        return output._replace(states=[])


def _ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """So many consecutive numbers from each first one."""
    ends = counts.cumsum()
    return np.asarray(np.arange(ends[-1]) + (firsts - ends + counts).repeat(counts))


def _copied(done: Pass) -> Pass:
    return done._replace(
        logits=done.logits.clone(), hidden=[each if each is None else each.clone() for each in done.hidden]
    )
