"""TLS between two holders of one key.

Python 3.10's ``ssl`` takes no pre-shared key. So each end takes the key as an Ed25519 private key,
makes the same certificate for it, and trusts that certificate alone.
"""

import datetime
import os
import platform
import ssl
import tempfile
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from qiattn.service.keys import Key

_AES, _CHACHA = "ECDHE-ECDSA-AES128-GCM-SHA256", "ECDHE-ECDSA-CHACHA20-POLY1305"


@lru_cache(maxsize=8)
def context(key: Key, *, server: bool) -> ssl.SSLContext:
    """Both ends must prove that they hold ``key``."""
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    made.check_hostname, made.verify_mode = False, ssl.CERT_REQUIRED
    # A Cortex-A9 has no AES instructions, so it needs ChaCha20, which OpenSSL has in NEON. Python
    # 3.10 cannot choose the cipher under TLS 1.3.
    made.minimum_version = made.maximum_version = ssl.TLSVersion.TLSv1_2
    made.set_ciphers(_CHACHA if platform.machine().startswith("armv") else f"{_AES}:{_CHACHA}")
    made.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION

    private = Ed25519PrivateKey.from_private_bytes(key.secret)
    certificate = _certificate(private)
    made.load_verify_locations(cadata=certificate.decode())
    # ssl reads a private key only from a file, so that file is encrypted.
    password = os.urandom(32).hex().encode()
    encrypted = private.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(password),
    )
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "key.pem")).write_bytes(encrypted + certificate)
        made.load_cert_chain(path, password=password)
    return made


def _certificate(private: Ed25519PrivateKey) -> bytes:
    """It is valid at any date, because a board has no battery for its clock."""
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "qiattn")])
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=private.public_key(),
        serial_number=1,
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31),
    )
    return builder.sign(private, None).public_bytes(serialization.Encoding.PEM)
