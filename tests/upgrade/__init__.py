"""The rows that earlier releases stored still work after `migrate`.

project.py            the views, functions and requests that each release and today's code run
rows/VERSION.jsonl    a line for each case, with what its first attempt answered, and below it the
                      rows that it left. Values are raw, and times are in seconds from the capture
capture.py            the list of cases, and how each state comes about
retries.py            what a retry is due in each state
test_queued_calls.py  what the worker must do with each call

Do not edit the rows. To add a case, list it in `capture.py` and run `python -m tests.upgrade
VERSION`, which takes that release from git history and has it store all of its rows again, on
SQLite. A new release goes into `releases.py` first. The capture has a SECRET_KEY of its own, in
`process.py`.

The tests of the migrations themselves are slow ones. They run a forgotten process of each release
on the migrated tables, and make each statement of each migration fail in turn. For a server, use
`python -m tests --on mariadb -m slow tests/upgrade`, as CI does for each. The forgotten process
needs git history. Without that its test skips, and with CI=true it fails.
"""
