"""Requests to save or to stop, which a person leaves in the run folder for the job that is running there.

A request names its job, so a later launch ignores it. It stays in the folder until it has been carried out, so it
outlives a restart of the ranks or a rollback. The answer is in the status record of the attempt that carried it out.
"""

import logging
import re
import threading
import uuid
from typing import Literal

from llm.checkpoint.records import record_numbers
from llm.checkpoint.status import read_status_record
from llm.errors import Corrupt
from llm.stores import Store

log = logging.getLogger("dalsegno")

REQUEST_VERSION = 1
Action = Literal["save", "stop"]
_KEPT_ANSWERS = 32


def request_key(request_id: str) -> str:
    return f"requests/{request_id}.json"


def send_request(store: Store, action: Action, job: str) -> str:
    """Leave a request for `job`, and return its id."""
    request_id = uuid.uuid4().hex
    store.write_json(request_key(request_id), {"version": REQUEST_VERSION, "action": action, "job": job})
    return request_id


class RequestInbox:
    """The requests for one attempt. A background thread does all that involves the store."""

    def __init__(self, store: Store, job: str, attempt: int) -> None:
        self.store = store
        self.job = job
        self.attempt = attempt
        self._lock = threading.Lock()  # never held during a request to the store
        self._waiting: dict[str, Action] = {}  # by id
        self._saving: dict[str, int] = {}  # the step that is being saved, by id
        self._answers: dict[str, int | None] | None = None  # None until those of the attempt before are read
        self._seen: set[str] = set()
        self._obsolete: set[str] = set()

    # For the training thread.

    def wants(self, action: Action) -> bool:
        with self._lock:
            return action in self._waiting.values()

    def note_save(self, step: int) -> None:
        """Record that `step` is about to be saved, for all who have asked so far."""
        with self._lock:
            for request_id, action in list(self._waiting.items()):
                if action == "save":
                    del self._waiting[request_id]
                    self._saving[request_id] = step

    # For the background thread.

    def poll(self) -> None:
        """Take in the requests that are new."""
        matches = [re.fullmatch(r"requests/(\w+)\.json", key) for key in self.store.list("requests")]
        new_ids = {match[1] for match in matches if match} - self._seen
        if new_ids and self._answers is None:
            # The attempt before may have been killed between its answer and the deletion of the request.
            previous = read_status_record(self.store, self.attempt - 1)
            self._answers = {} if previous is None else dict(previous.answers)
        for request_id in sorted(new_ids):
            self._take_in(request_id)
            self._seen.add(request_id)

    def _take_in(self, request_id: str) -> None:
        key = request_key(request_id)
        try:
            request = self.store.read_json(key)
            if request is None:
                return  # it was withdrawn
            is_understood = request["version"] == REQUEST_VERSION and request["action"] in ("save", "stop")
        except (Corrupt, KeyError, TypeError):
            is_understood = False
        if not is_understood:
            log.warning(f"{self.store.url}/{key} is not a request that this release knows, so it is ignored.")
        elif request.get("job") != self.job or request_id in (self._answers or {}):
            self._obsolete.add(request_id)
        else:
            with self._lock:
                self._waiting[request_id] = request["action"]

    def answers(self, stored_step: int | None, stop_is_done: bool) -> dict[str, int | None]:
        """The latest requests that have been carried out, each with the step that was stored for it."""
        with self._lock:
            done = [key for key, step in self._saving.items() if stored_step is not None and stored_step >= step]
            if stop_is_done:
                done += [key for key, action in self._waiting.items() if action == "stop"]
            for request_id in done:
                self._saving.pop(request_id, None)
                self._waiting.pop(request_id, None)
        if done:
            self._obsolete.update(done)
            answers = (self._answers or {}) | dict.fromkeys(done, stored_step)
            self._answers = dict(list(answers.items())[-_KEPT_ANSWERS:])
        return self._answers or {}

    def delete_obsolete(self) -> None:
        """Delete the requests that are answered or are for an earlier job. Call once the answers are stored."""
        # To a superseded attempt, the requests for the live job look obsolete.
        if self._obsolete and max(record_numbers(self.store, "attempts"), default=0) == self.attempt:
            self.store.delete(map(request_key, self._obsolete))
            self._obsolete.clear()
