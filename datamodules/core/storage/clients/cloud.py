"""S3, Google Cloud Storage and Azure, through obstore."""

import importlib.util
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from datamodules.core.storage.clients.base import Client, Entries, Entry, RefusedError, ReplacedError, TransientError
from datamodules.errors import ConfigError, MissingDependencyError

SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "abfs", "abfs": "abfs", "abfss": "abfs"}
"""Each with the name under which fsspec keeps its settings."""
_RENAMED = {
    "s3": {"key": "access_key_id", "secret": "secret_access_key", "token": "session_token", "region_name": "region",
           "aws_access_key_id": "access_key_id", "aws_secret_access_key": "secret_access_key",
           "aws_session_token": "session_token", "endpoint_url": "endpoint", "requester_pays": "request_payer"},
    "gcs": {"endpoint_url": "base_url"},
    "abfs": {"endpoint_url": "endpoint", "sas_token": "sas_key"},
}  # fmt: skip
_LASTING = re.compile(r"status code: 4(?!08|29)\d\d|redirect without LOCATION|builder error", re.IGNORECASE)


def _use_aws_files(config: dict[str, Any]) -> None:
    """obstore reads the environment and an instance's role. Profiles and single sign-on come from boto3."""
    profile = config.pop("profile", None)
    if "access_key_id" in config or config.get("skip_signature") or (not profile and "AWS_ACCESS_KEY_ID" in os.environ):
        return
    files = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
    if not profile and not any(os.path.exists(os.path.expanduser(os.getenv(*file))) for file in files.items()):
        return
    if importlib.util.find_spec("boto3") is None:
        raise MissingDependencyError("AWS profiles need boto3. Run: pip install 'datamodules[cloud]'")
    import boto3  # type: ignore[import-untyped]  # noqa: PLC0415
    from botocore.exceptions import BotoCoreError  # type: ignore[import-untyped]  # noqa: PLC0415
    from obstore.auth.boto3 import Boto3CredentialProvider  # noqa: PLC0415

    try:
        session = boto3.Session(profile_name=profile)
        config["credential_provider"] = Boto3CredentialProvider(session, ttl=timedelta(minutes=5))
        if not (endpoint := session.client("s3").meta.endpoint_url).endswith(".amazonaws.com"):
            config.setdefault("endpoint", endpoint)
    except (BotoCoreError, ValueError) as error:
        raise RefusedError(f"found no AWS credentials ({error})") from None


def _config(kind: str, options: dict[str, Any]) -> dict[str, Any]:
    """fsspec's keys as obstore's. Others are taken to be obstore's own."""
    flat = {**options.get("client_kwargs", {}), **options}
    flat = {name: value for name, value in flat.items() if value is not None and name != "client_kwargs"}
    config = {_RENAMED[kind].get(name, name): value for name, value in flat.items()}
    token = config.pop("token", "google_default") if kind == "gcs" else "google_default"
    if str(config.pop("anon", False)).lower() in ("true", "1") or token == "anon":
        config["skip_signature"] = True
    if kind == "s3":
        config.pop("use_ssl", None)  # The endpoint's scheme says so.
        config.pop("config_kwargs", None)  # These tune boto's own requests.
        _use_aws_files(config)
        if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3"):
            config.setdefault("endpoint", endpoint)
    elif kind == "gcs":
        config.pop("project", None)
        if isinstance(token, dict):
            config["service_account_key"] = json.dumps(token)
        elif token not in ("anon", "google_default", "cloud"):
            config["application_credentials" if os.path.exists(token) else "bearer_token"] = token
    elif connection := config.pop("connection_string", os.environ.get("AZURE_STORAGE_CONNECTION_STRING")):
        parts = dict(part.split("=", 1) for part in connection.split(";") if "=" in part)
        names = {"AccountName": "account_name", "AccountKey": "account_key", "BlobEndpoint": "endpoint",
                 "SharedAccessSignature": "sas_key"}  # fmt: skip
        config = {ours: parts[theirs] for theirs, ours in names.items() if theirs in parts} | config
    return config


