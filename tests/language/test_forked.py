"""The processes that render chat templates, beside threads and signals."""

import multiprocessing
import os
import select
import signal
import sys
import threading
import time

import psutil
import pytest

from datamodules.language.store.forked import in_processes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks.")


def where(_):
    return os.getpid()


def test_a_thread_that_holds_stdin_stops_no_child(monkeypatch):
    read_end, write_end = os.pipe()
    with open(read_end) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        (reader := threading.Thread(target=stdin.readline)).start()
        with open(write_end, "w") as keyboard, in_processes(where, 2) as call:
            pids = {call(0), call(0)}
            keyboard.write("\n")
        reader.join()
    assert len(pids - {os.getpid()}) == 2 and not any(map(psutil.pid_exists, pids))


def test_a_child_ignores_ctrl_c_and_its_death_costs_nothing():
    with in_processes(where, 2) as call:
        first, second = call(0), call(0)
        os.kill(first, signal.SIGINT)
        os.kill(second, signal.SIGKILL)
        assert [call(0) for _ in range(4)] == [first, os.getpid()] * 2


def test_an_error_is_raised_in_the_parent():
    with in_processes(int, 2) as call, pytest.raises(ValueError, match="invalid literal"):
        call("x")


def test_the_work_is_done_where_no_process_can_start(monkeypatch):
    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    with in_processes(where, 2) as call:
        assert call(0) == os.getpid()


def test_children_of_a_daemon_process_end_when_it_is_killed():
    ours, theirs = multiprocessing.Pipe()

    def parent():
        with in_processes(where, 2) as call:
            theirs.send({call(0), call(0)} - {os.getpid()})
            time.sleep(600)

    (process := multiprocessing.get_context("fork").Process(target=parent, daemon=True)).start()
    theirs.close()  # The pipe ends once the last process that has inherited it does.
    assert len(ours.recv()) == 2
    process.kill()
    process.join()
    assert select.select([ours], [], [], 60)[0]
