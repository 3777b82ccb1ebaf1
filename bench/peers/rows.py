"""What is compared, the targets, and the fastest settings found for each peer."""

import json
from dataclasses import dataclass, field, replace

# Huge pages, and freed memory is kept: otherwise each of DeepSpeed's temporary tensors faults its pages in anew.
ALLOCATOR = {"GLIBC_TUNABLES": f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 36}"}
TUNED_ENVIRONMENT = {**ALLOCATOR, "OMP_PROC_BIND": "true"}


@dataclass
class Peer:
    arguments: list[str]
    environment: dict[str, str] = field(default_factory=TUNED_ENVIRONMENT.copy)


@dataclass
class Row:
    title: str
    precision: str
    ranks: int
    engine_field: str
    peers: dict[str, Peer]
    peer_steps: int
    speed_target: float
    peak_target: float | None = None


def update_row(title: str, precision: str, deepspeed_layout: str, torch_layout: str, speed_target: float) -> Row:
    peers = {
        "DeepSpeedCPUAdam": Peer(["update.py", "deepspeed", precision, deepspeed_layout]),
        "torch fused AdamW": Peer(["update.py", "torch", precision, torch_layout]),
    }
    return Row(title, precision, 1, "update_seconds", peers, 9, speed_target)


def step_row(title: str, ranks: int, bucket_size: int, speed_target: float, peak_target: float) -> Row:
    settings = {"zero_optimization": {"reduce_bucket_size": bucket_size, "overlap_comm": True}}
    peers = {"DeepSpeed": Peer(["whole_step.py", json.dumps(settings)])}
    return Row(title, "bf16", ranks, "step_seconds", peers, 3, speed_target, peak_target)


def with_stock_deepspeed(row: Row) -> Row:
    peers = {"stock DeepSpeed": Peer(["whole_step.py", "{}"], {"GLIBC_TUNABLES": ""})}
    return replace(row, title=f"{row.title}, DeepSpeed with its defaults", peers=peers)


ROWS = {
    "bf16": update_row("clipped bf16 update", "bf16", "tensors", "tensors", 1.7),
    "tiled": update_row("clipped bf16 update, the peers in cache-sized tiles", "bf16", "262144", "1048576", 1.7),
    "fp32": update_row("fp32 update", "fp32", "flat", "flat", 0.95),
    "step1": step_row("whole step, 1 rank", 1, 5_000_000, 8, 15),
    "step2": step_row("whole step, 2 ranks", 2, 25_000_000, 12, 11.5),
}
ROWS |= {f"{name}-stock": with_stock_deepspeed(ROWS[name]) for name in ["step1", "step2"]}
