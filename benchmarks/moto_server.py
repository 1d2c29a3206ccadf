"""A script that serves moto's S3 on a loopback port, and answers one request at a time.

moto's own server shares its state between threads with no lock, so a listing during a write can fail with a 500.
"""

import io
import sys
import threading
from typing import Any

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import run_simple
from werkzeug.wsgi import get_input_stream


def main() -> None:
    moto = DomainDispatcherApplication(create_backend_app)
    lock = threading.Lock()

    def application(environ: dict[str, Any], start_response: Any) -> list[bytes]:
        # The body is read first, so that a slow upload holds up no other request.
        environ["wsgi.input"] = io.BytesIO(get_input_stream(environ).read())
        with lock:
            return list(moto(environ, start_response))

    run_simple("127.0.0.1", int(sys.argv[1]), application, threaded=True)


if __name__ == "__main__":
    main()
