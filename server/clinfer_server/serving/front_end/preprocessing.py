"""Tokenising and decoding in a front end's process.

A front end learns of a network's preprocessor by being refused. Each workload says which one was applied,
and if that is not the network's, the engine answers with the right one. That also covers reloads.
"""

import pickle
import threading

from clinfer.errors import Error, NotFoundError
from clinfer_server.media.preprocessor import (
    FAILURE,
    IMAGE,
    TEXT,
    Preprocessor,
    StalePreprocessorError,
    check_in_time,
    holds_strings,
    may_split,
    preprocessing_threads,
)
from clinfer_server.serving.failures import picklable, public
from clinfer_server.serving.front_end.remote_submitter import RemoteSubmitter
from clinfer_server.serving.workload import Cancellable, Completion, Origin, Result, Workload


class Preprocessing:
    """A submitter that passes any other workload on as it is."""

    def __init__(self, submitter: RemoteSubmitter) -> None:
        self._submitter = submitter
        self.cancel = submitter.cancel
        self._known: dict[tuple[str, str], Preprocessor] = {}
        """By the network's name and version."""
        self._threads = preprocessing_threads()
        self._unpickling = threading.Lock()

    def submit(
        self, workload: Workload, origin: Origin, arrived: float, call: Cancellable, done: Completion
    ) -> None:
        inputs = workload.inputs
        if not (TEXT in inputs or IMAGE in inputs) or not holds_strings(inputs.get(TEXT, inputs.get(IMAGE))):
            self._submitter.submit(workload, origin, arrived, call, done)
            return
        preprocessor = self._known.get(_key(workload))
        if preprocessor and preprocessor.input.name not in inputs:
            preprocessor = None
        if not preprocessor or preprocessor.is_quick(inputs):
            self._send(preprocessor, workload, origin, arrived, call, done)
        else:
            self._threads.submit(self._send, preprocessor, workload, origin, arrived, call, done)

    def _send(
        self,
        preprocessor: Preprocessor | None,
        workload: Workload,
        origin: Origin,
        arrived: float,
        call: Cancellable,
        done: Completion,
    ) -> None:
        def answer(outcome: Result | Error) -> None:
            if isinstance(outcome, StalePreprocessorError):
                self._threads.submit(self._retry, outcome, workload, origin, arrived, call, done)
                return
            if isinstance(outcome, NotFoundError):
                self._known.pop(_key(workload), None)
            done(outcome)

        sent = workload._replace(preprocessor="")
        if preprocessor:
            try:
                check_in_time(call.has_ended, min(origin.deadline, arrived + workload.timeout))
                splits = may_split(workload.outputs, workload.retention)
                inputs = preprocessor(workload.inputs, may_split=splits).flattened()
            except Exception as exception:  # the engine raises it, unless the preprocessor is stale
                inputs = {FAILURE: picklable(public(exception))}
            sent = workload._replace(inputs=inputs, preprocessor=preprocessor.id)
        self._submitter.submit(sent, origin, arrived, call, answer)

    def _retry(
        self,
        stale: StalePreprocessorError,
        workload: Workload,
        origin: Origin,
        arrived: float,
        call: Cancellable,
        done: Completion,
    ) -> None:
        key = _key(workload)
        try:
            with self._unpickling:  # a tokenizer is slow to build, and many requests may have been refused
                if not stale.pickled:
                    self._known.pop(key, None)
                elif not ((known := self._known.get(key)) and known.id == stale.id):
                    self._known[key] = pickle.loads(stale.pickled)
        except Exception as exception:
            done(public(exception))
        else:
            self.submit(workload, origin, arrived, call, done)


def _key(workload: Workload) -> tuple[str, str]:
    return workload.network, workload.version or ""
