"""The training loop of every stage. It is seeded, and resumable after each epoch."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

Batch = TypeVar("Batch")
ProgressCallback = Callable[[str], None]


@dataclass(frozen=True)
class Schedule:
    epochs: int
    learning_rate: float
    weight_decay: float = 0.0
    get_learning_rate_scale: Callable[[str], float] = lambda parameter_name: 1.0


@dataclass(frozen=True)
class Trainer:
    checkpoint_directory: Path
    seed: int
    on_progress: ProgressCallback
    device: torch.device
    dtype: torch.dtype

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def track_progress(self, name: str, items: Sequence[Batch]) -> Iterator[Batch]:
        return track_progress(name, items, self.on_progress)

    def train_stage(
        self,
        name: str,
        module: nn.Module,
        schedule: Schedule,
        batches: Callable[[random.Random], Sequence[Batch]],
        losses: Callable[[Batch], Iterable[Tensor]],
    ) -> None:
        """Train with AdamW, linear warm-up and linear decay. Gradients are accumulated over a batch's `losses`.

        `name` seeds the random generator and names the checkpoint, so changing it changes the weights.
        """
        parameters = {key: parameter for key, parameter in module.named_parameters() if parameter.requires_grad}
        groups = defaultdict(list)
        for key, parameter in parameters.items():
            groups[schedule.get_learning_rate_scale(key)].append(parameter)
        optimizer = torch.optim.AdamW(
            [{"params": group} for group in groups.values()],
            betas=(0.9, 0.98),
            weight_decay=schedule.weight_decay,
            fused=True,
        )
        checkpoint = self.checkpoint_directory / f"{name}.pt"
        completed_count = 0
        if checkpoint.exists():
            state = torch.load(checkpoint, map_location="cpu", weights_only=True)
            module.load_state_dict(state["weights"], strict=False)
            optimizer.load_state_dict(state["optimizer"])
            completed_count = state["epochs"]

        module.train()
        for epoch in range(completed_count, schedule.epochs):
            rng = random.Random(f"{self.seed} {name} {epoch}")
            torch.manual_seed(rng.getrandbits(63))
            started_at, total_loss, epoch_batches = time.monotonic(), torch.zeros((), device=self.device), batches(rng)
            for step, batch in enumerate(epoch_batches):
                progress = (epoch + (step + 0.5) / len(epoch_batches)) / schedule.epochs
                for scale, group in zip(groups, optimizer.param_groups, strict=True):
                    group["lr"] = scale * schedule.learning_rate * min(progress / 0.02, 1 - progress)
                for loss in losses(batch):
                    loss.backward()
                    total_loss += loss.detach()
                nn.utils.clip_grad_norm_(parameters.values(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            weights = parameters | dict(module.named_buffers())
            state = {"weights": weights, "optimizer": optimizer.state_dict(), "epochs": epoch + 1}
            torch.save(state, checkpoint.with_suffix(".part"))
            checkpoint.with_suffix(".part").replace(checkpoint)
            self.on_progress(
                f"{name}: epoch {epoch + 1} of {schedule.epochs}, loss {total_loss / max(len(epoch_batches), 1):.3f}, "
                f"{time.monotonic() - started_at:.0f} s"
            )
        module.eval()


def create_shuffled_batches(items: Sequence[Batch], batch_size: int, rng: random.Random) -> list[list[Batch]]:
    order = rng.sample(list(items), len(items))
    return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]


def track_progress(name: str, items: Sequence[Batch], on_progress: ProgressCallback) -> Iterator[Batch]:
    """Yield `items`, and call `on_progress` every 30 seconds."""
    started_at = reported_at = time.monotonic()
    for completed_count, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - reported_at > 30:
            reported_at = now
            remaining_minutes = (now - started_at) * (len(items) / completed_count - 1) / 60
            on_progress(f"{name}: {completed_count} of {len(items)}, {remaining_minutes:.0f} min left")
