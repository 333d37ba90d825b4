"""The statistics page."""

from fastapi import APIRouter, Response

from cotbox_clinic.audit.statistics import GroupStatistics, compute_statistics
from cotbox_clinic.errors import UsageError
from cotbox_clinic.web.dependencies import RequestContext

router = APIRouter()

FILTERS = ("since", "until", "modality", "sender", "question", "model")
MAX_MONTHS, MAX_GROUPS = 18, 25


@router.get("/stats")
def show_stats(context: RequestContext) -> Response:
    query = context.request.query_params
    filters = {name: query[name] for name in FILTERS if query.get(name)} if query else {"since": "1y"}
    groups: dict[str, list[GroupStatistics]] = {}
    error_message = None
    try:
        with context.app_state.engine.connect() as connection:
            groups = compute_statistics(connection, filters)
    except UsageError as error:
        error_message = str(error)
    values = {"filters": filters, "groups": groups, "max_months": MAX_MONTHS, "max_groups": MAX_GROUPS}
    return context.render_page(
        "stats.html",
        {"filters": list(filters)},
        400 if error_message else 200,
        None,
        error_message=error_message,
        **values,
    )
