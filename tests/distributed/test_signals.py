"""Which signals stop a rank."""

from tests.launching import PYTHON, run

PROGRAM = """
import multiprocessing, os, signal, time
from hvd_detect.distributed.preemption import listen, stop_cause, stops_held

listen()
with stops_held():
    for number in (signal.SIGWINCH, signal.SIGCHLD, signal.SIGRTMIN + 1):
        signal.signal(number, lambda *_: print("handled"))
        os.kill(os.getpid(), number)
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    worker.start()
    time.sleep(0.2)
    worker.terminate()
    worker.join()
    # The listener takes signals in their order, so any of those above would be the cause.
    os.kill(os.getpid(), signal.SIGUSR1)
    while not stop_cause():
        time.sleep(0.01)
print("cause", stop_cause(), "worker", worker.exitcode)
"""


def test_a_programs_own_signals_and_its_workers_do_not_stop_a_run():
    printed = run([PYTHON, "-c", PROGRAM], seconds=100)
    assert "cause SIGUSR1 worker -15" in printed and printed.count("handled") == 4
