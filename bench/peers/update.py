"""DeepSpeedCPUAdam's kernel or PyTorch's fused AdamW, timed with the passes that bf16 weights and clipping add."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.optim.adamw import adamw
from workload import (
    BETAS,
    EPSILON,
    LEARNING_RATE,
    SIZES,
    WEIGHT_DECAY,
    check_weights,
    ready_gradient,
    restart_peak,
    serve,
)


@dataclass
class Piece:
    weight: torch.Tensor
    gradient: torch.Tensor
    master: torch.Tensor
    wide_gradient: torch.Tensor
    mean: torch.Tensor
    variance: torch.Tensor


# Takes the step's number, and what clipping divides the gradient by.
Kernel = Callable[[Piece, int, float | None], None]


def deepspeed_kernel() -> Kernel:
    from deepspeed.ops.op_builder import CPUAdamBuilder

    library = CPUAdamBuilder().load()
    library.create_adam(0, LEARNING_RATE, *BETAS, EPSILON, WEIGHT_DECAY, True, False)

    def update(piece: Piece, step: int, divisor: float | None) -> None:
        if divisor:
            piece.wide_gradient.mul_(1 / divisor)
        tensors = piece.master, piece.wide_gradient, piece.mean, piece.variance
        library.adam_update(0, step, LEARNING_RATE, *BETAS, EPSILON, WEIGHT_DECAY, True, *tensors)

    return update


def torch_kernel(piece: Piece, step: int, divisor: float | None) -> None:
    adamw(
        [piece.master],
        [piece.wide_gradient],
        [piece.mean],
        [piece.variance],
        [],
        [torch.tensor(step - 1.0)],
        fused=True,
        grad_scale=torch.tensor(divisor) if divisor else None,
        amsgrad=False,
        beta1=BETAS[0],
        beta2=BETAS[1],
        lr=LEARNING_RATE,
        weight_decay=WEIGHT_DECAY,
        eps=EPSILON,
        maximize=False,
    )


def cut_into_pieces(gradient: torch.Tensor, sizes: list[int]) -> list[Piece]:
    # Every piece is widened into the same buffer, which the cache may then still hold.
    scratch = torch.empty(max(sizes))
    pieces = []
    for part in gradient.split(sizes):
        master, mean, variance = (torch.zeros(len(part)) for _ in range(3))
        if gradient.dtype == torch.float32:
            pieces.append(Piece(master, part, master, part, mean, variance))
        else:
            pieces.append(Piece(torch.zeros_like(part), part, master, scratch[: len(part)], mean, variance))
    return pieces


def piece_sizes(layout: str) -> list[int]:
    if layout == "tensors":
        return SIZES
    total = sum(SIZES)
    size = total if layout == "flat" else int(layout)
    return [min(size, total - start) for start in range(0, total, size)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["deepspeed", "torch"])
    parser.add_argument("precision", choices=["bf16", "fp32"])
    parser.add_argument("layout", help="flat, tensors, or the elements in a tile")
    options = parser.parse_args()

    kernel = deepspeed_kernel() if options.peer == "deepspeed" else torch_kernel
    gradient = ready_gradient() if options.precision == "bf16" else ready_gradient().float()
    norm = float(torch.linalg.vector_norm(gradient, dtype=torch.float32))
    held_bytes = restart_peak()
    pieces = cut_into_pieces(gradient, piece_sizes(options.layout))
    step = 0

    def timed_step() -> float:
        nonlocal step
        step += 1
        start = time.perf_counter()
        for piece in pieces:
            if options.precision == "fp32":
                kernel(piece, step, None)
            else:
                piece.wide_gradient.copy_(piece.gradient)
                kernel(piece, step, norm)
                piece.weight.copy_(piece.master)
        return time.perf_counter() - start

    def check(steps: int) -> None:
        for piece in pieces:
            check_weights(piece.weight, piece.gradient, steps)

    serve(timed_step, check, held_bytes)


if __name__ == "__main__":
    main()
