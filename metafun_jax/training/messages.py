"""The lines that a training run prints."""

import math

import jax

from metafun_jax.config import DataConfig, Range
from metafun_jax.console import counted
from metafun_jax.data.samplers import HostSampler, Sampler, first_episodes
from metafun_jax.models.structure import Structure
from metafun_jax.runs.checkpoints import Progress
from metafun_jax.runs.directory import Record
from metafun_jax.training.meter import Row


def opening(record: Record, structure: Structure, sampler: Sampler | HostSampler) -> str:
    """The device, the model and the sizes of episodes."""
    config = record.config
    devices = f"{counted(jax.device_count(), 'device')} ({jax.local_devices()[0].device_kind})"
    if jax.process_count() > 1:
        devices += f" in {jax.process_count()} processes"
    name = "your model" if record.custom_model else config.model_name
    size = sum(math.prod(structure.shapes[each].shape) for each in structure.trainable)
    return (
        f"Training {name}, with {counted(size, 'parameter')}, on {devices}.\n"
        f"A step has {counted(config.training.batch_size, 'episode')} of "
        f"{_sizes(config.data, sampler)}."
    )


def progress_line(row: Row, steps: int, data: DataConfig, seconds_left: float | None) -> str:
    parts = [f"step {row['step']}/{steps}"]
    if "loss" in row:
        parts.append(f"loss {row['loss']:.4g}")
    parts.append(_scores(row, data))
    if "steps_per_second" in row:
        parts.append(f"{row['steps_per_second']:,.1f} steps/s")
    if seconds_left:
        parts.append(f"{seconds_left:.0f} s left")
    return "  ".join(filter(None, parts))


def closing(record: Record, progress: Progress) -> str:
    """Where training ended, and the scores of the weights that it kept."""
    data, step, best = record.config.data, progress.step, progress.best_step
    ending = "Finished" if step == progress.steps else "Stopped early"
    lines = [f"{ending} at step {step}; kept step {best} in {record.config.workdir}."]
    if scores := next((_scores(row, data) for row in progress.rows if row["step"] == best), ""):
        lines.append(f"Best: {scores}")
        if not data.source.sets_sizes and data.shots.low < data.shots.high:
            lines.append("These are means over all those sizes. To score one, give eval --shots=N.")
    return "\n".join(lines)


def _scores(row: Row, data: DataConfig) -> str:
    """A row's validation scores, if it has any, and the shots that they are a mean over."""
    scores = [f"{name} {value:.4g}" for name, value in row.items() if name.startswith("val_")]
    if scores and not data.source.sets_sizes:
        mixed = data.shots.low < data.shots.high
        scores.append(f"({'mixing' if mixed else 'at'} {_span(data.shots, 'shot', 'shots')})")
    return "  ".join(scores)


def _sizes(data: DataConfig, sampler: Sampler | HostSampler) -> str:
    if data.source.sets_sizes:  # No flag gives the sizes, so they are read off a sample.
        sample = first_episodes(sampler, 64)
        context, targets = (
            Range(int(counts.min()), int(counts.max()))
            for counts in (sample.context_mask.sum(-1), sample.target_mask.sum(-1))
        )
        return (
            f"{_span(context, 'context point', 'context points')} and "
            f"{_span(targets, 'target', 'targets')}"
        )
    ways = sampler.facts().get("ways") if isinstance(sampler, Sampler) else None
    sizes = f"{_span(data.shots, 'shot', 'shots')} and {_span(data.queries, 'query', 'queries')}"
    return f"{ways} ways, {sizes}" if ways else sizes


def _span(sizes: Range, one: str, many: str) -> str:
    count = f"{sizes.low:,}" if sizes.low == sizes.high else f"{sizes.low:,} to {sizes.high:,}"
    return f"{count} {one if sizes.high == 1 else many}"
