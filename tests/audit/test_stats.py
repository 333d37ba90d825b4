import json
from datetime import UTC, datetime, timedelta

import pytest

from cotbox_clinic.audit.statistics import estimate_proportion
from tests.audit.factories import add_trail, add_verdict


@pytest.mark.parametrize(("count", "total"), [(0, 20), (1, 29), (81, 263), (7, 7)])
def test_wilson_bounds_solve_the_score_test_equation(count, total):
    estimate = estimate_proportion(count, total)
    for bound in (estimate.low, estimate.high):
        assert (count / total - bound) ** 2 == pytest.approx(1.959964**2 * bound * (1 - bound) / total, abs=1e-12)
    assert estimate.low < estimate.high


def test_statistics_are_computed_per_group(engine, cli):
    march = [add_trail(engine, asked_at="2026-03-15T12:00:00Z") for _ in range(4)]
    for trail, verdict in zip(march, ("agree", "agree", "disagree"), strict=False):
        add_verdict(engine, trail, verdict)
    add_verdict(engine, add_trail(engine, asked_at="2026-04-15T12:00:00Z", question="unsure?"), "disagree")
    add_trail(engine, asked_at="2026-04-15T12:00:00Z", modality="US", question="IS THERE EFFUSION")
    rows = {(row["by"], row["group"]): row for row in map(json.loads, cli("audit", "stats", "--json").out.splitlines())}
    assert {group: row["trails"] for group, row in rows.items()} == {
        ("all", "all"): 6,
        ("month", "2026-03"): 4,
        ("month", "2026-04"): 2,
        ("scanner", "Scanner A"): 6,
        ("question", "is there effusion"): 5,
        ("question", "unsure"): 1,
        ("model", "patch-finder"): 6,
    }
    overall = rows["all", "all"]
    assert [(overall[name]["count"], overall[name]["total"]) for name in ("abstention", "agreement")] == [
        (1, 5),
        (2, 3),
    ]
    assert rows["month", "2026-04"]["agreement"] is None
    assert "2/3 67% (21%-94%)" in cli("audit", "stats", "--by", "month", "--on", "2026-03").out


def test_turnaround_is_measured_from_request_to_trail(engine, cli):
    for hours in range(1, 11):
        add_trail(engine, asked_at=datetime.now(UTC) - timedelta(hours=hours))
    overall = json.loads(cli("audit", "stats", "--json").out.splitlines()[0])
    assert (overall["median_seconds"], overall["p90_seconds"]) == pytest.approx((5 * 3600, 9 * 3600), rel=0.01)
