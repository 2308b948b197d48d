"""Writes one trace of all the backends of a command."""

import json
from contextlib import suppress
from pathlib import Path

from forerun.backends.backend import Backend
from forerun.backends.profile import Profile, name_event
from forerun.files import replacing

TRACE_OPENING = b'{"traceEvents": [\n'


class Recorder:
    """Profiles the backends of a command, and writes one trace of them all."""

    def __init__(self) -> None:
        self._own = Profile()  # of the backends in this process
        self._sharded: list[Backend] = []  # the backends that are spread over ranks

    def attach(self, backend: Backend) -> None:
        if backend.is_sharded:
            backend.on_ranks(_begin_profile)
            self._sharded.append(backend)
        else:
            _begin_profile(backend, self._own)

    def finish(self, path: Path) -> str:
        """Writes the trace in Chrome's JSON format, and returns the summary. If no step has run,
        it writes nothing, and the summary is empty.
        """
        tracks = [("forerun", self._own, self._own.began)] if self._own.has_steps else []
        for backend in self._sharded:
            ranks = []
            with suppress(OSError):  # Ctrl-C in a step has ended the ranks, or one has died.
                ranks = [each for each in backend.on_ranks(_end_profile) if each.has_steps]
            for rank, each in enumerate(ranks):  # Each machine has a clock of its own.
                skew = each.first_all_reduce - ranks[0].first_all_reduce
                tracks.append((f"rank {rank}", each, ranks[0].began + skew))
        if not tracks:
            return ""
        with replacing(path) as file:
            file.write(TRACE_OPENING)
            for process, (name, profile, origin) in enumerate(tracks, 1):
                title = name_event("process_name", name, pid=process)
                file.write((b",\n" if process > 1 else b"") + json.dumps(title).encode())
                for event in profile.events(process, origin):
                    file.write(b",\n" + json.dumps(event).encode())
            file.write(b"\n]}\n")
        if len(tracks) == 1:
            return tracks[0][1].summary()
        return "\n".join(f"\n{name}:{profile.summary()}" for name, profile, _ in tracks)


def _begin_profile(backend: Backend, profile: Profile | None = None) -> None:
    if not backend.has_plans:
        raise ValueError("--profile needs the persistent kernel")
    backend.profile = profile or Profile()


def _end_profile(backend: Backend) -> Profile:
    profile, backend.profile = backend.profile, None
    return profile or Profile()
