"""Files that are small enough to read, and built to cost a parser minutes or gigabytes."""

import json
import subprocess
import sys

import pytest

from lbservice.base.errors import BadInput
from lbservice.config.load import parse_toml

MEGABYTE = 1000 * 1000
POOL = "[pools.api]\nservers = 'a:1'\n"


def repeated(text, start="", end=""):
    return start + text * (MEGABYTE // len(text)) + end


def aliases(depth, width, bottom="x"):
    levels = "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * width)}]\n" for n in range(depth))
    return f"a0: &a0 {bottom}\n{levels}clusters: [{{name: a, cluster: {{server: *a{depth}}}}}]\n"


def keys(count, form):
    return "".join(form.format(n) for n in range(count))


# Each with the words that its refusal must have.
FILES = {
    "toml": [
        ("a" + ".a" * 30_000 + " = 1", "deeper"),
        ("[a" + " . 'a'" * 30_000 + "]", "deeper"),
        ("a = " + "[\n" * 3000 + "]" * 3000, "deeper"),
        ("a = " + "{a = " * 3000 + "1" + "}" * 3000, "deeper"),
        (repeated("1,", "a = [", "]"), "keys and values"),
        (keys(1900, "[k{}" + ".a" * 30 + "]\n"), "keys"),
        (keys(59_000, "k{} = 1\n"), "keys"),
        (repeated("a:1,", "[pools.api]\nservers = '", "'"), "limit of 2000"),
        (repeated('\\"', 'a = "'), "not valid TOML"),
        (repeated("\n", POOL, "a"), "not valid TOML"),
        (POOL + "check.server_name = '" + "é" * 400_000 + "'", "too long"),
        (repeated("9", f"{POOL}max_connections = 0x"), "longer than"),
    ],
    "kubeconfig": [
        (aliases(9, 9), "keys and values"),
        (aliases(3000, 1), "deeper"),
        (aliases(1, 5000, "x" * 500_000), "aliases stand for"),
        ("clusters: &a [*a]", "not valid YAML"),
        (repeated("- a\n"), "keys and values"),
        (repeated("---\n"), "keys and values"),
        (repeated("["), "nest"),
        (repeated("- "), "nest"),
        (repeated("\n", "a: b"), "no cluster"),
        (repeated("[],", '{"a": [', "[]]}"), "keys and values"),
        (
            f"clusters: [{', '.join(['{' + keys(900, 'clusterx{}xx: 1, ') + '}'] * 32)}]",
            "server: is required",
        ),
    ],
    "list": [
        (repeated("a:1\n"), "limit of 2000"),
        (repeated("a:1 "), "limit of 2000"),
        (repeated("\n", "", "a"), "no port"),
        (repeated(", ,\n", "", "a"), "no port"),
        ('{"ServerAddresses": ' + "[" * 3000, "deeper"),
    ],
}

# Each file gets 2 s of processor time, which a busy machine does not use up, and all get 200 MiB.
PROGRAM = """
import json, pathlib, resource, signal, sys
from lbservice.base.errors import BadInput
from lbservice.config.files import read_text
from lbservice.config.kubeconfig import parse_kubeconfig
from lbservice.config.load import SettingsLoader
from lbservice.discovery.file import parse_server_file

resource.setrlimit(resource.RLIMIT_DATA, (200 * 2**20, 200 * 2**20))
for path in map(pathlib.Path, sys.argv[2:]):
    signal.setitimer(signal.ITIMER_PROF, 2)
    try:
        if sys.argv[1] == "toml":
            SettingsLoader(path, path.parent).load({})
        else:
            {"kubeconfig": parse_kubeconfig, "list": parse_server_file}[sys.argv[1]](read_text(path), path)
        print(json.dumps("accepted"), flush=True)
    except BadInput as error:
        print(json.dumps(str(error)), flush=True)
"""


@pytest.mark.parametrize("kind", FILES)
def test_each_is_refused_in_one_line_under_a_cap_on_time_and_memory(kind, tmp_path):
    paths = [tmp_path / str(number) for number in range(len(FILES[kind]))]
    for path, (text, _) in zip(paths, FILES[kind], strict=True):
        path.write_text(text)
    done = subprocess.run([sys.executable, "-c", PROGRAM, kind, *paths], capture_output=True, text=True)
    refusals = list(map(json.loads, done.stdout.splitlines()))
    assert done.returncode == 0, f"file {len(refusals)}: {done.stderr[-1000:]}"
    for refusal, (_, words) in zip(refusals, FILES[kind], strict=True):
        assert words in refusal and refusal.isprintable() and len(refusal) < 500


@pytest.mark.parametrize("form", ['"{}"', "'{}'", '"""\n{}"\n"""', "'''{}''''", '"\\"{}"', "1 # {}"])
def test_what_stands_in_strings_and_comments_is_no_structure(form):
    line = f"a = {form.format('[.{' * 100)}\n"
    assert "a" in parse_toml(line, "it")
    with pytest.raises(BadInput, match="deeper"):
        parse_toml(f"{line}b{'.b' * 40} = 1", "it")
