"""The examples beside numpy, with the inputs already where each side computes."""

import threading
import time
from collections.abc import Callable, Iterator

import numpy as np
import psutil
from ml_dtypes import bfloat16
from threadpoolctl import threadpool_limits

from benchmarks.bgemm import BLAS_SPIN_SECONDS
from benchmarks.harness import Row, compare, duration
from orchestrator import Device, collectives
from orchestrator.examples import (
    allreduce,
    bgemm,
    ep_dispatch_combine,
    ffn_tp_parallel,
    mixed_example,
    paged_attention,
    qwen3_decode,
    spmd_sync_start,
)
from orchestrator.testing import assert_close

HEADS, DIM, BLOCK, CONTEXT = 16, 128, 128, 8192


def beside_numpy(
    name: str,
    dev: Device,
    submit: Callable[[], object],
    with_numpy: Callable[[], object],
    reset: Callable[[], object] = lambda: None,
    **options: float,
) -> Row:
    """Each sample is the median of a few runs in a row, so that neither side is timed cold."""

    def sample(run: Callable[[], object], before: Callable[[], object]) -> float:
        times = []
        for _ in range(3):
            before()
            started = time.perf_counter()
            run()
            times.append(time.perf_counter() - started)
        return sorted(times)[1]

    def ours() -> float:
        time.sleep(BLAS_SPIN_SECONDS)
        group = dev.group()
        return sample(lambda: (submit(), group.wait()), reset)

    def theirs() -> float:
        """The better of two BLAS threads and one, since two can stall each other."""
        with threadpool_limits(1):
            alone = sample(with_numpy, lambda: None)
        with threadpool_limits(2):
            return min(alone, sample(with_numpy, lambda: None))

    return compare(name, ours, theirs, "numpy", **options)


