"""The container's health check. It exits with 0 if the server that the FOVEIQ_ variables describe is ready."""

import http.client
import os
import ssl
import sys

TIMEOUT_S = 4


def is_ready() -> bool:
    host, port = os.environ.get("FOVEIQ_HOST", ""), int(os.environ.get("FOVEIQ_PORT", 8000))
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    connection = http.client.HTTPConnection(host, port, TIMEOUT_S)
    if os.environ.get("FOVEIQ_TLS_CERT"):
        # The certificate is for the server's public name, and this request holds nothing secret.
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(host, port, timeout=TIMEOUT_S, context=context)
    try:
        connection.request("GET", "/v2/health/ready")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException) as error:
        print(f"the server on port {port} is not ready: {error}", file=sys.stderr)
        return False
    finally:
        connection.close()


if __name__ == "__main__":
    sys.exit(not is_ready())
