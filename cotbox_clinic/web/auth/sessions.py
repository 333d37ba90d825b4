"""Sessions. The browser holds a random token, and the database stores only its hash."""

import hashlib
import secrets
import threading
import time

from sqlalchemy import Engine

from cotbox_clinic.audit import append_event
from cotbox_clinic.audit.normalization import normalize_identifier
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.web.auth.accounts import SELECT_ACCOUNTS, Account, hash_password, verify_password
from cotbox_clinic.web.auth.tables import accounts, sessions

SESSION_SECONDS = 12 * 3600
# After MAX_FAILED_ATTEMPTS consecutive failures, an account gets one attempt per LOCKOUT_SECONDS.
MAX_FAILED_ATTEMPTS, LOCKOUT_SECONDS = 5, 60

# Serializes attempts, so that concurrent failures are all counted and scrypt's memory use is bounded.
_sign_in_lock = threading.Lock()


def generate_token() -> str:
    return secrets.token_urlsafe(32)


def sign_in(engine: Engine, name: str, password: str, address: str) -> str | None:
    """Return the new session's token, or None if the credentials are wrong or the account is locked out."""
    account_condition = accounts.c.name == normalize_identifier(name)
    with _sign_in_lock:
        with engine.connect() as connection:
            row = connection.execute(accounts.select().where(account_condition)).first()
        now = time.time()
        if not row or (row.failures >= MAX_FAILED_ATTEMPTS and now < row.failed_at + LOCKOUT_SECONDS):
            hash_password(password)  # Takes as long as a real check, so timing reveals no account name.
            return None
        token = generate_token() if verify_password(password, row.password_hash) else None
        with begin_write_transaction(engine) as connection:
            failures = 0 if token else row.failures + 1
            connection.execute(accounts.update().where(account_condition).values(failures=failures, failed_at=now))
            append_event(connection, "sign_in" if token else "sign_in_refused", {"address": address}, actor=row.name)
            if token:
                session = {"token_sha256": _hash_token(token), "name": row.name, "expires_at": now + SESSION_SECONDS}
                connection.execute(sessions.delete().where(sessions.c.expires_at < now))
                connection.execute(sessions.insert(), session)
    return token


def sign_out(engine: Engine, token: str) -> None:
    """End the session of `token`, if it is still active."""
    if account := find_session_account(engine, token):
        with begin_write_transaction(engine) as connection:
            connection.execute(sessions.delete().where(sessions.c.token_sha256 == _hash_token(token)))
            append_event(connection, "sign_out", actor=account.name)


def find_session_account(engine: Engine, token: str) -> Account | None:
    is_active = (sessions.c.token_sha256 == _hash_token(token)) & (sessions.c.expires_at > time.time())
    with engine.connect() as connection:
        row = connection.execute(SELECT_ACCOUNTS.join(sessions).where(is_active)).first()
    return Account(*row) if row else None


def compute_csrf_token(token: str) -> str:
    """Derive the CSRF token from the session token, which another site cannot read."""
    return _hash_token(f"form {token}")


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
