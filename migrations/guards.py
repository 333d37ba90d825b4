"""Triggers that make the audit tables append-only. Released migrations import these names."""

from alembic import op

MESSAGE = "the audit trail is append-only"


def on_sqlite() -> bool:
    return op.get_bind().dialect.name == "sqlite"


def refuse(name: str, change: str, table: str, when: str = "TRUE") -> None:
    """Abort `change` (DELETE, UPDATE OF a column, ...) of any row for which the SQL condition `when` holds."""
    if on_sqlite():
        op.execute(
            f"CREATE TRIGGER {name} BEFORE {change} ON {table} WHEN {when} BEGIN SELECT RAISE(ABORT, '{MESSAGE}'); END"
        )
        return
    op.execute(
        f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
        f" IF {when} THEN RAISE integrity_constraint_violation USING MESSAGE = '{MESSAGE}'; END IF;"
        " RETURN COALESCE(NEW, OLD); END $$"
    )
    trigger_level = "STATEMENT" if change == "TRUNCATE" else "ROW"
    op.execute(f"CREATE TRIGGER {name} BEFORE {change} ON {table} FOR EACH {trigger_level} EXECUTE FUNCTION {name}()")


def append_only(table: str, keys: list[str], update: str = "UPDATE", delete_when: str = "TRUE") -> None:
    refuse(f"{table}_no_update", update, table)
    refuse(f"{table}_no_delete", "DELETE", table, delete_when)
    # Each database has one way to drop rows that fires no DELETE trigger: INSERT OR REPLACE, and TRUNCATE.
    if on_sqlite():
        key_exists = " OR ".join(f"EXISTS (SELECT 1 FROM {table} WHERE {key} = NEW.{key})" for key in keys)
        refuse(f"{table}_no_replace", "INSERT", table, key_exists)
    else:
        refuse(f"{table}_no_truncate", "TRUNCATE", table)
