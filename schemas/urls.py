"""Keeps what may be a credential out of the URLs that are recorded or shown.

A URL's protocol, host and path are taken to be harmless, and so is a plain name before an @ where the protocol has one.
Anything else before an @, and any query, may be a secret whatever it is called.
"""

import re

HIDDEN = "***"

# In these protocols, the name before an @ is a user, an Azure container, or a Hub repository before its revision.
_NAME_BEFORE_AT = {"sftp", "ssh", "ftp", "smb", "hdfs", "webhdfs", "abfs", "abfss", "az", "wasb", "wasbs", "hf"}
# An S3 secret can hold a slash, so after a colon that starts no port, all up to the @ counts.
_USER = re.compile(r"\b([A-Za-z][\w+.-]*)://([^\s/@:]*:(?!\d*(?:[/\s]|$))[^\s]*|[^\s/]+)@")
# Without an =, a ? may be a glob's.
_QUERY = re.compile(r"(://[^\s?#]*[?#])([^\s/=?]*=[^\s'\"]*|[\w%+-]{16,}(?![^\s'\"]))")


def secrets_in_urls(text: str) -> list[str]:
    """Returns the parts of the text's URLs that may be secret."""
    users = [user for protocol, user in _USER.findall(text) if ":" in user or protocol.lower() not in _NAME_BEFORE_AT]
    return [part for part in (*users, *(query for _, query in _QUERY.findall(text))) if part != HIDDEN]


def without_url_secrets(text: str) -> str:
    for secret in secrets_in_urls(text):
        text = text.replace(f"://{secret}@", f"://{HIDDEN}@")
    return _QUERY.sub(rf"\1{HIDDEN}", text)
