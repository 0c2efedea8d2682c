import subprocess
import sys

# It logs far more than a pipe holds, says on stdout that it has got past that, and ends with a last line.
PROGRAM = """
import logging
from boxd.daemon.output import start_logging
from boxd.model.config import Config

config = Config()
start_logging(lambda: config, None)
for number in range(300):
    logging.info("%s", "x" * 1000, extra={"fields": {"number": number}})
print("not held up", flush=True)
"""


def test_a_reader_of_the_log_that_stalls_holds_nothing_up_and_still_gets_the_last_lines():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PROGRAM], **pipes) as program:
        assert program.stdout.readline() == "not held up\n"
        lines = program.stderr.read().splitlines()
    assert [line.split()[-1] for line in lines] == [f"number={number}" for number in range(300)]
