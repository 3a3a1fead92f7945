"""Help, completion and the page on commands all follow the table of commands."""

import shlex

import pytest

from lbservice.cli.commands import COMMANDS, make_parser
from tests.support import needs
from tests.support.programs import run
from tests.support.service import command


@pytest.mark.parametrize("name", COMMANDS)
def test_help_gives_an_example_that_parses(name, capsys):
    parser = make_parser([name])
    with pytest.raises(SystemExit, match="0"):
        parser.parse_args([name, "--help"])
    text = capsys.readouterr().out
    program, *words = shlex.split(text.partition("example:\n")[2].splitlines()[0])
    assert COMMANDS[name].summary in text
    assert (program, parser.parse_args(words).command) == ("lbservice", name)
    assert f"| `{name}" in (needs.ROOT / "docs/commands.md").read_text()


def test_every_flag_and_argument_is_explained():
    (commands,) = make_parser(COMMANDS)._subparsers._group_actions
    helps = {
        f"{name} {each.dest}": each.help
        for name, parser in commands.choices.items()
        for each in parser._actions
    }
    assert "drain timeout" in helps
    assert [argument for argument, text in helps.items() if not text] == []


def test_bash_completes_commands_and_their_flags(tmp_path):
    (tmp_path / "script").write_text(command(tmp_path, "completion", "bash").stdout)

    def offers(*words):
        script = (
            f"source ./script; COMP_WORDS=(lbservice {' '.join(words)}); COMP_CWORD={len(words)};"
            " $(complete -p lbservice | awk '{print $(NF-1)}');"
            " echo ${COMPREPLY[@]}"
        )
        return run(needs.program("bash"), "-c", script, cwd=tmp_path).stdout.split()

    assert offers("und") == ["undrain"]
    assert offers("drain", "--wait-") == ["--wait-timeout"]
    assert offers("doctor", "--kube") == ["--kubeconfig"]
    assert offers("doctor", "--config", "scr") == ["script"]


def test_zsh_completes_at_a_real_prompt(tmp_path):
    (tmp_path / "_lbservice").write_text(command(tmp_path, "completion", "zsh").stdout)
    script = r"""
        zmodload zsh/zpty
        zpty shell zsh -f
        zpty -w shell 'fpath=($PWD $fpath); autoload compinit; compinit -uD; lbservice() { echo "<$*>" }'
        zpty -w shell $'lbservice und\ta --wait-t\t5'
        zpty -r shell output '*<und*>*'
        print -r -- $output
    """
    assert (
        "<undrain a --wait-timeout 5>"
        in run(needs.program("zsh"), "-fc", script, cwd=tmp_path, timeout=60).stdout
    )
