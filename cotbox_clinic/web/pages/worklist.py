"""The worklist page, and navigation to the next trail in it."""

from dataclasses import dataclass
from urllib.parse import urlencode

from fastapi import APIRouter, Response
from fastapi.responses import RedirectResponse
from starlette.datastructures import QueryParams

from cotbox_clinic.audit.chain.append import JsonObject
from cotbox_clinic.audit.query import search
from cotbox_clinic.audit.query.filters import FILTER_NAMES
from cotbox_clinic.audit.query.planner import SortOrder
from cotbox_clinic.audit.tables import trails
from cotbox_clinic.errors import UsageError
from cotbox_clinic.web.dependencies import AppState, RequestContext
from cotbox_clinic.web.review.deliveries import build_held_condition
from cotbox_clinic.web.review.report_links import find_report_flags

router = APIRouter()

PAGE_SIZE = 50


@dataclass(frozen=True)
class Worklist:
    """The search parameters. They are kept in the query string of each trail page opened from the worklist."""

    filters: dict[str, str]
    is_held_only: bool
    order: SortOrder

    @classmethod
    def from_query(cls, query: QueryParams) -> "Worklist":
        filters = {name: query[name] for name in FILTER_NAMES if query.get(name)} if query else {"verdict": "none"}
        return cls(filters, "held" in query, "newest" if query.get("order") == "newest" else "least_certain")

    def to_query_string(self, **changes: str) -> str:
        values = self.filters | {"held": "on" * self.is_held_only, "order": self.order} | changes
        return urlencode({name: value for name, value in values.items() if value})

    def list_trails(self, app_state: AppState, after: str, limit: int) -> list[JsonObject]:
        conditions = [build_held_condition(app_state.deliveries)] if self.is_held_only else []
        if self.filters.get("verdict") == "none":  # Purged and failed trails can never get a verdict.
            conditions += [search.build_not_purged_condition(), trails.c.status != "failed"]
        with app_state.engine.connect() as connection:
            conditions += [search.build_cursor_condition(connection, after, self.order)] if after else []
            return list(search.search_trails(connection, self.filters, self.order, limit, conditions))


@router.get("/")
def show_worklist(context: RequestContext, after: str = "") -> Response:
    worklist, matching_trails, error_message = Worklist.from_query(context.request.query_params), [], None
    try:
        matching_trails = worklist.list_trails(context.app_state, after, PAGE_SIZE + 1)
    except UsageError as error:
        error_message = str(error)
    rows = [search.summarize_trail(trail) for trail in matching_trails[:PAGE_SIZE]]
    with context.app_state.engine.connect() as connection:
        flags = find_report_flags(connection, {row["report_uid"] for row in rows})
    # Log only the filter names: their values may identify a patient, and event details are never erased.
    event_details = {"filters": list(worklist.filters), "trails": [row["trail_id"] for row in rows]}
    values = {
        "worklist": worklist,
        "rows": rows,
        "has_next_page": len(matching_trails) > PAGE_SIZE,
        "after": after,
        "error_message": error_message,
    }
    return context.render_page(
        "worklist.html", event_details, 400 if error_message else 200, None, flags=flags, **values
    )


@router.get("/trails/{trail_id}/next")
def show_next_trail(context: RequestContext, trail_id: str) -> Response:
    worklist = Worklist.from_query(context.request.query_params)
    next_trails = worklist.list_trails(context.app_state, trail_id, 1)
    path = f"/trails/{next_trails[0]['trail_id']}" if next_trails else "/"
    return RedirectResponse(f"{path}?{worklist.to_query_string()}", 303)
