"""`listen`, `worker` and `demo`."""

import threading
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cotbox_clinic.cli import admin, fetch, jobs
from cotbox_clinic.cli.context import tolerate_invalid_dicom
from cotbox_clinic.cli.options import ConfigFile, ModelOverrides, add_model_options
from cotbox_clinic.domain.question_limits import validate_questions

app = typer.Typer()
app.add_typer(admin.app)
app.add_typer(fetch.app)
app.add_typer(jobs.app, name="jobs")

StatusPort = Annotated[int | None, Option(metavar="P", min=0, max=65535, help="Serve /health and /metrics on it.")]


@app.command("demo")
@add_model_options("name", "device", "epochs")
@tolerate_invalid_dicom()
def start_demo(
    *,
    output_directory: Annotated[
        Path | None, Option("--out", metavar="DIR", help="A new directory for all output. Default: a temporary one.")
    ] = None,
    model_overrides: ModelOverrides,
) -> None:
    """Start a node and a stand-in PACS on this machine, send a real image, and show the report."""
    from cotbox_clinic.cli.demo import run_demo
    from cotbox_clinic.config import load_config

    run_demo(load_config(model=model_overrides).model, output_directory)


@app.command("listen")
@add_model_options()
@tolerate_invalid_dicom()
def start_listener(
    *,
    host: Annotated[str | None, Option(metavar="H", help="Default: 127.0.0.1. Any other needs --allow.")] = None,
    port: Annotated[int | None, Option(metavar="P", help="Default: 11112.")] = None,
    ae_title: Annotated[str | None, Option(metavar="T", help="Default: COTBOX.")] = None,
    question: Annotated[
        list[str] | None, Option(metavar="Q", help="Ask this of every study, in place of the rules. May be repeated.")
    ] = None,
    send_to: Annotated[
        list[str] | None, Option(metavar="AE@HOST:PORT", help="A report destination or peer name. May be repeated.")
    ] = None,
    allow: Annotated[list[str] | None, Option(metavar="AE@CIDR", help="An allowed sender. May be repeated.")] = None,
    quiet_seconds: Annotated[
        float | None, Option(metavar="S", help="A study is complete after this long with no image. Default: 10.")
    ] = None,
    no_worker: Annotated[bool, Option("--no-worker", help="Load no model; leave the jobs to `worker`s.")] = False,
    status_port: StatusPort = None,
    model_overrides: ModelOverrides,
    config_file: ConfigFile = None,
) -> None:
    """Receive studies by C-STORE, ask each the questions of its rule, and deliver the reports."""
    questions = validate_questions(question) if question else None

    from cotbox_clinic.config import load_config
    from cotbox_clinic.logs import configure_logging
    from cotbox_clinic.node.runtime.periodic import install_signal_handlers, wait_for_stop
    from cotbox_clinic.node.server import run_listener

    network = {"host": host, "port": port, "ae_title": ae_title, "allow": allow, "status_port": status_port}
    routing = {"questions": questions, "send_to": send_to, "quiet_seconds": quiet_seconds}
    config = load_config(config_file, node=network | routing, model=model_overrides)
    configure_logging()
    install_signal_handlers(stop := threading.Event())
    with run_listener(config, stop, with_worker=not no_worker):
        wait_for_stop(stop)


@app.command("worker")
@add_model_options("name", "device", "precision")
@tolerate_invalid_dicom()
def start_worker(
    *,
    status_port: StatusPort = None,
    model_overrides: ModelOverrides,
    config_file: ConfigFile = None,
    supervised: Annotated[int | None, Option(hidden=True, help="The log level of the `listen` that starts it.")] = None,
) -> None:
    """Load a model and answer the studies that a `listen` has queued. Run one for each GPU or machine."""
    from cotbox_clinic.config import load_config
    from cotbox_clinic.logs import configure_logging
    from cotbox_clinic.node.server import run_supervised_worker, run_worker_process

    if supervised is not None:
        configure_logging(supervised)
        run_supervised_worker()
    else:
        config = load_config(config_file, model=model_overrides)
        configure_logging()
        run_worker_process(config, threading.Event(), status_port)
