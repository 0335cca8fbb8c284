"""What every kind of view must do alike: the outcomes, the answers to duplicates, and replays.

Each test holds for each adapter, in each mode, with ATOMIC_REQUESTS on and off. A new adapter needs
only an entry in `adapters.py`. What is particular to one framework is tested in `tests/adapters/`.

The everyday suite runs a share of the cases:

- All of DRF's, on PostgreSQL.
- None for Django's class views, which differ from functions only in where the protection begins.
- For the others, the tests marked `seam`, which reach an adapter's own code. SQLite takes those
  with ATOMIC_REQUESTS off, and a server those with it on. `seam(mode="receipt")` narrows a test to
  that parameter.

`--whole-contract` runs every case, as CI does on PostgreSQL and MariaDB with the newest versions.
"""
