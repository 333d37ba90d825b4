"""Volume, abstention, agreement with reviewers and turnaround, by month, scanner, question and model."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from math import sqrt

from sqlalchemy import Connection, select

from cotbox_clinic.audit.query.dates import format_local_time
from cotbox_clinic.audit.query.filters import Filters, parse_filters
from cotbox_clinic.audit.query.search import BATCH_SIZE
from cotbox_clinic.audit.tables import trails

GROUPINGS = ("all", "month", "scanner", "question", "model")
Z_95 = 1.959964


@dataclass(frozen=True)
class ProportionEstimate:
    """The proportion `count / total`, with its 95% Wilson score interval."""

    count: int
    total: int
    rate: float
    low: float
    high: float


@dataclass(frozen=True)
class GroupStatistics:
    by: str
    group: str
    trails: int
    answered: int
    indeterminate: int
    out_of_scope: int
    failed: int
    abstention: ProportionEstimate | None
    agreement: ProportionEstimate | None
    median_seconds: float | None
    p90_seconds: float | None


def estimate_proportion(count: int, total: int) -> ProportionEstimate | None:
    if not total:
        return None
    rate, correction = count / total, Z_95**2 / total
    center = (rate + correction / 2) / (1 + correction)
    half_width = Z_95 * sqrt((rate * (1 - rate) + correction / 4) / total) / (1 + correction)
    return ProportionEstimate(count, total, rate, max(0.0, center - half_width), min(1.0, center + half_width))


def compute_statistics(connection: Connection, filters: Filters) -> dict[str, list[GroupStatistics]]:
    """Return the groups for each of `GROUPINGS`: months in order, other groups by descending size."""
    names = ("asked_at", "scanner", "question_key", "model", "status", "verdict", "seconds")
    query = select(*(trails.c[name] for name in names)).where(*parse_filters(connection, filters).build_conditions())
    histograms: defaultdict[tuple[str, str], Counter[tuple[str, str, float]]] = defaultdict(Counter)
    for asked_at, *labels, status, verdict, seconds in connection.execute(
        query.execution_options(yield_per=BATCH_SIZE)
    ):
        outcome = status, verdict, float(f"{seconds:.3g}")  # Rounding bounds the histogram size.
        for group in zip(GROUPINGS, ("all", format_local_time(asked_at, "%Y-%m"), *labels), strict=True):
            histograms[group][outcome] += 1
    rows = [_summarize_group(*group, histogram) for group, histogram in histograms.items()]
    rows.sort(key=lambda row: (0 if row.by == "month" else -row.trails, row.group))
    return {by: [row for row in rows if row.by == by] for by in GROUPINGS}


def _summarize_group(by: str, group: str, histogram: Counter[tuple[str, str, float]]) -> GroupStatistics:
    statuses, verdicts, times = Counter[str](), Counter[str](), Counter[float]()
    for (status, verdict, seconds), count in histogram.items():
        statuses[status] += count
        verdicts[verdict] += count if status == "answered" else 0
        times[seconds] += count if status != "failed" else 0
    return GroupStatistics(
        by=by,
        group=group,
        trails=histogram.total(),
        answered=statuses["answered"],
        indeterminate=statuses["indeterminate"],
        out_of_scope=statuses["out_of_scope"],
        failed=statuses["failed"],
        abstention=estimate_proportion(statuses["indeterminate"], statuses["answered"] + statuses["indeterminate"]),
        agreement=estimate_proportion(verdicts["agree"], verdicts["agree"] + verdicts["disagree"]),
        median_seconds=_compute_quantile(times, 0.5),
        p90_seconds=_compute_quantile(times, 0.9),
    )


def _compute_quantile(counts: Counter[float], fraction: float) -> float | None:
    """Use the nearest-rank method on the histogram `counts`."""
    remaining = fraction * counts.total()
    for value in sorted(+counts):
        remaining -= counts[value]
        if remaining <= 1e-9:
            return value
    return None
