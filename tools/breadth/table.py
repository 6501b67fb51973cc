"""The results: as a table, as its worst gaps, and as JSON."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

_LEAST_GAP_SECONDS, _WORST = 0.005, 12
_SAME_WORK = 0.1  # the share by which two lengths of audio may differ
Key = tuple[str, ...]


@dataclass(frozen=True)
class Row:
    model: str
    feature: str
    interface: str
    size: str
    detail: str = ""
    seconds: float | None = None  # None: not offered
    floor: float = 0
    beside: str = ""
    audio: float = 0
    floor_audio: float = 0

    @property
    def key(self) -> Key:
        return self.model, f"{self.feature} {self.detail}".strip(), self.interface, self.size

    @property
    def ratio(self) -> float:
        return (self.seconds or 0) / self.floor


class Table:
    """Printed a row at a time, since a large model takes long."""

    def __init__(self, before: Path | None) -> None:
        earlier = [Row(**one) for one in json.loads(before.read_text())["rows"]] if before else []
        self._before, self.rows = {row.key: row for row in earlier}, list[Row]()
        self._print(
            ("model", "feature", "through", "input"), "audio s", "before ms", "ms", "floor ms", "ratio", "floor"
        )

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._show(row)

    def show_worst(self) -> None:
        print(f"\nThe worst gaps of over {1000 * _LEAST_GAP_SECONDS:.0f} ms, one for each feature and interface:")
        gaps = [row for row in self.rows if (row.seconds or 0) - row.floor > _LEAST_GAP_SECONDS]
        worst = {(row.feature, row.interface): row for row in sorted(gaps, key=lambda row: row.ratio)}
        for row in sorted(worst.values(), key=lambda row: -row.ratio)[:_WORST]:
            self._show(row)

    def save(self, path: Path, **settings: object) -> None:
        path.write_text(json.dumps({**settings, "rows": [*map(asdict, self.rows)]}, indent=1) + "\n")

    def _show(self, row: Row) -> None:
        before = _milliseconds(self._before[row.key].seconds) if row.key in self._before else ""
        if row.seconds is None:
            self._print(row.key, "", before, _milliseconds(None), "", "", "")
            return
        differs = row.floor_audio and abs(row.audio / row.floor_audio - 1) > _SAME_WORK
        beside = row.beside + f" (of {row.floor_audio:.1f} s of audio)" * bool(differs)
        times = _milliseconds(row.seconds), _milliseconds(row.floor), f"{row.ratio:.2f}"
        self._print(row.key, f"{row.audio:.1f}" * bool(row.audio), before, *times, beside)

    def _print(self, key: Iterable[str], audio: str, before: str, ms: str, floor: str, ratio: str, beside: str) -> None:
        before = f"{before:>12}" * bool(self._before)
        names = "{:8} {:21} {:9} {:5}".format(*key)
        print(f"{names}{audio:>8}{before}{ms:>12}{floor:>10}{ratio:>7}  {beside}".rstrip(), flush=True)


def _milliseconds(seconds: float | None) -> str:
    return "not offered" if seconds is None else f"{1000 * seconds:.{int(seconds < 0.1)}f}"
