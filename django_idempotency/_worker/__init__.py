"""`idempotency_worker`: a supervisor, and the processes that it keeps apart.

    supervisor --"take these, hold those"--> clerk    one for each database
               --"run this call"-----------> runner   one for each call in hand

The supervisor has no thread, opens no connection and runs no call. So nothing can hold it up, and
it is safe to fork.
"""
