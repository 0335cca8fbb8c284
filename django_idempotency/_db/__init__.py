"""Records, transactions and database errors. Nothing here knows how work is run, or of HTTP."""
