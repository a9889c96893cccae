"""Run audit jobs on all cores, with results kept on disk and crashes contained."""

import collections
import functools
import gc
import hashlib
import importlib.metadata
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import warnings
from pathlib import Path

import torch
from rich.progress import MofNCompleteColumn, Progress

import onnxscript_nanfix
from e2e import contract, harness
from e2e.audit import judge, samples, unguarded
from onnxscript_nanfix.capture import eager_kernels
from onnxscript_nanfix.checking import ties

Job = collections.namedtuple("Job", "name dtype door")
# Ends a job that hangs. The longest, `_chunk_cat` with dynamic axes, takes about three minutes.
SECONDS_PER_JOB = 600


@functools.cache
def versions():
    packages = ("torch", "onnxscript", "onnxruntime")
    installed = importlib.metadata.packages_distributions()
    return ", ".join(f"{p} {importlib.metadata.version(installed[p][0])}" for p in packages)


class Runner:
    def __init__(self, folder, target, provider):
        self.folder, self.target, self.provider = Path(folder), target, provider
        modules = (judge, samples, harness, contract, eager_kernels, ties)
        method = [Path(module.__file__) for module in modules]
        root = Path(onnxscript_nanfix.__file__).parent
        sources = [*root.rglob("*.py"), *root.rglob("*.json")]
        package = sorted(path for path in sources if path.parent.name not in ("checking", "cli"))
        package.append(Path(unguarded.__file__))
        # A result is reused only while everything that produced it is unchanged.
        self._keys = {"stock": self._key(method), "ours": self._key(method + package, target)}

    def _key(self, files, target=""):
        setup = (versions(), self.provider, target, torch.backends.cpu.get_cpu_capability())
        parts = [*map(str.encode, setup), *map(Path.read_bytes, files)]
        return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]

    def _path(self, job):
        key = self._keys.get(job.door, self._keys["ours"])
        return self.folder / f"{job.door}-{key}" / f"{job.name}-{job.dtype}.json"

    def _store(self, job, result):
        path = self._path(job)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_text(json.dumps(result))
        path.with_suffix(".part").replace(path)

    def _work(self, jobs):
        # The exporter prints whole graphs when it fails.
        silence = os.open(os.devnull, os.O_WRONLY)
        os.dup2(silence, 1)
        os.dup2(silence, 2)
        warnings.simplefilter("ignore")
        for job in jobs:
            # Of processor time, so that a busy machine doesn't fail a job.
            signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_JOB)
            self._store(job, judge.judge(*job, self.target, self.provider))

    def _missing(self, jobs):
        return [job for job in jobs if not self._path(job).exists()]

    def run(self, jobs):
        """The result of each job. Those already on disk are not run again."""
        batches = collections.defaultdict(list)
        for job in self._missing(jobs):
            batches[job.name, job.door].append(job)
        if batches:
            self._run_batches(collections.deque(batches.values()))
        return {job: json.loads(self._path(job).read_text()) for job in jobs}

    def _run_batches(self, pending):
        # Workers are forked, so that what the first export loads is loaded once.
        harness.speed_up_exports()
        harness.export_program(harness.Function(torch.neg), (torch.ones(1),), "export")
        gc.freeze()
        context, running = multiprocessing.get_context("fork"), {}
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        # No refresh thread: a fork could copy a lock that it holds.
        with Progress(*columns, auto_refresh=False) as progress:
            total = sum(map(len, pending))
            task = progress.add_task("audit", total=total)
            while pending or running:
                while pending and len(running) < (os.cpu_count() or 1):
                    batch = pending.popleft()
                    worker = context.Process(target=self._work, args=(batch,), daemon=True)
                    worker.start()
                    running[worker.sentinel] = worker, batch
                for sentinel in multiprocessing.connection.wait(running):
                    worker, batch = running.pop(sentinel)
                    worker.join()
                    left = self._missing(batch)
                    if left:
                        crash = {"all samples": f"the process ended with code {worker.exitcode}"}
                        self._store(left.pop(0), judge.empty_result() | {"fails": crash})
                        pending.extend([left] if left else [])
                    before = int(progress.tasks[task].completed)
                    done = before + len(batch) - len(left)
                    progress.update(task, completed=done, description=batch[0].name, refresh=True)
                    if not progress.console.is_terminal and done // 100 > before // 100:
                        print(f"{done} of {total}", flush=True)