def attention_row(checks: str) -> Row:
    inputs = paged_attention.make_inputs([CONTEXT] * 4, HEADS, DIM, BLOCK)
    queries, keys, values = (array.astype(np.float32) for array in inputs[:3])
    expected, weights = np.empty_like(queries), np.empty((HEADS, CONTEXT), np.float32)
    gathered = np.empty((CONTEXT // BLOCK, BLOCK, DIM), np.float32)

    def gather(cache: np.ndarray, pages: np.ndarray) -> np.ndarray:
        return cache.take(pages, axis=0, out=gathered, mode="clip").reshape(CONTEXT, DIM)

    def with_numpy() -> None:
        # A sequence at a time, in buffers that stay warm: all at once takes over twice as long.
        for query, pages, out in zip(queries, inputs.page_table, expected, strict=True):
            np.matmul(query, gather(keys, pages).T, out=weights)
            np.subtract(weights, weights.max(axis=1, keepdims=True), out=weights)
            np.exp(weights, out=weights)
            out[:] = weights @ gather(values, pages) / weights.sum(axis=1, keepdims=True)

    with Device(checks=checks) as dev:
        tensors, out = paged_attention.Inputs(*map(dev.tensor, inputs)), dev.zeros(queries.shape)
        row = beside_numpy(
            f"paged_attention, checks={checks}",
            dev,
            lambda: paged_attention.submit_attention(dev, tensors, out),
            with_numpy,
            lambda: out.copy_from(0),
            must=2,
            aim=1,
        )
        assert_close(out, expected, rtol=1e-3, atol=1e-3)
    return row


def long_attention_row() -> Row:
    """Batch 256. Its sequences share 1,024 pages, so that the inputs do not hide any growth."""
    few = paged_attention.make_inputs([CONTEXT] * 16, HEADS, DIM, BLOCK)
    inputs = few._replace(
        queries=np.tile(few.queries, (16, 1, 1)),
        page_table=np.tile(few.page_table, (16, 1)),
        contexts=np.tile(few.contexts, 16),
    )
    with Device() as dev:
        tensors = paged_attention.Inputs(*map(dev.tensor, inputs))
        out = dev.tensor(np.zeros(inputs.queries.shape, np.float32))

        def run(rows: slice) -> float:
            part = tensors._replace(
                queries=tensors.queries[rows],
                page_table=tensors.page_table[rows],
                contexts=tensors.contexts[rows],
            )
            out[rows].copy_from(0)
            started = time.perf_counter()
            paged_attention.submit_attention(dev, part, out[rows])
            dev.wait()
            return time.perf_counter() - started

        short, long = (peak_megabytes(lambda rows=rows: run(rows)) for rows in np.s_[:64, :])
        seconds = run(np.s_[:])
        expected = np.tile(paged_attention.with_numpy(few), (16, 1, 1))
        assert_close(out, expected, rtol=1e-3, atol=1e-3)
    detail = f"{long:.0f} MB (PSS) against {short:.0f} MB; the run takes {duration(seconds)}"
    return Row("paged_attention's memory, 65,536 over 16,384 tasks", long / short, detail)


def peak_megabytes(work: Callable[[], object]) -> float:
    """Of this process and its descendants, sampled while the work runs and once after."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    worker, peak, running = threading.Thread(target=work), 0, True
    worker.start()
    while running:
        running = worker.is_alive()
        peak = max(peak, sum(process.memory_full_info().pss for process in processes))
    return peak / 1e6


def bgemm_row(dev: Device) -> Row:
    a, b = bgemm.make_inputs(2, 4)
    left, right = dev.tensor(bgemm.tile_first(a)), dev.tensor(bgemm.tile_first(b))
    c = dev.zeros(left.shape)
    submit, reset = lambda: bgemm.submit_bgemm(dev, left, right, c), lambda: c.copy_from(0)
    row = beside_numpy("bgemm", dev, submit, lambda: a @ b, reset)
    assert_close(c, bgemm.tile_first(a @ b), rtol=1e-3, atol=1e-7)
    return row


def mixed_row(dev: Device) -> Row:
    x, y = np.random.default_rng(0).standard_normal((2, *mixed_example.SHAPE), np.float32)
    arrays = x, y, np.zeros((4, len(mixed_example.TASKS), *x.shape), np.float32)
    tensors = [dev.tensor(array) for array in arrays]
    row = beside_numpy(
        "mixed_example",
        dev,
        lambda: mixed_example.submit_tasks(dev, *tensors),
        lambda: mixed_example.with_numpy(*arrays),
    )
    assert_close(tensors[2], arrays[2], rtol=1e-3, atol=1e-3)
    return row


def sync_start_row(dev: Device) -> Row:
    tasks = spmd_sync_start.launches(dev.chip.clusters)
    out = dev.tensor(np.full_like(spmd_sync_start.with_numpy(tasks), -1))
    row = beside_numpy(
        "spmd_sync_start",
        dev,
        lambda: spmd_sync_start.submit_tasks(dev, out, tasks),
        lambda: spmd_sync_start.with_numpy(tasks),
    )
    assert_close(out, spmd_sync_start.with_numpy(tasks))
    return row


def qwen3_row(dev: Device, name: str, widths: qwen3_decode.Widths) -> Row:
    random, step = np.random.default_rng(0), qwen3_decode.make_step(widths.context)
    layer = qwen3_decode.make_layer(widths, step, random)
    start = random.standard_normal((qwen3_decode.BATCH, widths.hidden)).astype(bfloat16)
    x, tensors = dev.tensor(start), qwen3_decode.Layer(*map(dev.tensor, layer))
    with dev.record() as graph:
        qwen3_decode.submit_layer(dev, x, tensors, qwen3_decode.Step(*map(dev.tensor, step)))
    wide = qwen3_decode.Layer(*(array.astype(np.float32) for array in layer))
    row = beside_numpy(
        name,
        dev,
        graph.replay,
        lambda: qwen3_decode.with_numpy(start, wide, step),
        lambda: x.copy_from(start),
        repeats=3,
    )
    assert_close(x, qwen3_decode.with_numpy(start, layer, step), rtol=0.05, atol=0.1)
    return row


def allreduce_rows(dev: Device) -> Iterator[Row]:
    group = dev.group(2)
    x = np.random.default_rng(0).standard_normal((2, 1 << 22), np.float32)
    sums, few = np.empty_like(x), np.s_[: allreduce.SIZE]
    inputs = [chip.tensor(array) for chip, array in zip(group, x, strict=True)]
    outs = [chip.zeros(x.shape[1]) for chip in group]
    windows, arrived = group.window(allreduce.SIZE), group.window(1, np.int32)

    def with_numpy(columns: slice) -> None:
        sums[1, columns] = np.add(x[0, columns], x[1, columns], out=sums[0, columns])

    def submit() -> None:
        for rank, chip in enumerate(group):
            tensors = inputs[rank][few], outs[rank][few], windows[rank], arrived[rank]
            chip.submit(allreduce.sum_over_ranks, *tensors, len(group))

    def reset() -> None:
        for counter in arrived:
            counter.copy_from(0)

    yield beside_numpy("allreduce, 2 ranks", dev, submit, lambda: with_numpy(few), reset)
    assert_close(outs[1][few], sums[1, few])
    yield beside_numpy(
        "collectives.allreduce, 16 MiB on 2 ranks",
        dev,
        lambda: collectives.allreduce(group, inputs, outs),
        lambda: with_numpy(np.s_[:]),
    )
    assert_close(outs[1], sums[1])


def ffn_row(dev: Device) -> Row:
    group, (x, w), outs = dev.group(2), ffn_tp_parallel.make_inputs(2), []
    xs, ws = ([chip.tensor(shards[r]) for r, chip in enumerate(group)] for shards in (x, w))
    row = beside_numpy(
        "ffn_tp_parallel",
        dev,
        lambda: outs.extend(ffn_tp_parallel.run_layer(group, xs, ws)),
        lambda: (x @ w).sum(axis=0),
        outs.clear,
    )
    assert_close(outs[1], (x @ w).sum(axis=0), rtol=1e-4)
    return row


def experts_row(dev: Device) -> Row:
    example, group, size = ep_dispatch_combine, dev.group(2), (128, 4096)
    batches = [example.make_batch(rank, 2, *size) for rank in range(2)]
    tensors = [example.Batch(*map(group[rank].tensor, batches[rank])) for rank in range(2)]
    layer, outs = example.Layer(group, *size), [chip.empty(size) for chip in group]
    wide = [(batch.x.astype(np.float32)[:, None], batch.weights[..., None]) for batch in batches]
    row = beside_numpy(
        "ep_dispatch_combine (numpy routes nothing)",
        dev,
        lambda: [layer.submit(rank, tensors[rank], outs[rank]) for rank in range(2)],
        lambda: [(x * weights).sum(axis=1) for x, weights in wide],
    )
    assert_close(outs[1], example.with_numpy(batches[1]), rtol=2**-6)
    return row


def rows() -> Iterator[Row]:
    yield from map(attention_row, ("all", "bounds"))
    yield long_attention_row()
    with Device() as dev:
        yield from (bgemm_row(dev), mixed_row(dev), sync_start_row(dev))
        yield qwen3_row(dev, "qwen3_decode, one small layer", qwen3_decode.SMALL)
        yield from allreduce_rows(dev)
        yield from (ffn_row(dev), experts_row(dev))
