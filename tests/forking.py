"""Runs `python -m drafttree` in forks of a process that has imported the engine, which is most of a command's time."""

import gc
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import typer.main

import drafttree.llm  # noqa: F401
from drafttree import cli

OUTPUTS = {1: "stdout", 2: "stderr"}


class Forks(subprocess.Popen):
    def __init__(self, folder):
        super().__init__([sys.executable, __file__, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._files = [folder / name for name in OUTPUTS.values()]

    def run(self, arguments, stdin):
        """Returns the exit status, the standard output and the standard error. `stdin` must fit in a pipe."""
        command = [list(map(str, arguments)), stdin, dict(os.environ), os.getcwd()]
        print(json.dumps(command), file=self.stdin, flush=True)
        return int(self.stdout.readline()), *(file.read_bytes().decode() for file in self._files)


def become(folder, arguments, stdin, environment, working_folder):
    reader, writer = os.pipe()
    os.write(writer, stdin.encode())
    os.close(writer)
    os.dup2(reader, 0)
    for descriptor, name in OUTPUTS.items():
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_folder)
    sys.path[0], sys.argv[1:] = working_folder, arguments
    runpy.run_module("drafttree", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    typer.main.get_command(cli.app).commands["generate"].make_context("generate", ["Hi"])  # Parsing imports more.
    gc.freeze()  # Otherwise a fork's collector would copy every page.
    with open(0, closefd=False) as commands:  # A fork needs `sys.stdin` unread.
        for line in commands:
            if not os.fork():
                sys.exit(become(Path(sys.argv[1]), *json.loads(line)))
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
