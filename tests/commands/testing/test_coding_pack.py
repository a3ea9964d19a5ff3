"""What the coding pack's own tests leave out. The commands are only judged."""

from checkvalve.policy.sources import packs

TESTS = """
tests:
  inside and outside:
    - {call: tool Bash, args: {command: rm -rf /projects/shop/build dist}}
    - {call: tool Bash, args: {command: "cd /projects/shop && find . -name '*.o' -delete"}}
    - {call: tool Write, args: {file_path: /projects/shop/a.py, content: ""}}
    - {call: tool Bash, args: {command: rm -rf /projects/shop}, expect: held}
    - {call: tool Bash, args: {command: rm -rf /projects/shop-old/a}, expect: held}
    - {call: tool exec_command, args: {cmd: rm -rf a, workdir: /projects/blog}, expect: held}
    - {call: tool Write, args: {file_path: /projects/shop/../blog/a.py, content: ""}, expect: held}
"""


def test_absolute_paths_are_judged_by_the_folders(command, write):
    write(
        "p/coding.yaml",
        packs()["coding"].read_text().replace("folders: []", "folders: [/projects/shop]"),
    )
    write("p/coding.test.yaml", TESTS)
    result = command("test", "p")
    assert result.exit_code == 0, result.output


def test_polling_a_long_build_is_no_loop(command, write):
    poll = "    - {call: tool write_stdin, args: {session_id: 1, chars: ''}}\n    - wait: 5s\n"
    write("p/coding.yaml", packs()["coding"].read_text())
    write("p/coding.test.yaml", "tests:\n  polls:\n" + poll * 12)
    result = command("test", "p")
    assert result.exit_code == 0, result.output
