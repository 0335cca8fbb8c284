"""A seeded simulation of crashes, lost connections and stale workers, checked against a model.

rounds       what the clients, the purge and the clock do
application  the protected functions, and the provider that they call
queue        the worker that runs queued calls
supervisor   holds, time limits and deaths
events       calls that keep an order, or are cancelled
reconciler   an honest operator
model        what may come of it all
world        the dice, the clock, and whose turn it is
connection   where faults meet PostgreSQL
bugs         planted ones, to show that it can fail
"""
