"""Credentials for stores: which variables hold them, and keeping them out of messages."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from schemas.fields import SECRET_IN_URL

# Values only. Variables that name files or profiles, such as AWS_PROFILE, belong to their machine.
_VARIABLE = re.compile(
    r"AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|SESSION_TOKEN|(DEFAULT_)?REGION|ENDPOINT_URL(_S3)?|EC2_METADATA_DISABLED)"
    r"|AZURE_STORAGE_\w+|AZURE_(TENANT_ID|CLIENT_ID|CLIENT_SECRET)|GOOGLE_CLOUD_PROJECT|FSSPEC_[A-Z0-9]+_\w+|HF_TOKEN"
)
_SECRET_NAME = re.compile(r"key|secret|token|password|credential|connection_string", re.IGNORECASE)
_WAYS_TO_LOG_IN = ("google_default", "cloud", "anon", "cache", "browser")  # values of gcsfs's `token`
_SHORTEST_SECRET = 6  # hiding less would garble ordinary words


def credential_variables(also: Collection[str] = ()) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name in also or _VARIABLE.fullmatch(name)}


def adopt_credentials(variables: Mapping[str, str]) -> None:
    # This machine's token would not belong to that key.
    if "AWS_ACCESS_KEY_ID" in variables and "AWS_SESSION_TOKEN" not in variables:
        os.environ.pop("AWS_SESSION_TOKEN", None)
    os.environ.update(variables)


def secrets_in(url: str, options: Mapping[str, Any]) -> list[str]:
    found = [*_secret_values(options), *_secret_values(credential_variables()), *_in_url(url)]
    return sorted((secret for secret in found if len(secret) >= _SHORTEST_SECRET), key=len, reverse=True)


def names_secrets(url: str, options: Mapping[str, Any]) -> bool:
    return any(_secret_values(options)) or any(_in_url(url))


def _in_url(text: str) -> list[str]:
    return [secret for match in SECRET_IN_URL.findall(text) for secret in match if secret]


def _secret_values(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_values(value)
        elif isinstance(value, str | int) and not isinstance(value, bool) and value not in _WAYS_TO_LOG_IN:
            yield from [str(value)] if _SECRET_NAME.search(str(name)) else _in_url(str(value))


def hidden(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return text
