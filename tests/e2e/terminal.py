"""A pseudo-terminal for a job to run on, as it would in a terminal window."""

import fcntl
import os
import pty
import re
import select
import struct
import termios

from harness import wait_until


class Terminal:
    def __init__(self, columns=120):
        self._master, self.slave = pty.openpty()
        self._raw = b""
        self.resize(columns)

    def popen_options(self):
        return {
            "stdin": self.slave,
            "stdout": self.slave,
            "stderr": self.slave,
            "start_new_session": True,
            "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        }

    def resize(self, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("HHHH", 40, columns, 0, 0))

    def type(self, text):
        os.write(self._master, text.encode())

    def raw(self):
        while select.select([self._master], [], [], 0)[0]:
            self._raw += os.read(self._master, 65536)
        return self._raw.decode(errors="replace")

    def screen(self):
        """The lines that a person would see, after moving, overwriting and erasing."""
        lines, row, column = [[]], 0, 0
        for count, command, text in re.findall(r"\x1b\[([0-9;?]*)([A-Za-z])|(.|\n)", self.raw()):
            if text == "\n" or command in ("B", "E"):
                row += int(count or 1)
                lines += [[] for _ in range(row + 1 - len(lines))]
            elif command in ("A", "F", "H"):
                row = 0 if command == "H" else max(row - int(count or 1), 0)
            elif command in ("J", "K"):
                del lines[row][0 if count == "2" else column :]
                if command == "J":
                    lines = [[] if count == "2" else line for line in lines[: row + 1]]
            elif text and text != "\r":
                lines[row] += " " * (column - len(lines[row]))
                lines[row][column : column + 1] = text
                column += 1
            if text == "\r" or command in ("E", "F", "H"):
                column = 0
        return ["".join(cells).rstrip() for cells in lines]

    def wait_for(self, text):
        wait_until(lambda: any(text in line for line in self.screen()), repr(text))

    def finish(self, job, status=0):
        wait_until(lambda: self.raw() is not None and job.process.poll() is not None, "the end")
        job.finish(status)

    def close(self):
        os.close(self._master)
        os.close(self.slave)
