"""Throwaway certificates for a loopback server."""

import shutil
import subprocess
from pathlib import Path

from stepfleet.core.errors import ConfigError

# Python 3.13 verifies strictly: it wants key usage on the authority and key identifiers on both certificates.
_CONFIG = """
[req]
distinguished_name = name
[name]
[ca]
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign
subjectKeyIdentifier = hash
[server]
subjectAltName = IP:127.0.0.1, DNS:localhost
authorityKeyIdentifier = keyid
"""
_COMMANDS = (
    "ecparam -name prime256v1 -genkey -noout -out ca.key",
    "ecparam -name prime256v1 -genkey -noout -out server.key",
    "req -config openssl.cnf -new -x509 -days 365 -key ca.key -subj /CN=stepfleet-test -extensions ca -out ca.crt",
    "req -config openssl.cnf -new -key server.key -subj /CN=localhost -out server.csr",
    "x509 -req -in server.csr -days 365 -CA ca.crt -CAkey ca.key -set_serial 1"
    " -extfile openssl.cnf -extensions server -out server.crt",
)


def make_certificates(directory: Path) -> None:
    """Write ca.crt, and server.crt with server.key for 127.0.0.1."""
    if not shutil.which("openssl"):
        raise ConfigError("tls=True needs the openssl program to make certificates: install it")
    (directory / "openssl.cnf").write_text(_CONFIG)
    for command in _COMMANDS:
        subprocess.run(["openssl", *command.split()], cwd=directory, check=True, capture_output=True)
