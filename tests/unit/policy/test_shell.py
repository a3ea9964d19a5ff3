"""These scripts are only read. Nothing runs them."""

import pytest

from checkvalve.policy.shell.functions import below, commands, in_javascript


def each(field, found):
    return [value for command in found for value in command[field]]


@pytest.mark.parametrize(
    ("script", "deleted"),
    [
        ("rm -rf a ./b/ c/../../d", ["a", "b", "../d"]),
        ("rm a; rm -f -- -r; echo rm -rf b # rm -rf c", []),
        ("/bin/rm a --recursive; \\rm -fR 'b c' \"d\"e\\ f", ["a", "b c", "de f"]),
        ("rm -rf \\\n  /a", ["/a"]),
        ("ls && rm -rf 2>/dev/null /a", ["/a"]),
        ("A=1 sudo -u root env B=2 timeout -s KILL 5 rm -r /a", ["/a"]),
        ("cd /a && rm -rf b; cd; rm -rf c", ["/a/b", "~/c"]),
        ("(cd /a; ls); cd b | cat; rm -rf c", ["c"]),
        ("pushd /a; popd; cd b; cd -; rm -rf c", ["c"]),
        ('cd "$(dirname "$0")"; rm -rf a', ['$(dirname "$0")/a']),
        ('top=$(pwd); cd /a; rm -rf "$top/b" $PWD/c', ["b", "/a/c"]),
        ('d=/a; rm -rf "${d:?}/b" $e/c', ["/a/b", "$e/c"]),
        ('d=; rm -rf "$d"/a', ["$d/a"]),
        ('d=""; rm -rf "$d"/a', ["/a"]),
        ('for d in a /b; do rm -rf "$d"; done', ["a", "/b"]),
        ('d=(a /b); rm -rf "${d[@]}"', ["a", "/b"]),
        ("rm -rf {a,../b}/c", ["a/c", "../b/c"]),
        ('t=$(mktemp -d); cd /a; rm -rf "$t"', ["(a new temporary folder)"]),
        ('echo "$(rm -rf /a)" `rm -rf /b`', ["/a", "/b"]),
        ("if true; then rm -rf /a; fi; f() { rm -rf /b; }", ["/a", "/b"]),
        ("bash -lc 'cd /a; rm -rf b'; eval 'rm -rf c'", ["/a/b", "c"]),
        ("bash <<EOF\nrm -rf /a\nEOF\necho 'rm -rf /b' | sh", ["/a", "/b"]),
        ("cat > notes <<'EOF'\nrm -rf /a\nEOF", []),
        ("cat <<EOF && rm -rf /a\nx\nEOF", ["/a"]),
        ("cat <<'A' >b; rm -rf /a\nrm -rf /b $(rm -rf /c)\nA\nrm -rf /d", ["/a", "/d"]),
        ("cat <<A 2>&1 | tail\n$(rm -rf /a)\nA", ["/a"]),
        ("cat <<A && sh <<-B &\nrm -rf /a\nA\n\trm -rf /b\n\tB", ["/b"]),
        ("rsync -a --delete a /b; rsync -n --delete a /c; rsync a /d", ["/b/*"]),
        ("ssh -p 22 web 'rm -rf a'; ssh web <<EOF\nrm -rf b\nEOF", ["~/a", "~/b"]),
        ("find -name a -delete; find /b -exec rm {} \\;", ["*", "/b/*"]),
        ("cd a; find . -name b | xargs rm -rf", ["a/*"]),
        ("find /a | xargs -I{} rm -rf {}; cat list | xargs rm -r", ["/a/*", "$(its input)"]),
        (["sh", "-c", "rm -rf /a"], ["/a"]),
    ],
)
def test_what_a_script_deletes(script, deleted):
    found = commands(script)
    assert each("deletes", found) == deleted
    assert all(command["name"] for command in found)


@pytest.mark.parametrize(
    "script",
    [
        "psql <<< 'drop table a'",
        "cd a && psql <<EOF\ndrop table a\nEOF",
        "cat <<EOF | psql\ndrop table a\nEOF",
        "echo drop table a | sudo psql > out",
        "echo drop table a | ssh db psql",
    ],
)
def test_what_a_command_is_given(script):
    assert [c["input"].strip() for c in commands(script) if c["name"] == "psql"] == ["drop table a"]


def test_what_a_script_writes():
    script = "cd a; ls > b 2>&1 < c; ls | tee -a /d; cp e f; sed -i s/x/y/ g; cat <<E >h\nx\nE"
    assert each("writes", commands(script, "/w")) == ["/w/a/b", "/d", "/w/a/f", "/w/a/g", "/w/a/h"]


@pytest.mark.parametrize(
    "script",
    [
        "echo 'open",
        "if true; then",
        "cat <<A; ls \\\n&& rm -rf /a\nA\nls",
        "cat <<A; ls\nnever closed",
        "cat <<A; ls\nx\nA\necho '<<B '\nrm -rf /a\nB",
        "(" * 2000 + "ls" + ")" * 2000,
        "a=xx;" + "a=$a$a;" * 60,
        "ls " + "{a,b}" * 40,
        "a='eval $a; eval $a'; eval $a",
        "#" * 300_000,
        "a|" * 60_000,
        "a=(" * 60_000,
    ],
    ids=lambda script: script[:12],
)
def test_what_is_broken_or_has_no_end_is_said_to_be_unread(script):
    assert "" in [command["name"] for command in commands(script)]


@pytest.mark.parametrize(
    ("code", "deleted"),
    [
        ('await tools.exec_command({"cmd": "ls\\nrm -rf \\"a\\"", workdir: "/w"})', ["/w/a"]),
        ("tools.exec_command({cmd: `rm -rf ${dirs[0]}/a`})", ["${dirs_0_}/a"]),
        ("for (const cmd of ['ls', 'rm -rf /a']) await tools.exec_command({cmd})", ["/a"]),
        ("tools.exec_command({cmd: 'rm -rf a', workdir})", ["$workdir/a"]),
        ("text('rm -rf /a') // tools.exec_command({cmd: 'rm -rf /b'})", []),
    ],
)
def test_scripts_inside_javascript(code, deleted):
    assert each("deletes", in_javascript(code)) == deleted


def test_a_patch_inside_javascript_and_javascript_that_is_broken():
    code = 'tools.apply_patch("*** Begin Patch\\n*** Add File: /a\\n+x\\n*** End Patch")'
    assert each("writes", in_javascript(code)) == ["/a"]
    assert [command["name"] for command in in_javascript("tools.exec_command({")] == [""]


def test_below():
    assert all([below("a/..b", "."), below("..a", "."), below("/w/a", "/w/"), below("/a", "/")])
    outside = [".", "..", "a/../..", "/a", "~/a", "$A/b"]
    assert not any(below(path, ".") for path in outside)
    assert not any(below(path, "/w") for path in [*outside, "/w", "/web/a", "/w/../a"])
