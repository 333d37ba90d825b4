"""The validated TOML configuration. Flags override environment variables, which override the file."""

import difflib
import ipaddress
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from platformdirs import user_data_path
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from cotbox_clinic.domain.inference import ModelSettings
from cotbox_clinic.errors import ClinicError, InvalidInputError, NotFoundError, UsageError, format_validation_error
from cotbox_clinic.toml_files import read_toml


def _validate_ae_title(text: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", text.strip()):
        raise ValueError(f"{text!r} is not an AE title: 1 to 16 ASCII characters, no backslash")
    return text.strip()


class Address(NamedTuple):
    ae_title: str
    host: str
    port: int

    @classmethod
    def from_string(cls, text: str) -> Self:
        parts = re.fullmatch(r"([^@]+)@(?:\[(\S+)\]|([^\s:@]+)):(\d{1,5})", text.strip())
        if not parts or not 0 < int(parts[4]) < 65536:
            raise ValueError(f"{text!r} is not AE@HOST:PORT, such as PACS@10.0.0.5:104")
        return cls(_validate_ae_title(parts[1]), parts[2] or parts[3], int(parts[4]))


class AllowedSender(NamedTuple):
    """An entry of `node.allow`. The AE title `*` matches any title."""

    ae_title: str
    network: ipaddress.IPv4Network | ipaddress.IPv6Network

    @classmethod
    def from_string(cls, text: str) -> Self:
        title, _, network = text.partition("@")
        try:
            return cls(_validate_ae_title(title), ipaddress.ip_network(network.strip(), strict=False))
        except ValueError:
            raise ValueError(f"{text!r} is not AE@CIDR, such as PACS@10.0.0.5 or *@10.0.0.0/24") from None


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Resolve a relative path against the config file's directory, not the working directory."""
    return Path((info.context or {}).get("directory", ""), path.expanduser()).absolute()


def _wrap_scalar(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _strip_nonempty(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty")
    return text.strip()


def _normalize_network(text: str) -> str:
    """Return `text` in CIDR notation, which `ipaddress.ip_network` accepts in strict mode."""
    try:
        return str(ipaddress.ip_network(text.strip(), strict=False))
    except ValueError:
        raise ValueError(f"{text!r} is not an IP address or network, such as 10.0.0.5 or 10.0.0.0/24") from None


IpNetwork = Annotated[str, AfterValidator(_normalize_network)]
ResolvedPath = Annotated[Path, AfterValidator(_resolve_path)]
StringList = Annotated[tuple[Annotated[str, AfterValidator(_strip_nonempty)], ...], BeforeValidator(_wrap_scalar)]
PatternList = Annotated[tuple[str, ...], BeforeValidator(_wrap_scalar)]
Port = Annotated[int, Field(ge=0, le=65535)]


class ConfigSection(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _suggest_known_key(cls, values: Any) -> Any:
        for key in values.keys() - cls.model_fields.keys() if isinstance(values, dict) else ():
            if suggestions := difflib.get_close_matches(key.lower(), cls.model_fields, 1):
                raise ValueError(f"unknown key {key} (did you mean {suggestions[0]}?)")
        return values


class Tls(ConfigSection):
    certificate: ResolvedPath | None = Field(None, description="The local certificate chain, in PEM.")
    key: ResolvedPath | None = Field(None, description="The private key, unless `certificate` includes it.")
    ca: ResolvedPath | None = Field(None, description="CA certificates for verifying the peer, in PEM.")


class Node(ConfigSection):
    """The `[node]` table: reception, processing and retention of studies."""

    host: str = "127.0.0.1"
    port: Port = 11112
    ae_title: Annotated[str, AfterValidator(_validate_ae_title)] = "COTBOX"
    allow: StringList = Field((), description="AE@CIDR of each sender. Needed unless the host is loopback.")
    tls: Tls | None = Field(None, description="With `ca`, senders need a client certificate.")
    questions: StringList = Field((), description="Asked of every study, in place of the rules.")
    send_to: StringList = Field((), description="Peers' names or AE@HOST:PORT, for rules that name none.")
    quiet_seconds: float = Field(10, ge=0, le=86400, description="A study is complete after this long with no image.")
    keep_days: float = Field(7, ge=0, le=36500, description="Retention time of a finished study's images.")
    min_free_mb: int = Field(1024, ge=0, description="Images are refused when the spool's disk has less.")
    max_associations: int = Field(128, ge=1, description="Further associations wait for a free slot.")
    timeout_seconds: float = Field(30, gt=0, le=86400, description="Network timeout during an exchange with a peer.")
    idle_seconds: float = Field(300, gt=0, le=86400, description="Timeout for an idle association.")
    takeover_seconds: float = Field(60, gt=0, le=86400, description="Heartbeat timeout, after which a process is dead.")
    stall_seconds: float = Field(7200, ge=1, le=604800, description="A worker exits if its job stalls for this long.")
    attempts: int = Field(5, ge=1, description="Failures or crashes before a job is parked.")
    retry_seconds: float = Field(15, gt=0, le=86400, description="Maximum delay between delivery attempts.")
    status_host: str = "127.0.0.1"
    status_port: Port | None = Field(None, description="Serves /health and /metrics.")

    @model_validator(mode="after")
    def _validate_allowed_senders(self) -> Self:
        for text in self.allow:
            AllowedSender.from_string(text)
        return self


class Peer(ConfigSection):
    """A `[peers.NAME]` table: a destination for reports, or a source of studies."""

    address: str | None = Field(None, description="AE@HOST:PORT, for C-STORE, C-FIND, C-GET and C-MOVE.")
    url: str | None = Field(None, pattern=r"^https?://[^@/]+(/|$)", description="A DICOMweb root.")
    folder: ResolvedPath | None = None
    tls: Tls | None = Field(None, description="An empty table trusts the system's certificate authorities.")
    authorization_env: str | None = Field(None, description="The variable that holds the Authorization header.")
    retrieve: Literal["get", "move"] = "get"
    hold_for_review: bool = Field(False, description="Gets a report only once a verifier has verified it.")
    also_send: Annotated[tuple[Literal["presentation_state", "key_image"], ...], BeforeValidator(_wrap_scalar)] = ()

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        if [self.address, self.url, self.folder].count(None) != 2:
            raise ValueError("give exactly one of address, url and folder")
        if self.address is not None:
            Address.from_string(self.address)
        if self.tls and (self.folder or (self.url or "").startswith("http:")):
            raise ValueError("tls needs an address or an https url")
        if self.hold_for_review and self.also_send:
            raise ValueError("also_send cannot go with hold_for_review: those objects show the unverified answer")
        return self


class Rule(ConfigSection):
    """A `[[rules]]` table. The first rule that an image of the study matches decides."""

    name: str
    match: dict[str, PatternList] = Field({}, description="DICOM keyword or tag: patterns with * and ?, in any case.")
    sender: PatternList = Field((), description="Patterns for the sender's AE title.")
    max_study_age_days: int | None = Field(
        None, ge=0, le=36500, description="A study whose Study Date is older than this does not match."
    )
    questions: StringList = Field(min_length=1)
    model: str | None = Field(None, description="Overrides `model.name`.")
    window: str | None = Field(None, description="A named window, as for `render`.")
    priority: int = Field(0, ge=-1000, le=1000, description="Jobs with a higher priority run first.")
    send_to: StringList | None = Field(None, description="Overrides `node.send_to`.")


class Review(ConfigSection):
    """The `[review]` table: the QA web pages."""

    host: str = "127.0.0.1"
    port: Port = 8080
    certificate: ResolvedPath | None = None
    key: ResolvedPath | None = None
    organization: str = Field("", max_length=64, description="Named in verified reports.")
    trusted_proxies: Annotated[tuple[IpNetwork, ...], BeforeValidator(_wrap_scalar)] = Field(
        (), description="IP addresses or networks of the TLS-terminating proxies in front of the pages."
    )


class Config(ConfigSection):
    home: ResolvedPath = Field(
        description="Holds the database, the spool and the reports. Default: the user's data directory."
    )
    database_url: str = Field(description="Default: SQLite in `home`.")
    spool_dir: ResolvedPath = Field(description="Default: `spool` in `home`.")
    reports_dir: ResolvedPath = Field(description="Default: `reports` in `home`.")
    model: ModelSettings = ModelSettings()
    node: Node = Field(default_factory=Node)
    review: Review = Field(default_factory=Review)
    peers: dict[str, Peer] = {}
    rules: tuple[Rule, ...] = ()

    model_config = ConfigDict(json_schema_extra={"required": []})

    @model_validator(mode="after")
    def _validate_destinations(self) -> Self:
        for names in (self.node.send_to, *(rule.send_to or () for rule in self.rules)):
            for name in names:
                self.get_peer(name)
        return self

    @property
    def peer_names(self) -> list[str]:
        """The names of the `[peers]` tables, and each AE@HOST:PORT that is used as a destination."""
        rule_destinations = (name for rule in self.rules for name in rule.send_to or ())
        return list(dict.fromkeys([*self.peers, *self.node.send_to, *rule_destinations]))

    def get_peer(self, name: str) -> Peer:
        """Return the `[peers]` table `name`, or parse `name` as AE@HOST:PORT. Raise ValueError if it is neither."""
        if name in self.peers:
            return self.peers[name]
        if "@" not in name:
            raise ValueError(f"{name!r} is neither AE@HOST:PORT nor a peer ({', '.join(self.peers) or 'none is set'})")
        Address.from_string(name)
        return Peer(address=name)


def get_default_home() -> Path:
    return Path(os.environ.get("COTBOX_HOME") or user_data_path("cotbox-clinic", appauthor=False)).expanduser()


def get_config_path(file: Path | None = None) -> Path:
    """Return the path of the config file, which need not exist."""
    return (file or Path(os.environ.get("COTBOX_CONFIG") or get_default_home() / "config.toml")).expanduser()


def load_config(file: Path | None = None, **flags: Any) -> Config:
    """Load the configuration, and create its `home` directory with mode 0700 if it is missing.

    `flags` are overrides by table, as in `model={"name": name}`; None and [] are ignored. Raises InvalidInputError
    for an invalid file or environment variable, and UsageError for an invalid flag.
    """
    path = get_config_path(file)
    values = _read_config_file(path) if file or os.environ.get("COTBOX_CONFIG") or path.exists() else {}
    values = _merge_settings(values, _read_environment())
    config = _validate_config(values, path, InvalidInputError, f"{path}: " if path.exists() else "")
    if (overridden := _merge_settings(values, flags)) != values:
        config = _validate_config(overridden, path, UsageError, "")
    config.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    return config


def _read_config_file(path: Path) -> dict[str, Any]:
    try:
        return read_toml(path)
    except FileNotFoundError:
        raise NotFoundError(f"There is no config file {path}. `cotbox-clinic init` writes one.") from None


def _read_environment() -> dict[str, Any]:
    """Map COTBOX_DATABASE_URL to `database_url`, COTBOX_NODE__PORT to `node.port`, and so on."""
    values: dict[str, Any] = {}
    for name, text in os.environ.items():
        key, _, nested_key = name.removeprefix("COTBOX_").lower().partition("__")
        if name.startswith("COTBOX_") and key in Config.model_fields and text:
            value = str(Path(text).expanduser().absolute()) if key == "home" or key.endswith("_dir") else text
            values = _merge_settings(values, {key: {nested_key: value} if nested_key else value})
    return values


def _merge_settings(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, dict):
            if isinstance(table := base.get(key, {}), dict) and (table := _merge_settings(table, value)):
                merged[key] = table
        elif value is not None and value != []:
            merged[key] = value
    return merged


def _validate_config(values: dict[str, Any], path: Path, error_type: type[ClinicError], message_prefix: str) -> Config:
    home = path.parent / Path(str(values.get("home", get_default_home().absolute()))).expanduser()
    home = home.absolute()
    directories = {"spool_dir": home / "spool", "reports_dir": home / "reports"}
    defaults = {"home": home, "database_url": f"sqlite:///{home / 'clinic.db'}", **directories}
    try:
        return Config.model_validate(defaults | values, context={"directory": path.parent})
    except ValidationError as error:
        raise error_type(message_prefix + format_validation_error(error)) from None
