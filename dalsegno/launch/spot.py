"""Listening for a cloud's notice that it is about to take a spot machine back.

The notice is no signal: it appears on the machine's metadata service, which has to be polled.
"""

import email.utils
import json
import logging
import socket
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from datetime import datetime
from http.client import HTTPException
from typing import Protocol

log = logging.getLogger("dalsegno")

POLL_INTERVAL = 1.0  # seconds
_FAILURES_BEFORE_WARNING = 3
# A proxy would answer for its own machine, or not at all.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class NoticeService(Protocol):
    """One cloud's metadata service."""

    url: str

    def seconds_left(self) -> float | None:
        """The time until this machine is taken back, or None if there is no notice."""


class Aws:
    """EC2's spot interruption notice, read with an IMDSv2 token. It comes two minutes ahead."""

    def __init__(self, url: str | None) -> None:
        self.url = url or "http://169.254.169.254"

    def seconds_left(self) -> float | None:
        token = _request(f"{self.url}/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"}, method="PUT")
        notice = _request_if_present(
            f"{self.url}/latest/meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token}
        )
        if notice is None:
            return None
        return datetime.fromisoformat(json.loads(notice)["time"]).timestamp() - time.time()


class Gcp:
    """Compute Engine's `preempted` flag. It gives no time, so the 30 s that every machine gets are assumed."""

    def __init__(self, url: str | None) -> None:
        self.url = url or "http://metadata.google.internal"

    def seconds_left(self) -> float | None:
        answer = _request(f"{self.url}/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"})
        return {"TRUE": 30.0, "FALSE": None}[answer.strip()]


class Azure:
    """Azure's scheduled events. They include those of neighbouring machines, and pauses that a job outlives."""

    def __init__(self, url: str | None) -> None:
        self.url = url or "http://169.254.169.254"

    def seconds_left(self) -> float | None:
        headers = {"Metadata": "true"}
        # The first request turns the service on, which can take two minutes.
        answer = _request(f"{self.url}/metadata/scheduledevents?api-version=2020-07-01", headers, timeout=130)
        events = [event for event in json.loads(answer)["Events"] if event["EventType"] != "Freeze"]
        if not events:
            return None
        name_url = f"{self.url}/metadata/instance/compute/name?api-version=2021-02-01&format=text"
        own_name = (_request_if_present(name_url, headers) or socket.gethostname()).strip()
        times = [_seconds_until(event["NotBefore"]) for event in events if own_name in event["Resources"]]
        return min(times, default=None)


def _seconds_until(http_date: str) -> float:
    """An event that has started has no date."""
    return email.utils.parsedate_to_datetime(http_date).timestamp() - time.time() if http_date else 0.0


SERVICES: dict[str, Callable[[str | None], NoticeService]] = {"aws": Aws, "gcp": Gcp, "azure": Azure}


def listen_for_notice(cloud: str, url: str | None, on_notice: Callable[[float], None]) -> None:
    """Poll in a thread, and call `on_notice` once, with the seconds that are left."""
    service = SERVICES[cloud](url and url.rstrip("/"))
    threading.Thread(target=lambda: on_notice(wait_for_notice(service)), name="spot-notice", daemon=True).start()


def wait_for_notice(service: NoticeService) -> float:
    """Return the seconds that are left, once there is a notice. A service that fails does not end the run."""
    failures = 0
    while True:
        try:
            seconds_left = service.seconds_left()
        except (OSError, HTTPException, ValueError, KeyError, TypeError) as error:
            failures += 1
            if failures == _FAILURES_BEFORE_WARNING:
                # An error, so that it is printed on every node and not only by rank 0.
                log.error(
                    f"spot_notice: {service.url} gives no usable answer ({type(error).__name__}: {error}). "
                    "Training goes on, but until it does, a preemption comes without warning."
                )
        else:
            if seconds_left is not None:
                return max(seconds_left, 0.0)
            failures = 0
        time.sleep(POLL_INTERVAL)


def _request(url: str, headers: dict[str, str], method: str = "GET", timeout: float = 5.0) -> str:
    with _OPENER.open(urllib.request.Request(url, headers=headers, method=method), timeout=timeout) as response:
        return response.read().decode()


def _request_if_present(url: str, headers: dict[str, str]) -> str | None:
    try:
        return _request(url, headers)
    except urllib.error.HTTPError as error:
        if error.code == 404:
            return None
        raise
