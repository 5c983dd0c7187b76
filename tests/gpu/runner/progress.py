"""Follows one file of checks through each pytest that runs some of them, by the events of plugin.py."""

import json
import time


class Progress:
    def __init__(self, report, events):
        self._report, self._events = report, events
        self.ended, self.waiting = [], []
        self.restart()

    def restart(self):
        """Before each pytest."""
        self._events.write_bytes(b"")
        self._read_bytes = 0
        self.running, self.has_collected, self.has_failed = None, False, False

    def has_news(self):
        return b"\n" in self._events.read_bytes()[self._read_bytes :]

    def read(self, child):
        *lines, _ = self._events.read_bytes()[self._read_bytes :].split(b"\n")
        for line in lines:
            self._read_bytes += len(line) + 1
            event = json.loads(line)
            if event["event"] == "collected":
                self.waiting, self.has_collected = event["names"], True
                self._report.expect(self.waiting)
            elif event["event"] == "began":
                self.running, self._since, self._began_s = event["name"], event["position"], time.monotonic()
                self._report.begin(self.running)
            else:
                self.has_failed |= (failed := event["outcome"] == "failed")
                text = event["text"] or (child.output(self._since, event["position"]) if failed else "")
                self._end(event["outcome"], event["seconds"], text, event["facts"])

    def cut_short(self, outcome, child):
        """The running check took too long, or took pytest with it."""
        text = f"{child.output(self._since)}\npytest ended with status {child.poll()}.".strip()
        self._end(outcome, time.monotonic() - self._began_s, text)

    def _end(self, *result):
        self._report.end(self.running, *result)
        self.waiting.remove(self.running)
        self.ended.append(self.running)
        self.running = None
