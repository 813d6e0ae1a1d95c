"""An EpisodicStore beside a bare faiss index: search time, memory, and insertion at capacity.

python benchmarks/store.py
"""

import gc
import multiprocessing
from functools import partial

import faiss
import psutil
import torch
from timing import measure_cpu_seconds, measure_medians

from metacog.components import EpisodicStore

DIM, K, BATCH_COUNT = 32, 10, 100


def create_full_store(size: int, metric: str) -> EpisodicStore:
    store = EpisodicStore(DIM, metric, capacity=size)
    for _ in range(BATCH_COUNT):
        store.add(torch.randn(size // BATCH_COUNT, DIM))
    return store


def time_call(function, repeat_count: int) -> float:
    return measure_cpu_seconds(lambda: [function() for _ in range(repeat_count)]) / repeat_count


def benchmark_store(size: int, metric: str) -> None:
    torch.set_num_threads(1)
    faiss.omp_set_num_threads(1)  # as many as the store uses by default
    create_full_store(1000, metric).search(torch.randn(1, DIM), K)
    gc.collect()
    before = psutil.Process().memory_info().rss
    store = create_full_store(size, metric)
    store.search(torch.randn(1, DIM), K)
    memory = (psutil.Process().memory_info().rss - before) / (size * DIM * 4)
    index = faiss.IndexFlatIP(DIM) if metric == "cosine" else faiss.IndexFlatL2(DIM)
    index.add(store.get(store.ids)["keys"].numpy())
    line = f"{metric:7}{size:10,}  memory {memory:.2f}× the keys"
    for query_count in (1, 64):
        queries, repeat_count = torch.randn(query_count, DIM), max(1, 10**8 // (size * query_count))
        searches = {"store": partial(store.search, queries, K), "faiss": partial(index.search, queries.numpy(), K)}
        times = measure_medians(
            {name: partial(time_call, search, repeat_count) for name, search in searches.items()}, rounds=5
        )
        milliseconds, ratio = times["store"] / query_count * 1e3, times["store"] / times["faiss"]
        line += f"  {query_count} at once {milliseconds:.2f} ms, {ratio:.2f}× faiss"
    print(f"{line}  insertion {time_call(partial(store.add, torch.randn(1, DIM)), 2000) * 1e3:.2f} ms")


if __name__ == "__main__":
    for metric in ("l2", "cosine"):
        for size in (100_000, 1_000_000):  # each in a fresh process, so that its memory use is that of one store
            process = multiprocessing.get_context("spawn").Process(target=benchmark_store, args=(size, metric))
            process.start()
            process.join()
