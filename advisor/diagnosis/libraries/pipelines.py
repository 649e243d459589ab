"""Grain, torchdata.nodes, SPDL and Ray Data: each one's names for the same fixes."""

from dataclasses import replace

from stoker.advisor.diagnosis.feeders import FeederPool
from stoker.advisor.diagnosis.libraries.background import Background
from stoker.advisor.report.schema import Setting

Enlargement = tuple[str, dict[str, Setting]]


class Grain(Background):
    name = "grain"
    title = "Grain"
    guide = "grain"
    prefetching = (
        "Make batches in the background: map before to_iter_dataset, with ReadOptions' "
        "num_threads and prefetch_buffer_size above 0, or end the pipeline in mp_prefetch."
    )
    processes = (
        "Run {work} in processes: end the pipeline in "
        "mp_prefetch(grain.MultiprocessingOptions(num_workers=N)), or set the DataLoader's "
        "worker_count."
    )

    def enlarge(self, pool: FeederPool, count: int) -> Enlargement:
        if pool.blocked_share <= 0.5:
            return self.processes.format(work=self.work_of(pool)) + f" Start with {count}.", {}
        if not pool.name.startswith("executor"):
            return (
                f"Move {self.work_of(pool)} before to_iter_dataset, where ReadOptions' num_threads "
                f"applies, and set that to {count}."
            ), {}
        # Each process has as many threads, and no more run than the buffer has room for.
        threads, buffer = map(self.own_settings.get, ("num_threads", "prefetch_buffer_size"))
        each = -(-count * threads // pool.size) if isinstance(threads, int) and threads else count
        settings: dict[str, Setting] = {"num_threads": each}
        if isinstance(buffer, int) and buffer < 2 * each:
            settings["prefetch_buffer_size"] = 2 * each
        spelled = ", ".join(f"{name}={value}" for name, value in settings.items())
        return f"Set {spelled} in the pipeline's grain.ReadOptions.", settings


class _SizedByStage(Background):
    """A library in which each function has a setting for how many run at once."""

    setting = ""

    def configured_size(self, pool: FeederPool) -> int | None:
        sizes = (self.own_settings.get(f"{name}.{self.setting}") for name in sorted(pool.functions))
        return next((size for size in sizes if isinstance(size, int)), None)

    def as_configured(self, pool: FeederPool) -> FeederPool:
        allowed = max(self.configured_size(pool) or pool.size, round(pool.at_work))
        return replace(pool, size=min(pool.size, allowed))


class Nodes(_SizedByStage):
    name = "torchdata.nodes"
    title = "torchdata.nodes"
    guide = "torchdata-nodes"
    setting = "num_workers"
    prefetching = "Put a Prefetcher last before the Loader, and costly maps in a ParallelMapper."
    processes = 'Give the ParallelMapper that runs {work} method="process".'

    def enlarge(self, pool: FeederPool, count: int) -> Enlargement:
        work = self.work_of(pool)
        if self.configured_size(pool) is None:
            return f"Run {work} in a ParallelMapper with num_workers={count}.", {}
        action = f"Set num_workers={count} on the ParallelMapper that runs {work}."
        return action, {"num_workers": count}


class Spdl(_SizedByStage):
    name = "spdl"
    title = "SPDL"
    guide = "spdl"
    setting = "concurrency"
    prefetching = "Keep one pipeline running, and raise the buffer_size of its add_sink."
    processes = "Give the pipe that runs {work} a ProcessPoolExecutor as its executor."

    def enlarge(self, pool: FeederPool, count: int) -> Enlargement:
        work, concurrency = self.work_of(pool), self.configured_size(pool)
        if concurrency is None:
            return f"Move {work} into a pipe with concurrency={count}.", {}
        count = max(count, concurrency)
        return (
            f"Set concurrency={count} on the pipe that runs {work}, and build the pipeline with "
            f'num_threads={count} or more. Add output_order="input" to keep the order of samples.'
        ), {"concurrency": count}


class RayData(Background):
    name = "ray.data"
    title = "Ray Data"
    guide = "ray-data"
    prefetching = "Raise prefetch_batches, and move costly work from collate_fn to map_batches."
    processes = "Move {work} into map_batches, which runs in Ray's worker processes."

    def enlarge(self, pool: FeederPool, count: int) -> Enlargement:
        work = self.work_of(pool)
        if pool.kind == "thread":
            return self.processes.format(work=work), {}
        action = (
            f"Let {count} tasks or actors run {work} at once: for a class, pass "
            f"compute=ray.data.ActorPoolStrategy(size={count}); for a function, leave that many "
            "CPUs and blocks free."
        )
        if pool.blocked_share > 0.5:
            action += " As it mostly waits, give it a fraction of a CPU, such as num_cpus=0.25."
        return f"{action} Blocks then keep their order only with preserve_order set.", {}

    def gaps(self) -> list[str]:
        return ["Only Ray's tasks and actors on this node, and started under the job, were seen."]
