"""Reviewer accounts and password hashing. Each addition and removal is an audit event."""

import hashlib
import hmac
import re
import secrets
import unicodedata
from dataclasses import asdict, dataclass

from sqlalchemy import Engine, select

from cotbox_clinic.audit import append_event
from cotbox_clinic.audit.normalization import normalize_identifier
from cotbox_clinic.database import begin_write_transaction
from cotbox_clinic.errors import ConflictError, NotFoundError, UsageError
from cotbox_clinic.web.auth.tables import accounts

MIN_PASSWORD_LENGTH, MAX_PASSWORD_LENGTH = 8, 1000
# scrypt's N, r and p: 32 MB and a few tenths of a second per hash.
SCRYPT_PARAMETERS = (2**15, 8, 3)


@dataclass(frozen=True)
class Account:
    name: str
    full_name: str
    verifier: bool

    @property
    def role(self) -> str:
        return "verifier" if self.verifier else "reviewer"


SELECT_ACCOUNTS = select(accounts.c.name, accounts.c.full_name, accounts.c.verifier)


def build_account(name: str, full_name: str | None, verifier: bool) -> Account:
    """Return an account with a normalized `name`. Raise UsageError if `name` or `full_name` is invalid."""
    if not re.fullmatch(r"[^\W_][\w.@-]{0,63}", key := normalize_identifier(name)):
        raise UsageError(f"{name!r} cannot be an account's name. Use up to 64 letters, digits and . _ - @")
    full_name = (full_name or name).strip()
    if not (full_name.isprintable() and re.fullmatch(r"[^\\]*\w[^\\]*", full_name) and len(full_name.encode()) <= 64):
        raise UsageError(f"{full_name!r} cannot be a name in a DICOM report. Use up to 64 bytes, and no backslash.")
    return Account(key, full_name, verifier)


def add_account(engine: Engine, account: Account, password: str, actor: str) -> None:
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        raise UsageError(f"A password has {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH} characters.")
    row = {**asdict(account), "password_hash": hash_password(password), "failures": 0, "failed_at": 0}
    with begin_write_transaction(engine) as connection:
        if connection.execute(SELECT_ACCOUNTS.where(accounts.c.name == account.name)).first():
            raise ConflictError(
                f"There is already an account {account.name}. To change it, remove it and add it again."
            )
        connection.execute(accounts.insert(), row)
        append_event(connection, "account_added", asdict(account), actor=actor)


def remove_account(engine: Engine, name: str, actor: str) -> str:
    """Delete the account and its sessions, and return its normalized name."""
    name = normalize_identifier(name)
    with begin_write_transaction(engine) as connection:
        if not connection.execute(accounts.delete().where(accounts.c.name == name)).rowcount:
            raise NotFoundError(f"There is no account {name}. `cotbox-clinic users list` shows them.")
        append_event(connection, "account_removed", {"name": name}, actor=actor)
    return name


def list_accounts(engine: Engine) -> list[Account]:
    with engine.connect() as connection:
        return [Account(*row) for row in connection.execute(SELECT_ACCOUNTS.order_by(accounts.c.name))]


def hash_password(password: str) -> str:
    return _compute_scrypt_hash(password, secrets.token_hex(16), *SCRYPT_PARAMETERS)


def verify_password(password: str, password_hash: str) -> bool:
    n, r, p, salt, _ = password_hash.split("$")
    return hmac.compare_digest(_compute_scrypt_hash(password, salt, int(n), int(r), int(p)), password_hash)


def _compute_scrypt_hash(password: str, salt: str, n: int, r: int, p: int) -> str:
    # A terminal and a browser may send different Unicode normalization forms.
    encoded = unicodedata.normalize("NFKC", password).encode(errors="surrogatepass")
    key = hashlib.scrypt(encoded, salt=salt.encode(), n=n, r=r, p=p, maxmem=2**26)
    return f"{n}${r}${p}${salt}${key.hex()}"
