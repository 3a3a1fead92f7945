import signal

from lbservice.reporting.log_output import open_output


def test_two_writers_share_a_log_file_and_a_signal_rotates_it(tmp_path, cleanup):
    cleanup.callback(signal.signal, signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
    path = tmp_path / "log"
    path.touch(0o600)
    old, new = (open_output({"logfile": str(path)}) for _ in range(2))
    for write, line in ((old, "one\n"), (new, "two\n"), (old, "three\n")):
        write(line)
    signal.raise_signal(signal.SIGUSR1)
    new("four\n")
    assert ((tmp_path / "log.1").read_text(), path.read_text()) == ("one\ntwo\nthree\n", "four\n")
    assert path.stat().st_mode & 0o777 == 0o600
