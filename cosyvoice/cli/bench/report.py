"""From a run's records to its figures. docs/scaling.md defines each."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from cosyvoice.cli.bench.load import Run
from cosyvoice.cli.bench.targets import BUSY, OK

_MEMORY_PERIODS = 10
_STAGES = ("lm", "flow", "vocoder")
_OVERALL_COLUMNS = (
    "streams",
    "requests",
    "first ms",
    "p50",
    "p95",
    "RTF",
    "underruns",
    "audio s/s",
    "peak MiB",
    "hung up",
)
_COLUMNS = (*_OVERALL_COLUMNS, *_STAGES)


def gaps(arrivals: Sequence[tuple[float, float]]) -> list[float]:
    """The silences that a listener hears who starts at the first audio, and resumes as soon as more comes."""
    found, dry_at = [], arrivals[0][0] if arrivals else 0.0
    for at, seconds in arrivals:
        if at > dry_at:
            found.append(at - dry_at)
        dry_at = max(dry_at, at) + seconds
    return found


def summarise(run: Run) -> dict[str, Any]:
    heard = [trial for trial in run.trials if trial.arrivals]
    whole = [trial.arrivals for trial in heard if trial.status == OK and not trial.hung_up]
    silences = [gaps(arrivals) for arrivals in whole]
    audio = sum(seconds for trial in heard for _, seconds in trial.arrivals)
    return {
        "streams": run.streams,
        "seconds": run.seconds,
        "requests": len(run.trials),
        "completed": len(whole),
        "disconnected": sum(trial.hung_up for trial in run.trials),
        "statuses": dict(sorted(Counter(trial.status for trial in run.trials).items())),
        "first_audio_ms": _spread([1000 * trial.arrivals[0][0] for trial in heard]),
        "real_time_factor": _spread([pieces[-1][0] / sum(seconds for _, seconds in pieces) for pieces in whole]),
        "underruns": {
            "count": sum(map(len, silences)),
            "streams": sum(map(bool, silences)),
            "seconds": sum(map(sum, silences)),
        },
        "audio_seconds": audio,
        "audio_seconds_per_second": audio / run.seconds,
        "stage_real_time_factor": {stage: busy / audio for stage, busy in run.busy_seconds.items() if stage in _STAGES}
        if audio
        else {},
        "memory_mib": _memory([size / (1 << 20) for size in run.memory_bytes]),
    }


def has_failures(summary: dict[str, Any]) -> bool:
    """A refusal under load is the server working as it should."""
    return not summary["statuses"].keys() <= {OK, BUSY}


def table_header() -> str:
    return _row(_COLUMNS, "statuses")


def table_row(summary: dict[str, Any]) -> str:
    def figure(group: str, name: str, digits: int = 0) -> str:
        return f"{summary[group][name]:.{digits}f}" if summary[group] else "-"

    cells = (
        summary["streams"],
        summary["requests"],
        *(figure("first_audio_ms", name) for name in ("mean", "p50", "p95")),
        figure("real_time_factor", "mean", 2),
        figure("underruns", "count"),
        f"{summary['audio_seconds_per_second']:.2f}",
        figure("memory_mib", "peak"),
        summary["disconnected"],
        *(figure("stage_real_time_factor", stage, 3) for stage in _STAGES),
    )
    return _row(cells, ", ".join(f"{status}: {count}" for status, count in summary["statuses"].items()))


def _row(cells: Sequence[object], last: str) -> str:
    padded = (f"{cell:>{max(len(name), 6)}}" for cell, name in zip(cells, _COLUMNS, strict=True))
    return "  ".join([*padded, last])


def _spread(values: list[float]) -> dict[str, float] | None:
    if not values:
        return None
    p50, p95 = np.percentile(values, [50, 95]).tolist()
    return {"mean": float(np.mean(values)), "p50": p50, "p95": p95}


def _memory(sizes: list[float]) -> dict[str, Any] | None:
    if not sizes:
        return None
    periods = np.array_split(sizes, min(_MEMORY_PERIODS, len(sizes)))
    trend = [round(float(np.median(period)), 1) for period in periods]
    return {"start": sizes[0], "peak": max(sizes), "end": sizes[-1], "trend": trend}
