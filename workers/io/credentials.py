"""Finds the options and environment variables that hold credentials, and keeps their values out of messages."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from schemas.urls import HIDDEN, secrets_in_urls, without_url_secrets

# Variables that name files or profiles, such as AWS_PROFILE, are left out: they apply only to their own machine.
_VARIABLE = re.compile(
    r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|(DEFAULT_)?REGION|ENDPOINT_URL(_S3)?|EC2_METADATA_DISABLED)"
    r"|AZURE_STORAGE_\w+|AZURE_(TENANT_ID|CLIENT_ID|CLIENT_SECRET)|GOOGLE_CLOUD_PROJECT|FSSPEC_[A-Z0-9]+_\w+|HF_TOKEN"
)
# Options and variables whose names end like this hold no secret. Any other value is treated as a secret.
_HARMLESS_NAME = re.compile(
    r"(^|[_.])(endpoint(_url)?(_s3)?|region(_name)?|profile|project|account_(name|host)|(tenant|client)_id|host|port"
    r"|username|anon|verify|use_ssl|acl|addressing_style|signature_version|mode|consistency|revision|cache_type"
    r"|disabled|timeout|retries|max_(attempts|concurrency|pool_connections)|block_?size"
    r"|checksum_(calculation|validation))$"
)
_LOGIN_METHODS = ("google_default", "cloud", "anon", "cache", "browser")  # values of gcsfs's `token`
_MIN_SECRET_LENGTH = 6  # hiding less would garble ordinary words


def credential_variables(also: Collection[str] = ()) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name in also or _VARIABLE.fullmatch(name)}


def adopt_credentials(variables: Mapping[str, str]) -> None:
    # This machine's session token would not match the adopted key.
    if "AWS_ACCESS_KEY_ID" in variables and "AWS_SESSION_TOKEN" not in variables:
        os.environ.pop("AWS_SESSION_TOKEN", None)
    os.environ.update(variables)


def secrets_in(url: str, options: Mapping[str, Any]) -> list[str]:
    """Returns the texts to hide in a message about this URL, the longest first."""
    found = [*_secret_values(options), *_secret_values(credential_variables()), *secrets_in_urls(url)]
    # A library may quote just the token of `Bearer TOKEN`, or the password of `user:PASSWORD`.
    pieces = {piece for secret in found for piece in (secret, *re.split(r"[\s:;&=]", secret))}
    return sorted((piece for piece in pieces if len(piece) >= _MIN_SECRET_LENGTH), key=len, reverse=True)


def first_secret_key(options: Mapping[str, Any]) -> str | None:
    """Returns the name of an option that is not known to be harmless."""
    for name, value in options.items():
        if isinstance(value, Mapping):
            if inner := first_secret_key(value):
                return f"{name}.{inner}"
        elif any(_secret_values({name: value})):
            return str(name)
    return None


def credentials_among(variables: Mapping[str, str]) -> list[str]:
    """Returns the names of the variables that hold a store's secret, or a URL with a secret."""
    return [
        name
        for name, value in variables.items()
        if (first_secret_key({name: value}) if _VARIABLE.fullmatch(name) else secrets_in_urls(value))
    ]


def _secret_values(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_values(value)
        elif isinstance(value, list | tuple):
            yield from (secret for item in value for secret in _secret_values({name: item}))
        elif _HARMLESS_NAME.search(str(name).lower()):
            yield from secrets_in_urls(str(value))
        elif not (value is None or isinstance(value, bool) or value in _LOGIN_METHODS):
            yield str(value)


def hidden(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return without_url_secrets(text)