def _trust(verify: str | bool | None) -> dict[str, Any]:
    """boto's `verify`: false, or the file of a certificate authority."""
    if not isinstance(verify, str | os.PathLike) or not verify:
        return {"allow_invalid_certificates": True} if verify is False else {}
    try:
        return {"root_certificate": Path(verify).expanduser().read_bytes()}
    except OSError as error:
        raise ConfigError(f"Cannot read the certificates in {verify}: {error.strerror}.") from None


def _entry(meta: Any) -> Entry:
    return Entry(meta["size"], int(meta["last_modified"].timestamp()) * 10**9, meta["e_tag"] or "")


class CloudClient(Client):
    def __init__(self, origin: str, options: dict[str, Any], timeout: float) -> None:
        try:
            import obstore.store  # noqa: PLC0415
        except ImportError:
            raise MissingDependencyError(f"{origin} needs obstore. Run: pip install 'datamodules[cloud]'") from None
        scheme, _, bucket = origin.partition("://")
        self._errors, kind = obstore.exceptions, SCHEMES[scheme]
        settings: dict[str, Any] = {
            # The limit is on silence, since a whole request may rightly take long on a slow line.
            "client_options": {"allow_http": True, "read_timeout": timedelta(seconds=timeout), "timeout": "1h"},
            "retry_config": {"max_retries": 0},
        }
        try:
            url = f"{'gs' if kind == 'gcs' else scheme}://{bucket}"
            config = _config(kind, options)
            settings["client_options"] |= _trust(
                config.pop("verify", os.getenv("AWS_CA_BUNDLE") if kind == "s3" else None)
            )
            self._store: Any = obstore.store.from_url(url, **settings, **config)
        except self._errors.UnknownConfigurationKeyError as error:
            raise ConfigError(f"storage_options does not suit {origin}: {str(error).splitlines()[0]}") from None
        except (self._errors.BaseError, TypeError) as error:
            raise RefusedError(str(error).splitlines()[0]) from None

    @contextmanager
    def _classified(self) -> Iterator[None]:
        errors = self._errors
        try:
            yield
        except errors.NotFoundError:
            raise FileNotFoundError from None
        except errors.PreconditionError:
            raise ReplacedError from None
        except (errors.BaseError, ValueError) as error:
            cause = str(error).split("\n\nDebug source")[0]
            if "NoSuchBucket" in cause or "ContainerNotFound" in cause:
                raise FileNotFoundError from None
            if untrusted := re.search(r"InvalidCertificate\(\s*(\w+)", str(error)):
                raise RefusedError(f"its certificate is not accepted ({untrusted[1]})") from None
            is_transient = isinstance(error, errors.GenericError | errors.JoinError) and not _LASTING.search(cause)
            status = re.sub(r"<\?xml.*?<Code>(\w+)</Code>.*", r"\1", cause, flags=re.DOTALL)  # The rest echoes keys.
            raise (TransientError if is_transient else RefusedError)(status.splitlines()[0]) from None

    def head(self, key: str) -> Entry:
        if not key:
            raise FileNotFoundError
        with self._classified():
            return _entry(self._store.head(key))

    def list(self, key: str) -> Entries:
        with self._classified():
            found = self._store.list_with_delimiter(key or None)
        entries: Entries = {
            meta["path"].rpartition("/")[2]: _entry(meta) for meta in found["objects"] if meta["path"] != key
        }
        return entries | dict.fromkeys(prefix.rpartition("/")[2] for prefix in found["common_prefixes"])

    def get(self, key: str, start: int, stop: int, entry: Entry) -> memoryview:
        with self._classified():
            options = {"range": (start, stop), **({"if_match": entry.tag} if entry.tag else {})}
            response = self._store.get(key, options=options)
            if response.meta["size"] != entry.size or (response.meta["e_tag"] or "").strip('"') != entry.tag.strip('"'):
                raise ReplacedError
            return memoryview(response.bytes())
