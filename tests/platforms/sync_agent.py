"""A stand-in for SageMaker's checkpoint agent, as unkind as its documentation allows.

It hears only of files that are written and closed, and of deletions: never of a rename. It uploads late and in any
order, while a deletion reaches the bucket at once, or never.
"""

import ctypes
import os
import random
import select
import shutil
import struct
import threading
from contextlib import contextmanager, suppress

_libc = ctypes.CDLL(None)
_CLOSE_WRITE, _CREATE, _DELETE, _IS_FOLDER = 0x8, 0x100, 0x200, 0x40000000


class SyncAgent:
    def __init__(self, local, bucket, *, deletes):
        self.local, self.bucket, self._deletes = local, bucket, deletes
        bucket.mkdir(exist_ok=True)
        shutil.copytree(bucket, local, dirs_exist_ok=True)
        self._events, self._folders = _libc.inotify_init1(os.O_NONBLOCK), {}
        self._random, self._lock, self._ended = random.Random(0), threading.RLock(), threading.Event()
        self.waiting = set()
        self._watch(local, is_new=False)
        self._listener = threading.Thread(target=self._keep_listening, daemon=True)
        self._listener.start()

    def upload(self, share=1.0):
        """That share of the files that wait, chosen at random."""
        with self._lock:
            self._listen()
            for path in self._random.sample(sorted(self.waiting), round(share * len(self.waiting))):
                self.waiting.remove(path)
                with suppress(FileNotFoundError):
                    content = path.read_bytes()
                    self._object(path).parent.mkdir(parents=True, exist_ok=True)
                    self._object(path).write_bytes(content)
                    for marker in ("uploading", "uploaded"):
                        path.with_name(f"{path.name}.sagemaker-{marker}").touch()

    @contextmanager
    def uploading(self, seconds):
        """Clears its backlog so often, until the job ends. What is left by then is lost."""
        stopped = threading.Event()

        def keep_uploading():
            while not stopped.wait(seconds):
                self.upload()

        (uploader := threading.Thread(target=keep_uploading, daemon=True)).start()
        try:
            yield
        finally:
            stopped.set()
            uploader.join()

    def lose_the_instance(self):
        self._ended.set()
        self._listener.join()
        self._listen()
        os.close(self._events)
        shutil.rmtree(self.local)

    def _object(self, path):
        return self.bucket / path.relative_to(self.local)

    def _watch(self, folder, *, is_new):
        watch = _libc.inotify_add_watch(self._events, bytes(folder), _CLOSE_WRITE | _CREATE | _DELETE)
        self._folders[watch] = folder
        with suppress(FileNotFoundError):
            for path in folder.iterdir():
                if path.is_dir():
                    self._watch(path, is_new=is_new)
                elif is_new and ".sagemaker-" not in path.name:  # It was written before the watch began.
                    self.waiting.add(path)

    def _keep_listening(self):
        while not self._ended.is_set():
            self._listen()
            select.select([self._events], [], [], 0.02)

    def _listen(self):
        with self._lock, suppress(BlockingIOError):
            while events := os.read(self._events, 1 << 16):
                while events:
                    watch, kind, _, length = struct.unpack_from("iIII", events)
                    name, events = os.fsdecode(events[16 : 16 + length].rstrip(b"\0")), events[16 + length :]
                    if name and ".sagemaker-" not in name:
                        self._note(kind, self._folders[watch] / name)

    def _note(self, kind, path):
        if kind == _CREATE | _IS_FOLDER:
            self._watch(path, is_new=True)
        elif kind == _CLOSE_WRITE:
            self.waiting.add(path)
        elif kind == _DELETE and self._deletes:
            self._object(path).unlink(missing_ok=True)
