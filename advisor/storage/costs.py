"""Prices each way to feed a cluster, from the user's prices alone."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from stoker.advisor.report.storage import Cost, Prices, Sizing, StorageOption
from stoker.advisor.units import amount, counted, duration, money

_MONTH_S = 730 * 3600
_TB = 1e12


def with_costs(sizing: Sizing) -> Sizing:
    """Returns the sizing with each option's cost, if the data's size and the epochs are known."""
    if not (sizing.epoch_s and sizing.workload.epochs):
        return sizing
    return replace(sizing, options=[replace(o, cost=_cost(sizing, o)) for o in sizing.options])


def _epoch_s(sizing: Sizing, bytes_per_s: float, missed_share: float = 1) -> float:
    """Returns an epoch's time, when shared storage gives that share of it and takes checkpoints."""
    work, free_s = sizing.workload, sizing.epoch_s or 0
    reading_s = missed_share * (work.dataset_bytes or 0) / bytes_per_s
    return max(free_s, reading_s) + free_s * (work.checkpoint_bytes_per_s or 0) / bytes_per_s


def _cost(sizing: Sizing, option: StorageOption) -> Cost:
    work, free_s, epochs = sizing.workload, sizing.epoch_s or 0, sizing.workload.epochs or 1
    prices, is_cache = work.prices, option.name == "local NVMe cache"
    own_rate, price = {
        "object storage": (work.object_bytes_per_s, prices.object_tb_month),
        "parallel file system": (work.filesystem_bytes_per_s, prices.filesystem_tb_month),
        "local NVMe cache": (None, prices.nvme_tb),
    }[option.name]
    rate = own_rate or work.supply_bytes_per_s or (math.inf if option.fit == "good" else None)
    if rate is None:
        drives = _drives_cost(sizing, price) if is_cache else None
        return Cost(storage_cost=drives)
    first_s = later_s = _epoch_s(sizing, rate)
    if is_cache and sizing.cache:
        later_s = _epoch_s(sizing, rate, 1 - sizing.cache.pinned_hit_share)
    run_s = first_s + (epochs - 1) * later_s
    storage = _drives_cost(sizing, price) if is_cache else None
    if not is_cache and price is not None:
        stored_bytes = (work.dataset_bytes or 0) + (work.checkpoint_bytes or 0)
        storage = price * stored_bytes / _TB * run_s / _MONTH_S
        if option.name == "object storage":
            storage += (prices.thousand_reads or 0) * sizing.reads_per_s * free_s * epochs / 1000
    idle_hours = max(run_s - epochs * free_s, 0) * work.gpus / 3600
    cost = Cost(run_s=run_s, idle_gpu_hours=idle_hours, storage_cost=storage)
    if prices.gpu_hour is None:
        return cost
    cost = replace(cost, idle_gpu_cost=idle_hours * prices.gpu_hour)
    if not work.supply_bytes_per_s or not (is_cache or own_rate):
        return cost  # there is nothing to set it against
    now_s, per_s = _epoch_s(sizing, work.supply_bytes_per_s), work.gpus * prices.gpu_hour / 3600
    saving = (epochs * now_s - run_s) * per_s
    if storage is None:
        return replace(cost, gpu_saving=saving)
    payback = 1 if saving > storage else None  # rent and saving both grow with the epochs
    if is_cache:  # the first epoch only fills it
        epoch_saving = (now_s - later_s) * per_s
        payback = 1 + math.ceil(storage / epoch_saving) if epoch_saving else None
    return replace(cost, gpu_saving=saving, payback_epochs=payback, pays=saving > storage)


def _drives_cost(sizing: Sizing, price: float | None) -> float | None:
    cache = sizing.cache
    return price * sizing.nodes * cache.node_bytes / _TB if cache and price is not None else None


def conclusions(sizing: Sizing) -> Iterator[str]:
    """Yields whether each option pays, and which shared storage is the cheaper."""
    epochs = counted(sizing.workload.epochs or 0, "epoch")
    for option in sizing.options:
        if (cost := option.cost) and cost.pays is not None:
            back = cost.payback_epochs
            yield (
                f"Over {epochs}, the {option.name} {'pays' if cost.pays else 'does not pay'}: "
                f"it costs {money(cost.storage_cost or 0)} and saves "
                f"{money(cost.gpu_saving or 0)} of GPU time"
                + (f", with payback in epoch {back:,}." if back else ".")
            )
    if totals := shared_totals(sizing):
        (best, least), (other, most) = totals
        yield f"With idle GPUs counted, {best} costs {money(least)}, and {other} {money(most)}."
    if pinning_matters(sizing) and sizing.cache:
        yield (
            "The cache's saving needs each node to keep to its own part of the data: "
            f"reshuffled, only {sizing.cache.reshuffled_hit_share:.0%} of reads hit."
        )
    for each in sizing.options:
        if each.fit == "strained" and each.cost and each.cost.gpu_saving:
            yield f"The {each.name} is strained, and may not reach the rate that this assumes."


def pinning_matters(sizing: Sizing) -> bool:
    """Returns whether the cache saves something, and would hit less under a global shuffle."""
    cache = sizing.cache
    saves = any(o.name == "local NVMe cache" and o.cost and o.cost.pays for o in sizing.options)
    return bool(saves and cache and cache.reshuffled_hit_share < cache.pinned_hit_share)


def shared_totals(sizing: Sizing) -> list[tuple[str, float]]:
    """Returns both kinds of shared storage with their whole cost, the cheaper first, if known."""
    totals = [
        (str(each.name), cost.storage_cost + cost.idle_gpu_cost)
        for each in sizing.options
        if each.name != "local NVMe cache" and (cost := each.cost)
        if cost.storage_cost is not None and cost.idle_gpu_cost is not None
    ]
    return sorted(totals, key=lambda total: total[1]) if len(totals) > 1 else []


def cost_assumptions(sizing: Sizing) -> Iterator[str]:
    work = sizing.workload
    if any(option.cost for option in sizing.options):
        yield (
            "Costs: shared storage is rented for the run, at 730 hours a month. The cache is "
            "bought, adds to the storage behind it, is pinned, and saves nothing in the first "
            "epoch. Savings are against --supply. A good fit without a rate is taken to keep up."
        )
    if work.checkpoint_bytes and work.checkpoint_every_s:
        yield (
            f"Training stops every {duration(work.checkpoint_every_s)} to write "
            f"{amount(work.checkpoint_bytes)} at the storage's read rate, and keeps one checkpoint."
        )


def cost_gaps(sizing: Sizing) -> Iterator[str]:
    work, prices = sizing.workload, sizing.workload.prices
    if not work.epochs and prices == Prices():
        return
    needed = {
        "--epochs": work.epochs,
        "--dataset-bytes": work.dataset_bytes,
        "--supply": work.supply_bytes_per_s,
        "--gpu-price": prices.gpu_hour,
        "--nvme-price": prices.nvme_tb,
        "--object-price": prices.object_tb_month,
        "--filesystem-price": prices.filesystem_tb_month,
    }
    if missing := [name for name, value in needed.items() if value is None]:
        yield f"Some costs or paybacks are unknown without {', '.join(missing)}."
    if prices.object_tb_month is not None and prices.thousand_reads is None:
        yield "Object storage's cost leaves out its requests, often the most: give --request-price."
