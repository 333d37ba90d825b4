"""Query rewrites that make each database use the best index for a first page. See `benchmarks/trails.py`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from sqlalchemy import ARRAY, Column, ColumnElement, Integer, Text, cast, func, select, text, true

from cotbox_clinic.audit.query.filters import Condition, SearchCriteria
from cotbox_clinic.audit.tables import trails
from cotbox_clinic.audit.trails import NOT_EXAMINED, UNCALIBRATED

SortOrder = Literal["newest", "oldest", "least_certain"]


def get_sort_columns(order: SortOrder) -> list[Column[Any]]:
    time_columns = [trails.c.asked_at, trails.c.position]
    return [trails.c.certainty, *time_columns] if order == "least_certain" else time_columns


def apply_sort_direction(keys: Sequence[ColumnElement[Any]], order: SortOrder) -> list[ColumnElement[Any]]:
    return [key.desc() if order == "newest" else key for key in keys]


def build_index_conditions(
    dialect: str, criteria: SearchCriteria, order: SortOrder, limit: int | None
) -> list[Condition]:
    """Return conditions that select the same first `limit` trails as `criteria`."""
    if criteria.identifier_conditions or not limit:
        return criteria.build_conditions()
    if criteria.allowed_values.get("verdict") == ["none"] and criteria.allowed_values.keys() - {"verdict", "certainty"}:
        # The worklist adds this unselective filter to every search. NOT IN keeps its index from being chosen.
        allowed_values = {name: values for name, values in criteria.allowed_values.items() if name != "verdict"}
        criteria = replace(
            criteria,
            allowed_values=allowed_values,
            other_conditions=[*criteria.other_conditions, trails.c.verdict.not_in(["agree", "disagree"])],
        )
    if criteria.has_date_filter and order == "least_certain":
        # Listing every certainty value allows one index range scan on the date per value.
        criteria = replace(
            criteria, allowed_values={"certainty": range(UNCALIBRATED, NOT_EXAMINED + 1), **criteria.allowed_values}
        )
    if dialect == "sqlite":
        # With several values, SQLite picks the date-ordered index only if it serves a second condition.
        is_index_ambiguous = order != "least_certain" and "question_key" in criteria.allowed_values
        return [*criteria.build_conditions(), *([trails.c.asked_at > ""] if is_index_ambiguous else [])]
    return (
        [_build_lateral_condition(criteria, order, limit)]
        if len(criteria.allowed_values) == 1
        else criteria.build_conditions()
    )


def _build_lateral_condition(criteria: SearchCriteria, order: SortOrder, limit: int) -> Condition:
    """Merge one index scan per value. PostgreSQL assumes evenly spread matches, and would scan years of rows."""
    ((name, values),), keys = criteria.allowed_values.items(), get_sort_columns(order)
    column = trails.c[name]
    array = cast(list(values), ARRAY(Integer if isinstance(column.type, Integer) else Text))
    value_table = func.unnest(array).table_valued("value").render_derived("allowed")
    # Unlike "=", ANY keeps the column in the sort key, which only its own index provides.
    per_value = (
        select(*keys).where(text(f"{name} = ANY (ARRAY[allowed.value])"), *criteria.other_conditions).correlate(None)
    )
    first_rows = per_value.order_by(*apply_sort_direction([column, *keys], order)).limit(limit).lateral()
    merged = select(first_rows.c.position).select_from(value_table.join(first_rows, true()))
    return trails.c.position.in_(merged.order_by(*apply_sort_direction(list(first_rows.c), order)).limit(limit))
