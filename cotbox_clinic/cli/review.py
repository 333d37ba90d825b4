"""`review` and `users`: the QA web pages and their accounts."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

from cotbox_clinic.cli.context import open_database, tolerate_invalid_dicom
from cotbox_clinic.cli.options import ConfigFile, Json
from cotbox_clinic.cli.output import print_json_lines, print_table
from cotbox_clinic.services.local_user import get_current_user

app = typer.Typer()
users_app = typer.Typer(help="Add, list and remove the accounts of the review pages.", no_args_is_help=True)
app.add_typer(users_app, name="users")

AccountName = Annotated[str, Argument(metavar="NAME", help="The name to sign in with.")]


@app.command("review")
@tolerate_invalid_dicom()
def serve_review_pages(
    host: Annotated[str | None, Option(metavar="H", help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(metavar="P", help="Default: 8080.")] = None,
    organization: Annotated[str | None, Option(metavar="NAME", help="Named in verified reports.")] = None,
    config_file: ConfigFile = None,
) -> None:
    """Serve the web pages on which QA staff review answers and verify reports."""
    from cotbox_clinic.node.tables import deliveries
    from cotbox_clinic.web.app import run_web_server
    from cotbox_clinic.web.dependencies import AppState

    overrides = {"host": host, "port": port, "organization": organization}
    with open_database(config_file, review=overrides) as (config, engine):
        run_web_server(AppState(engine, config.review, deliveries))


@users_app.command("add")
def add_user(
    name: AccountName,
    full_name: Annotated[
        str | None, Option(metavar="FAMILY^GIVEN", help="The name in verified reports. Default: NAME.")
    ] = None,
    verifier: Annotated[bool, Option("--verifier", help="May verify and withdraw reports.")] = False,
    config_file: ConfigFile = None,
) -> None:
    """Add an account. Its password is prompted for, or read from standard input."""
    from cotbox_clinic.web.auth.accounts import add_account, build_account

    account = build_account(name, full_name, verifier)
    if sys.stdin.isatty():
        password = typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    else:
        password = sys.stdin.readline().rstrip("\r\n")
    with open_database(config_file) as (_, engine):
        add_account(engine, account, password, get_current_user())
    print(f"Added {account.name} as a {account.role}.")


@users_app.command("list")
def list_users(as_json: Json = False, config_file: ConfigFile = None) -> None:
    """List the accounts."""
    from cotbox_clinic.web.auth.accounts import list_accounts

    with open_database(config_file) as (_, engine):
        accounts = list_accounts(engine)
    if as_json:
        print_json_lines(map(asdict, accounts))
    elif accounts:
        print_table([("Name", "Full name", "Role"), *((each.name, each.full_name, each.role) for each in accounts)])
    else:
        print("There are no accounts yet. `cotbox-clinic users add NAME` adds one.")


@users_app.command("remove")
def remove_user(name: AccountName, config_file: ConfigFile = None) -> None:
    """Remove an account and end its sessions. Its verdicts stay."""
    from cotbox_clinic.web.auth.accounts import remove_account

    with open_database(config_file) as (_, engine):
        print(f"Removed {remove_account(engine, name, get_current_user())}.")
