"""The input of a trail page's form, which is kept through errors, conflicts and a new sign-in."""

from collections.abc import Iterable, Mapping

Draft = dict[str, str]

VERDICT_FIELDS = ("answer", "box", "comment", "presence", "side", "report_comment")
REPORT_FIELDS = ("reason", "organization")


def parse_draft(form: Mapping[str, object]) -> Draft:
    """Keep the known text fields. Browsers submit a line break as CRLF but count it as one character."""
    fields = {name: form.get(name) for name in (*VERDICT_FIELDS, *REPORT_FIELDS, "verdict_version")}
    return {name: value.replace("\r\n", "\n") for name, value in fields.items() if isinstance(value, str)}


def select_fields(draft: Draft, names: Iterable[str]) -> Draft:
    return {name: draft[name] for name in names if name in draft}
